"""The scheduler's side of loads: it finds a request's hit, has the disk read into memory, and names the blocks.

Workers get only what is held in the memory tier, so the disk never has a hand on a block of the engine's. A request
whose read is late goes on with what has arrived.
"""

import time
from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request

from .._errors import Error
from ._adapters import Adapter
from ._engine import warn_of
from ._flight import Flight
from ._groups import Group
from ._hits import Hit
from ._messages import Job, Move
from ._metrics import Stats


@dataclass
class _Lookup:
    """A waiting request's hit. It is ready once that is all in memory.

    Attributes:
        waits_since: When its read began. Before that, since when it has asked for room in every step.
        step: The last in which vLLM asked for it.
    """

    adapter: Adapter
    hit: Hit
    is_ready: bool
    read: Flight | None = None
    waits_since: float = 0
    step: int = -2


class Loads:
    def __init__(self, groups: list[Group], memory_bytes: int, timeout: float, stats: Stats) -> None:
        self._groups, self._memory_bytes, self._timeout, self._stats = groups, memory_bytes, timeout, stats
        # These four are by request.
        self._lookups: dict[str, _Lookup] = {}
        self._loading: dict[str, _Lookup] = {}
        self._not_running: dict[str, Request] = {}
        self._jobs: dict[str, Job] = {}
        # A read of a stalled disk outlives its request.
        self._reads: list[Flight] = []
        self._step = self._bytes_read = 0
        self._is_disk_late = False

    def match(self, request: Request, adapter: Adapter, start: int) -> int | None:
        """The tokens after `start` that can be loaded, or None while the disk is being read."""
        # A load is not tried twice: after one, vLLM reserves the request's blocks, and a second might never fit.
        if request.skip_reading_external_kv or request.request_id in self._not_running:
            return 0
        try:
            lookup = self._lookups.get(request.request_id)
            if lookup is None or lookup.hit.start != start:
                hashed = len(request.block_hashes) * self._groups[0].manager.block_pool.hash_block_size
                hit = Hit(self._groups, request, adapter, start, min(request.get_max_cache_hit_length(), hashed))
                lookup = self._lookups[request.request_id] = _Lookup(adapter, hit, hit.limit_in_memory() == hit.end)
            if not lookup.is_ready:
                self._bring_to_memory(request, lookup)
        except Error as error:
            self._lookups.pop(request.request_id, None)
            self._stats.count("failed_lookups")
            warn_of("a look-up failed, so its request is recomputed", error)
            return 0
        return lookup.hit.tokens if lookup.is_ready else None

    def admit(self, request: Request, tables: KVCacheBlocks, tokens: int) -> None:
        """vLLM has allocated the request's blocks, and takes `tokens` of its hit."""
        lookup = self._lookups.pop(request.request_id, None)
        if lookup is None:
            return
        start, end = lookup.hit.start, lookup.hit.start + tokens
        self._stats.count("lookup_tokens", request.num_tokens - start)
        if tokens == 0:
            return
        moves = []
        # Blocks give nothing but whole hits, so if vLLM has cut one elsewhere, its load fails.
        if all(end % group.block_tokens == 0 for group in self._groups):
            moves = [self._move(request, lookup, group, tables, group.needed(start, end)) for group in self._groups]
        self._loading[request.request_id], self._not_running[request.request_id] = lookup, request
        self._jobs[request.request_id] = Job(lookup.adapter, [move for move in moves if move.keys])

    def needed_the_disk(self, request: Request) -> bool:
        lookup = self._loading.get(request.request_id)
        return lookup is not None and lookup.read is not None

    def note_running(self, request_id: str) -> None:
        self._not_running.pop(request_id, None)

    def not_running(self) -> list[Request]:
        """The requests that have blocks for a load, and have computed nothing from them."""
        return list(self._not_running.values())

    def end_step(self) -> dict[str, Job]:
        """Gives the loads that were admitted in it."""
        self._step += 1
        self._poll_reads()
        lookups = [*self._lookups.values(), *self._loading.values()]
        self._bytes_read = sum(lookup.hit.raw_bytes() for lookup in lookups if lookup.read is not None)
        jobs, self._jobs = self._jobs, {}
        return jobs

    def end(self, request_id: str, has_failed: bool) -> None:
        """Lets the blocks be evicted. A get in flight keeps its own."""
        lookup = self._loading.pop(request_id, None)
        if lookup is None:
            return
        if self._not_running[request_id].is_finished():
            del self._not_running[request_id]
        elif not has_failed:
            self._stats.count("hit_tokens", lookup.hit.tokens)
            self._stats.count("disk_hit_tokens", 0 if lookup.read is None else lookup.hit.tokens)

    def forget(self, request: Request) -> None:
        lookup = self._lookups.pop(request.request_id, None)
        if lookup is not None and lookup.read is not None:
            lookup.read.cancel()
        # An aborted request keeps its blocks until its load has ended.
        if request.request_id not in self._loading:
            self._not_running.pop(request.request_id, None)

    def forget_hits(self) -> None:
        """Their keys are gone, or are those of other weights."""
        self._lookups.clear()

    def _move(self, request: Request, lookup: _Lookup, group: Group, tables: KVCacheBlocks, positions: range) -> Move:
        keys = group.keys(request, lookup.adapter, positions)
        blocks = tables.blocks[group.number][positions.start : positions.stop]
        backed = [(key, block.block_id) for key, block in zip(keys, blocks, strict=True) if not block.is_null]
        return Move(group.number, [key for key, _ in backed], [block for _, block in backed])

    def _bring_to_memory(self, request: Request, lookup: _Lookup) -> None:
        now = time.monotonic()
        if lookup.read is not None:
            if lookup.read.has_ended() or lookup.read.is_overdue():
                self._stats.time("disk_read_seconds", now - lookup.waits_since)
                self._settle_for_memory(request, lookup)
            return
        # While vLLM does not ask, the request waits for the GPU and not for the store.
        if lookup.step < self._step - 1:
            lookup.waits_since = now
        lookup.step = self._step
        # An idle engine makes no steps, so the disk may have answered long ago.
        if self._is_disk_late:
            self._poll_reads()
        if not self._is_disk_late and self._has_room_for(lookup.hit):
            self._start_read(lookup)
        elif self._is_disk_late or now > lookup.waits_since + self._timeout:
            self._settle_for_memory(request, lookup)

    def _poll_reads(self) -> None:
        self._reads = [read for read in self._reads if not read.has_ended()]
        self._is_disk_late = any(read.is_overdue() for read in self._reads)

    def _has_room_for(self, hit: Hit) -> bool:
        """A queue of requests must not fill the memory tier with what it reads, since that is held until they run."""
        return self._bytes_read == 0 or self._bytes_read + hit.raw_bytes() <= self._memory_bytes // 2

    def _start_read(self, lookup: _Lookup) -> None:
        lookup.read, lookup.waits_since = Flight(self._timeout), time.monotonic()
        for group, keys, _ in lookup.hit.held:
            lookup.read.start(group.binding.prefetch, keys)
        self._reads.append(lookup.read)
        self._bytes_read += lookup.hit.raw_bytes()

    def _settle_for_memory(self, request: Request, lookup: _Lookup) -> None:
        hit = lookup.hit
        limit = hit.limit_in_memory()
        if limit < hit.end:
            self._stats.count("failed_lookups")
            cause = lookup.read and lookup.read.error
            warn_of("blocks did not come from the disk, and are recomputed", cause or Error("it is late"))
            lookup.hit = Hit(self._groups, request, lookup.adapter, hit.start, limit)
            # A shorter hit needs other windows, which may not be in memory either.
            if lookup.hit.limit_in_memory() < lookup.hit.end:
                lookup.hit = Hit(self._groups, request, lookup.adapter, hit.start, hit.start)
        lookup.is_ready = True
