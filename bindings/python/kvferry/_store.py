"""Stores: KV blocks under keys, within a budget of memory and of disk, for every process on one machine."""

import contextlib
import itertools
import os
import warnings
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, create_string_buffer
from dataclasses import dataclass

from . import _abi as abi
from ._binding import Binding
from ._context import Context, context_for, open_stores
from ._errors import Error
from ._handles import Handle, create
from ._library import call, describe, fetch, lib, sized
from ._members import Members, Shard, Total, members_of
from ._memory import Cache
from ._process import Process
from ._values import CODECS, Path, file_name, instance, integer, optional_text, text

_CODEC_FLAGS = {abi.KVF_CODEC_NONE: abi.KVF_STORE_NO_CODEC, abi.KVF_CODEC_LOSSLESS: 0}


@dataclass(frozen=True)
class SpaceInfo:
    """One space of a store.

    Attributes:
        id: 32 hexadecimal digits, which depend on the identity and the geometry alone.
        identity, geometry: For people. Long ones are cut.
        block_bytes: The values of one key, as an engine holds them.
        keys, stored_bytes: The keys that are there, and their room, each counted once.
        memory_bytes, disk_bytes: Its blocks in each tier.
    """

    id: str
    identity: str
    geometry: str
    block_bytes: int
    keys: int
    stored_bytes: int
    memory_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class Verification:
    """What `Store.verify` found: the parts of keys that it read, their bytes, and what is damaged."""

    parts: int
    bytes: int
    damaged_parts: int
    damaged_records: int


def _space_of(raw: abi.kvf_space) -> SpaceInfo:
    texts = raw.id.decode(), raw.identity.decode(), raw.geometry.decode()
    return SpaceInfo(*texts, raw.block_bytes, raw.keys, raw.stored_bytes, raw.memory_bytes, raw.disk_bytes)


class Store(Handle):
    """A folder of KV blocks under keys, and the memory that all its processes share. Make one with `open_store`.

    Leaving its `with` closes it. If it is only dropped, its bindings keep it open. At exit, it is flushed.
    """

    __slots__ = ("_context", "_dependents", "_folder")
    _context: Context
    # Its bindings and holds.
    _dependents: "weakref.WeakSet[Handle]"
    _folder: str

    def _close_with_it(self, dependent: Handle) -> None:
        self._dependents.add(dependent)
        # Another thread may have closed it meanwhile.
        if self.closed:
            dependent.close()

    def _context_for(self, caches: Sequence[Cache]) -> Context:
        """Its own, unless the caches need another GPU's. Device memory decides before pinned memory does."""
        gpus = [cache.device for cache in caches] + [cache._gpu for cache in caches]
        gpu = next((each for each in gpus if each is not None), None)
        return self._context if gpu in (None, self._context.device) else context_for(gpu)

    def bind(
        self,
        caches: Members,
        *,
        identity: str,
        heads: Shard = None,
        total_heads: Total = None,
        layers: Shard = None,
        total_layers: Total = None,
        prefix: bool = True,
        context: Context | None = None,
    ) -> Binding:
        """Gives the keys of one model. The first bind of a cache on a GPU pins the memory tier; any other is cheap.

        The identity and the caches' names, dtypes and whole geometry make a space of keys. Layouts and shards do not.

        Args:
            caches: The engine's cache, or a dict of several by name, which all go under each key. A process that has
                no cache, such as a scheduler, passes layouts, and can do all but `put` and `get`.
            identity: Names all that the values depend on, such as the model and its weights.
            heads, total_heads: For a shard: which of the model's heads it has, and how many the model has. Where
                several caches differ in that, pass dicts by name.
            layers, total_layers: Likewise for layers.
            prefix: False where a key is of use without those before it, as for a sliding window or Mamba's state.
                Each is then held and evicted on its own.
            context: Moves the blocks. The default is the store's, or for another GPU's caches that GPU's default.
        """
        store = self._open()
        members = members_of(caches, layers=layers, total_layers=total_layers, heads=heads, total_heads=total_heads)
        if context is None:
            context = self._context_for([each.source for each in members if isinstance(each.source, Cache)])
        context_raw = instance(context, "context", Context)._open()
        options = sized(abi.kvf_bind_options, context=context_raw, flags=0 if prefix else abi.KVF_BIND_NO_PREFIX)
        packed = (abi.kvf_member * len(members))(*(each.packed for each in members))
        arguments = store, text(identity, "identity"), packed, len(packed), byref(options)
        binding = Binding._of(create(lib.kvf_binding_free, lib.kvf_store_bind, *arguments), self, context, members)
        self._close_with_it(binding)
        return binding

    def flush(self) -> None:
        """Makes what any process has put last through a power cut. It does not wait for puts in flight.

        It raises IoError if the disk fails, and TimeoutError once that has been stalled for 10 seconds.
        """
        call(lib.kvf_store_flush, self._open())

    def stats(self) -> dict[str, float]:
        """Every figure by name: integers, and `packing_ratio`. The counters are those of all the store's processes."""
        raw = self._open()
        found = (abi.kvf_sample * fetch(c_size_t, lib.kvf_store_stats, raw, None, 0))()
        fetch(c_size_t, lib.kvf_store_stats, raw, found, len(found))
        figures = {each.name.decode(): each.value for each in found}
        stored = figures["stored_bytes"]
        return figures | {"packing_ratio": figures["raw_bytes"] / stored if stored else 1.0}

    def prometheus_text(self) -> str:
        """The figures as a page for Prometheus. Each name starts with "kvferry_store_"."""
        raw, page = self._open(), create_string_buffer(1)
        while (length := fetch(c_size_t, lib.kvf_store_render, raw, page, len(page))) >= len(page):
            page = create_string_buffer(2 * length)
        return page.value.decode()

    def spaces(self) -> list[SpaceInfo]:
        """The spaces that have any part of a key, the newest first."""
        raw, found = self._open(), (abi.kvf_space * 0)()
        while (count := fetch(c_size_t, lib.kvf_store_spaces, raw, found, len(found))) > len(found):
            found = (abi.kvf_space * count)()
        return [_space_of(each) for each in found[:count]]

    def clear(self, space: str | None = None) -> None:
        """Durably removes all keys of the space with this id, or by default of every space."""
        call(lib.kvf_store_clear, self._open(), optional_text(space, "space"))

    def verify(self, *, repair: bool = False) -> Verification:
        """Reads and checks every block on disk, and the index. With `repair`, it drops or mends what is damaged."""
        options = sized(abi.kvf_store_verify_options, flags=abi.KVF_STORE_REPAIR if repair else 0)
        found = describe(abi.kvf_store_verification, lib.kvf_store_verify, self._open(), byref(options))
        return Verification(found.parts, found.bytes, found.damaged_parts, found.damaged_records)

    def close(self) -> None:
        """Closes its bindings and holds, flushes, and leaves the store. If the flush fails, it raises, but is closed.

        Transfers in flight run to their end, and keep this process in the store until then.
        """
        raw, self._raw = self._raw, None
        with contextlib.suppress(KeyError):
            while True:
                self._dependents.pop().close()
        if raw is None or raw.process is not Process.current:
            return
        try:
            call(lib.kvf_store_flush, raw)
        except Error as error:
            # The frames of a traceback would keep the store open for as long as the exception lives.
            del raw
            raise error.with_traceback(None) from None

    def __exit__(self, *exception: object) -> None:
        with contextlib.nullcontext() if exception[0] is None else contextlib.suppress(Error):
            self.close()

    def _flush_at_exit(self) -> None:
        try:
            if not self.closed:
                self.flush()
        except Error as error:
            warnings.warn(f"at exit: {error}", RuntimeWarning, stacklevel=1)

    def _summary(self) -> str:
        return f"in {self._folder!r}"


def _budget(value: int | None, name: str) -> int:
    return abi.KVF_KEEP_BUDGET if value is None else integer(value, name, 0, abi.KVF_KEEP_BUDGET - 1)


def open_store(
    folder: Path,
    memory_bytes: int | None = None,
    disk_bytes: int | None = None,
    *,
    codec: str = "lossless",
    repair: bool = False,
    context: Context | None = None,
) -> Store:
    """Opens the store in `folder`, or makes one if that is new or empty. Any number of processes may have it open.

    What it did otherwise than it was asked, or had to drop, comes as a RuntimeWarning.

    Args:
        memory_bytes, disk_bytes: The budget of each tier, where 0 turns it off. None keeps the store's own, which for
            a new store is 0. With both None, the store must exist. Smaller budgets than before keep the most useful
            keys. While other processes have it open, theirs stand.
        codec: How this process keeps what it puts: "lossless" or "none". It reads both kinds.
        repair: Opens a store whose index is damaged, with what can be saved of it.
        context: Logs the store's warnings, and is the default of its bindings.
    """
    flags = _CODEC_FLAGS[CODECS.code(codec, "codec")] | (abi.KVF_STORE_REPAIR if repair else 0)
    options, path = sized(abi.kvf_store_options, flags=flags), file_name(folder, "folder")
    budgets = _budget(memory_bytes, "memory_bytes"), _budget(disk_bytes, "disk_bytes")
    context = context_for(None) if context is None else instance(context, "context", Context)
    store = Store._adopt(
        create(lib.kvf_store_free, lib.kvf_store_open, context._open(), path, *budgets, byref(options))
    )
    store._context, store._dependents, store._folder = context, weakref.WeakSet(), os.fsdecode(path)
    open_stores[id(store)] = store
    for index in itertools.count():
        if (line := lib.kvf_store_warning(store._open(), index)) is None:
            break
        warnings.warn(line.decode(), RuntimeWarning, stacklevel=2)
    return store
