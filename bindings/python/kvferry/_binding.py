"""Bindings: one space of a store's keys, with this process's caches."""

from array import array
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_size_t, create_string_buffer
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _abi as abi
from ._context import Context
from ._errors import UnsupportedError
from ._feed import Feed, read_feed
from ._handles import Handle, Raw, create
from ._hold import Hold
from ._keys import Keys, pack_keys
from ._library import call, fetch, lib
from ._members import Member
from ._memory import Cache
from ._side import Ids, Uses, pack_ids
from ._transfer import Handling, Transfer, TransferOptions, start
from ._values import refuse, refuse_options, u64

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._store import Store


class _Bound(NamedTuple):
    """All that an open binding keeps alive. A call reads it once, so a close on another thread cannot hurt it."""

    store: "Store"
    context: Context
    caches: Sequence[Cache]
    # Their C handles, which serve even if the caller has closed a cache.
    cache_raws: Sequence[Raw]
    layers: int


def _host_ids(blocks: Ids, uses: Uses) -> tuple[int, int]:
    """The address and the count of 64-bit ids."""
    pointer, count, dtype, flags = pack_ids(blocks, "blocks", uses)
    if flags & abi.KVF_IDS_ON_DEVICE:
        raise UnsupportedError("blocks is on the GPU, but a store reads its ids on the host; pass a list")
    if dtype == abi.KVF_DTYPE_I64:
        return pointer, count
    uses.kept.append(widened := array("q", (c_int32 * count).from_address(pointer)[:]))
    return widened.buffer_info()


def _without_context(function: Callable[..., int]) -> Callable[..., int]:
    """`start` passes a context first, but a binding has its own."""
    return lambda _context, *arguments: function(*arguments)


class Binding(Handle):
    """One space of a store's keys, from `Store.bind`. Its holds and transfers go on if it is closed or dropped.

    A key is 1 to 64 bytes. The keys of a call are a list or any other iterable, in the order of their prefix.

    Attributes:
        space: The id of its space, as `Store.spaces` and `Store.clear` have it.
    """

    __slots__ = ("_bound", "space")
    space: str
    _bound: _Bound | None

    @classmethod
    def _of(cls, raw: Raw, store: "Store", context: Context, members: Sequence[Member]) -> "Binding":
        caches = [member.source for member in members if isinstance(member.source, Cache)]
        raw.parts = raws = [member.raw for member in members if isinstance(member.source, Cache)]
        layers = max((cache.geometry.layers for cache in caches), default=1)
        binding = cls._adopt(raw)
        binding._bound = _Bound(store, context, caches, raws, layers)
        binding.space = lib.kvf_binding_space(raw).decode()
        return binding

    def _open_bound(self) -> tuple[Raw, _Bound]:
        # A close lets the handle go first, so if that is open, this was read before.
        bound = self._bound
        raw = self._open()
        assert bound is not None
        return raw, bound

    def _move(self, function: Callable[..., int], keys: Keys, blocks: Ids, by_layer: bool, options: Any) -> Transfer:
        raw, bound = self._open_bound()
        if (context := options.pop("context", None)) not in (None, bound.context):
            raise refuse("context", context, "a binding keeps to one, so pass it to bind")
        (joined, lengths, count), uses = pack_keys(keys), Uses()
        ids, id_count = _host_ids(blocks, uses)
        if id_count != count:
            raise refuse("blocks", blocks, f"it has {id_count} ids for {count} keys, so give one for each key")
        for cache in bound.cache_raws:
            uses.add_cache(cache)
        stages = {0: uses.anchors}
        if by_layer and options.get("held"):
            stages = {layer: uses.anchors_of_layer(layer) for layer in range(bound.layers)}
        arguments = raw, joined, lengths, count, ids, abi.KVF_COPY_BY_LAYER if by_layer else 0
        common = arguments, bound.caches, (count,), None, stages, bool(by_layer)
        return start(_without_context(function), *common, context=bound.context, **options)

    def put(self, keys: Keys, blocks: Ids, *, by_layer: bool = False, **options: "Unpack[TransferOptions]") -> Transfer:
        """Starts storing this process's layers and heads of each block under its key. One that is there is touched.

        The transfer ends when the engine may reuse its blocks, and every process can find the parts. It has a position
        for each key, which fails with NoRoomError if all that could be evicted is held.

        Args:
            blocks: One id for each key, on the host: a list, a range or an integer array.
            by_layer: Gives each layer a stage of its own: layer n of this process's caches is stage n.
            options: Those of `submit`, with the same defaults. The context is the binding's.
        """
        return self._move(lib.kvf_binding_put, keys, blocks, by_layer, options)

    def get(self, keys: Keys, blocks: Ids, *, by_layer: bool = False, **options: "Unpack[TransferOptions]") -> Transfer:
        """Starts bringing each key into its block, from the nearest tier. It takes the arguments of `put`.

        A position fails with NotFoundError for a miss, or with CorruptError for a damaged key, which is dropped. The
        others arrive. Keys are looked up now, or with `after` when the transfer starts.
        """
        return self._move(lib.kvf_binding_get, keys, blocks, by_layer, options)

    def prefetch(self, keys: Keys, **options: "Unpack[Handling]") -> Transfer:
        """Starts verifying keys into the memory tier: this process's layers and heads, or all if it has no cache.

        Positions fail as those of `get` do, or with NoRoomError. It takes the options of `submit` that need no stream.
        """
        refuse_options(options, Handling.__annotations__)
        (raw, bound), packed = self._open_bound(), pack_keys(keys)
        function = _without_context(lib.kvf_binding_prefetch)
        return start(function, (raw, *packed), (), (packed[2],), context=bound.context, **options)

    def match(self, keys: Keys) -> int:
        """How many leading keys are there. It never waits for the disk, and does not count as a use of them."""
        return int(fetch(c_size_t, lib.kvf_binding_match, self._open(), *pack_keys(keys)))

    def contains(self, keys: Keys) -> list[bool]:
        """Whether each key is there."""
        raw, (joined, lengths, count) = self._open(), pack_keys(keys)
        found = create_string_buffer(count)
        call(lib.kvf_binding_contains, raw, joined, lengths, count, found)
        return list(map(bool, found.raw))

    def hold(self, keys: Keys, in_memory: bool = False) -> Hold:
        """Keeps the leading keys that are there from being evicted, or with `prefix=False` all that are there.

        With `in_memory`, they also stay in the memory tier: those that are there now, and those that a `prefetch` or
        a `get` brings.
        """
        (raw, bound), packed = self._open_bound(), pack_keys(keys)
        flags = abi.KVF_HOLD_IN_MEMORY if in_memory else 0
        hold = Hold._of(create(lib.kvf_hold_free, lib.kvf_binding_hold, raw, *packed, flags), packed[2], bound.store)
        bound.store._close_with_it(hold)
        return hold

    def remove(self, keys: Keys) -> None:
        """Durably removes keys, held or not, and voids their puts in flight. A key that is not there is no error."""
        listed = list(keys) if isinstance(keys, set | frozenset) else keys
        call(lib.kvf_binding_remove, self._open(), *pack_keys(listed))

    def clear(self) -> None:
        """Durably removes all keys of the space, at a cost that does not depend on their number."""
        call(lib.kvf_binding_clear, self._open())

    def feed(self, cursor: int = 0) -> Feed:
        """What any process has stored or evicted in this space since `cursor`, which an earlier call gave.

        Cursor 0 is when the first of the present processes opened the store. The keys that it found make no events.
        """
        return read_feed(self._open(), u64(cursor, "cursor"))

    def close(self) -> None:
        """Gives up this handle. Its holds and transfers go on."""
        self._raw = None
        self._bound = None

    def _summary(self) -> str:
        return f"of space {self.space}"
