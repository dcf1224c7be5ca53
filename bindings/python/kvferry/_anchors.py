"""Notices that an array's memory has moved, which no reference to a tensor, an mmap or a bytearray prevents."""

from collections.abc import Iterable
from typing import Protocol

from ._errors import InvalidArgumentError


class Storage(Protocol):
    """What owns an array's memory, as a PyTorch storage does."""

    def data_ptr(self) -> int: ...

    def nbytes(self) -> int: ...


class Anchor:
    """Keeps a storage alive, and remembers where it lay when the address of the array `name` was taken."""

    __slots__ = ("name", "nbytes", "pointer", "present_nbytes", "present_pointer")

    def __init__(self, storage: Storage, name: str) -> None:
        self.name, self.pointer, self.nbytes = name, storage.data_ptr(), storage.nbytes()
        # Every copy calls these for every layer, and looking them up would take as long again.
        self.present_pointer, self.present_nbytes = storage.data_ptr, storage.nbytes


Anchors = tuple[Anchor, ...]


def distinct(groups: Iterable[Anchors]) -> Anchors:
    """Leaves one anchor for all the views of one storage, so that it is checked once."""
    found: dict[tuple[int, int], Anchor] = {}
    for anchors in groups:
        for anchor in anchors:
            found.setdefault((anchor.pointer, anchor.nbytes), anchor)
    return tuple(found.values())


def refuse_moved(*groups: Anchors) -> None:
    for anchors in groups:
        for anchor in anchors:
            if anchor.present_pointer() != anchor.pointer or anchor.present_nbytes() < anchor.nbytes:
                raise InvalidArgumentError(
                    f"the memory of {anchor.name} has moved or been freed since kvferry was given it, as by resize_, "
                    "share_memory_, sending a tensor to another process or closing an mmap; pass the array again"
                )
