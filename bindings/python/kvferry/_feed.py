"""The feed of changes to the keys of a space."""

from typing import NamedTuple

from . import _abi as abi
from ._handles import Raw
from ._library import describe, lib
from ._values import Names

_KINDS = Names("KVF_KEY_")
_EVENTS_AT_ONCE = 1024


class KeyEvent(NamedTuple):
    """One change. `kind` is "stored", "evicted", or "cleared" for the whole space, when `key` is empty."""

    kind: str
    key: bytes


class Feed(NamedTuple):
    """The changes since a cursor, oldest first, and the `cursor` to go on from. With `has_dropped`, some are lost."""

    events: list[KeyEvent]
    cursor: int
    has_dropped: bool


def read_feed(binding: Raw, cursor: int) -> Feed:
    events: list[KeyEvent] = []
    room, has_dropped = (abi.kvf_key_event * _EVENTS_AT_ONCE)(), False
    while True:
        info = describe(abi.kvf_feed_info, lib.kvf_binding_feed, binding, cursor, room, len(room))
        events += (KeyEvent(_KINDS.name(each.kind), bytes(each.key)[: each.length]) for each in room[: info.count])
        cursor, has_dropped = info.cursor, has_dropped or bool(info.has_dropped)
        if info.count < len(room):
            return Feed(events, cursor, has_dropped)
