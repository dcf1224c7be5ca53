"""The scheduler's side of saves: which blocks are worth one, and keeping them from reuse until it has ended.

A save is collected in the step that completes its blocks, waits for the next check of the weights, is sent, and ends
when every rank has reported it.
"""

import contextlib
import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from .._errors import Error
from ._adapters import Adapter
from ._groups import Group
from ._messages import Job, Move


class Saved(NamedTuple):
    position: int
    key: bytes
    block: KVCacheBlock


@dataclass
class Save:
    request: Request
    adapter: Adapter
    parts: dict[Group, list[Saved]]
    deadline: float
    check: int | None = None
    reports: int = 0
    has_ended: bool = False

    def blocks(self) -> list[KVCacheBlock]:
        return [saved.block for part in self.parts.values() for saved in part]


@dataclass
class _Progress:
    """A running request's. `cursors` has, by group, the first position that has not been looked at."""

    request: Request
    adapter: Adapter
    has_saved_prompt: bool = False
    hashed_blocks: int = 0
    cursors: dict[Group, int] = field(default_factory=dict)


class Saves:
    def __init__(self, groups: list[Group], pool: BlockPool, ranks: int, most_bytes: int, timeout: float) -> None:
        self._groups, self._pool, self._ranks = groups, pool, ranks
        self._most_bytes, self._timeout = most_bytes, timeout
        self._windows = [group for group in groups if not group.is_prefix]
        self._running: dict[str, _Progress] = {}
        # States, by position, that vLLM may cache outside a running request's table.
        self._loose_states: list[tuple[_Progress, Group, dict[int, KVCacheBlock]]] = []
        self._unsent: list[Save] = []
        self._sent: dict[int, Save] = {}
        self._numbers = itertools.count()

    def note_step(self, request: Request, adapter: Adapter, computed: int) -> None:
        """The request will have `computed` tokens after the step that is being scheduled."""
        progress = self._running.get(request.request_id)
        if progress is None:
            progress = self._running[request.request_id] = _Progress(request, adapter)
        # A prefix goes in one put, which is how the store learns to evict its tail first. Windows are freed early.
        ends_prompt = not progress.has_saved_prompt and computed >= request.num_tokens
        hashed_blocks = min(computed // self._pool.hash_block_size, len(request.block_hashes))
        if ends_prompt:
            progress.has_saved_prompt = True
            self._collect(progress, self._groups, computed)
        elif self._windows and hashed_blocks != progress.hashed_blocks:
            self._collect(progress, self._windows, computed)
        progress.hashed_blocks = hashed_blocks

    def note_finish(self, request: Request) -> None:
        progress = self._running.get(request.request_id)
        if progress is None:
            return
        self._collect(progress, self._groups, request.num_computed_tokens - request.num_in_flight_tokens)
        # vLLM caches the last state of the answer as it frees the request.
        for group in self._groups:
            if group.holds_states:
                table = enumerate(group.manager.req_to_blocks.get(request.request_id, ()))
                unnamed = {position: block for position, block in table if not (block.is_null or block.block_hash)}
                self._loose_states.append((progress, group, unnamed))

    def note_checkpoints(self, request_id: str, offered: list[tuple[int, int, int]]) -> None:
        """vLLM offers each state that it caches as (group, block, tokens). One from mid-step may be in no table."""
        progress = self._running.get(request_id)
        if progress is None:
            return
        groups = {group.number: group for group in self._windows}
        for number, block_id, tokens in offered:
            group = groups.get(number)
            if group is None or tokens % group.block_tokens != 0:
                continue
            position, block = tokens // group.block_tokens - 1, self._pool.blocks[block_id]
            table = group.manager.req_to_blocks.get(request_id, [])
            if position >= len(table) or table[position] is not block:
                self._loose_states.append((progress, group, {position: block}))

    def forget(self, request_id: str) -> None:
        self._running.pop(request_id, None)

    def collect_loose_states(self) -> None:
        for progress, group, blocks in self._loose_states:
            parts = [self._part(progress, group, range(at, at + 1), [block]) for at, block in blocks.items()]
            self._add(progress, {group: list(itertools.chain(*parts))})
        self._loose_states.clear()

    def needs_check(self) -> bool:
        return any(save.check is None for save in self._unsent)

    def wait_for_check(self, number: int) -> None:
        for save in self._unsent:
            save.check = number if save.check is None else save.check

    def send(self, passed_check: int) -> dict[int, Save]:
        """Gives, by a new number, those whose check has been passed."""
        ready, waiting = {}, []
        for save in self._unsent:
            if save.check is not None and save.check <= passed_check:
                ready[next(self._numbers)] = save
            else:
                waiting.append(save)
        self._unsent = waiting
        self._sent |= ready
        return ready

    def requests_of(self, numbers: Iterable[int]) -> list[Request]:
        return [self._sent[number].request for number in numbers if number in self._sent]

    def note_reports(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if save := self._sent.get(number):
                save.reports += 1
                if save.reports == self._ranks:
                    self._end(self._sent.pop(number))

    def drop_unsent(self) -> None:
        while self._unsent:
            self._release(self._unsent.pop())

    def end_sent(self) -> None:
        """Every rank has waited for them."""
        while self._sent:
            self._end(self._sent.popitem()[1])

    def has_any(self) -> bool:
        return bool(self._unsent or self._sent)

    def will_free_blocks(self) -> bool:
        """Whether to wait for that, where vLLM would preempt a request."""
        now = time.monotonic()
        timely = [save for save in [*self._unsent, *self._sent.values()] if now < save.deadline]
        return any(block.ref_cnt == 1 for save in timely for block in save.blocks())

    def _collect(self, progress: _Progress, groups: list[Group], computed: int) -> None:
        request, parts = progress.request, {}
        # vLLM hashes only tokens that speculation can no longer take back.
        computed = min(computed, len(request.block_hashes) * self._pool.hash_block_size)
        for group in groups:
            table = group.manager.req_to_blocks.get(request.request_id, [])
            complete = min(computed // group.block_tokens, len(table))
            if self._pool.enable_caching:
                complete = min(complete, group.manager.num_cached_block.get(request.request_id, 0))
            positions = range(progress.cursors.get(group, 0), complete)
            if positions:
                progress.cursors[group] = complete
                parts[group] = self._part(progress, group, positions, table[positions.start : complete])
        self._add(progress, parts)

    def _part(self, progress: _Progress, group: Group, positions: range, blocks: list[KVCacheBlock]) -> list[Saved]:
        """The blocks that vLLM's own prefix cache has taken, and those that a hit on the whole prompt needs."""
        request, alignment = progress.request, group.manager.scheduler_block_size
        last_window = group.needed(0, (request.num_prompt_tokens - 1) // alignment * alignment)
        part = []
        for position, prefix_hash, block in zip(positions, group.hashes(request, positions), blocks, strict=False):
            if block.block_hash is not None:
                is_wanted = block.block_hash.startswith(prefix_hash)
            else:
                # A state is overwritten in place, so only vLLM knows which token it stands after.
                is_wanted = not group.holds_states and (group.is_prefix or position in last_window)
            if is_wanted and not block.is_null:
                part.append(Saved(position, prefix_hash + progress.adapter.key_suffix, block))
        most = max(self._most_bytes // group.block_bytes, 1)
        return [saved for saved in part if saved.position < most] if group.is_prefix else part[-most:]

    def _add(self, progress: _Progress, parts: dict[Group, list[Saved]]) -> None:
        parts = {group: part for group, part in parts.items() if part}
        if not parts:
            return
        now = time.monotonic()
        # A store that is stuck must not take ever more of the engine's blocks.
        if any(now > save.deadline + self._timeout for save in self._sent.values()):
            return
        self._unsent.append(Save(progress.request, progress.adapter, parts, now + self._timeout))
        self._pool.touch(self._unsent[-1].blocks())

    def _end(self, save: Save) -> None:
        """An answer is put after its prompt, and must yet be evicted before it. A prefetch orders the keys that it
        finds as a put would, and does not count as their reuse."""
        for group, part in save.parts.items():
            if group.is_prefix and part[0].position > 0:
                with contextlib.suppress(Error):
                    group.binding.prefetch(group.keys(save.request, save.adapter, range(part[-1].position + 1)))
        self._release(save)

    def _release(self, save: Save) -> None:
        save.has_ended = True
        self._pool.free_blocks(reversed(save.blocks()))


def job_of(save: Save) -> Job:
    moves = [
        Move(group.number, [saved.key for saved in part], [saved.block.block_id for saved in part])
        for group, part in save.parts.items()
    ]
    return Job(save.adapter, moves)
