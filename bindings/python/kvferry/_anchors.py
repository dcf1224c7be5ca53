"""Notices that an array's memory has moved, which no reference to a tensor, an mmap or a bytearray prevents."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ._errors import InvalidArgumentError


class Storage(Protocol):
    """What owns an array's memory, as a PyTorch storage does."""

    def data_ptr(self) -> int: ...

    def nbytes(self) -> int: ...


class Anchor(NamedTuple):
    """Keeps a storage alive, and remembers where it lay when the address of the array `name` was taken."""

    name: str
    storage: Storage
    pointer: int
    nbytes: int


Anchors = tuple[Anchor, ...]


def anchor_of(storage: Storage, name: str) -> Anchor:
    return Anchor(name, storage, storage.data_ptr(), storage.nbytes())


def distinct(groups: Iterable[Anchors]) -> Anchors:
    """Leaves one anchor for all the views of one storage, so that it is checked once."""
    found: dict[tuple[int, int], Anchor] = {}
    for anchors in groups:
        for anchor in anchors:
            found.setdefault((anchor.pointer, anchor.nbytes), anchor)
    return tuple(found.values())


def refuse_moved(*groups: Anchors) -> None:
    for anchors in groups:
        for name, storage, pointer, nbytes in anchors:
            if storage.data_ptr() != pointer or storage.nbytes() < nbytes:
                raise InvalidArgumentError(
                    f"the memory of {name} has moved or been freed since kvferry was given it, as by resize_, "
                    "share_memory_, sending a tensor to another process or closing an mmap; pass the array again"
                )
