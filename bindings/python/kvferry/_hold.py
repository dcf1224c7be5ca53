"""Holds: keys that a store keeps from eviction."""

from ctypes import c_size_t, create_string_buffer

from ._handles import Handle, Raw
from ._library import call, fetch, lib


class Hold(Handle):
    """Keeps keys from being evicted until it is closed or dropped, or its process ends. They can still be removed.

    Attributes:
        count: How many leading keys it holds.
        held: For each key, whether it is held. With `prefix=False`, keys after a miss are held too.
    """

    __slots__ = ("_store", "count", "held")
    count: int
    held: list[bool]
    # Kept, so that it is flushed at exit.
    _store: object

    @classmethod
    def _of(cls, raw: Raw, keys: int, store: object) -> "Hold":
        hold, flags = cls._adopt(raw), create_string_buffer(keys)
        call(lib.kvf_hold_list, raw, flags, keys)
        hold.count, hold.held = fetch(c_size_t, lib.kvf_hold_count, raw), list(map(bool, flags.raw))
        hold._store = store
        return hold

    def count_in_memory(self) -> int:
        """How many leading keys a `get` would now find in memory. With `in_memory=True`, they stay there."""
        return int(fetch(c_size_t, lib.kvf_hold_count_in_memory, self._open()))

    def close(self) -> None:
        """Lets the keys be evicted again. A `get` in flight keeps its own."""
        self._raw = self._store = None

    def _summary(self) -> str:
        return f"on {sum(self.held)} of {len(self.held)} keys"
