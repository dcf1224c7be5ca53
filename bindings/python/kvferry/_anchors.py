"""Notices that PyTorch has moved a tensor's memory, which no reference to the tensor prevents."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ._errors import InvalidArgumentError


class Anchor(NamedTuple):
    """Keeps a PyTorch storage alive, and remembers where it lay when its address was taken."""

    name: str
    storage: Any
    pointer: int
    nbytes: int


Anchors = tuple[Anchor, ...]


def anchor_of(tensor: Any, name: str) -> Anchor:
    storage = tensor.untyped_storage()
    return Anchor(name, storage, storage.data_ptr(), storage.nbytes())


def distinct(anchors: Iterable[Anchor]) -> Anchors:
    """Leaves one anchor for views of one storage, so that it is checked once."""
    found: dict[tuple[int, int], Anchor] = {}
    for anchor in anchors:
        found.setdefault((id(anchor.storage), anchor.pointer), anchor)
    return tuple(found.values())


def refuse_moved(anchors: Iterable[Anchor]) -> None:
    for name, storage, pointer, nbytes in anchors:
        if storage.data_ptr() != pointer or storage.nbytes() < nbytes:
            raise InvalidArgumentError(
                f"PyTorch has moved or freed the memory of {name} since kvferry was given it, as resize_, "
                "share_memory_ and sending a tensor to another process do; do those first, or pass the tensor again"
            )
