"""What a checkpoint and a set of loaded tensors share: tensors by name."""

from collections.abc import Callable, Iterator, Mapping
from ctypes import POINTER, c_size_t, c_uint64, c_void_p, cast, string_at
from typing import TypeVar

from . import _abi as abi
from ._errors import NotFoundError
from ._handles import Handle, Raw
from ._library import describe, fetch

V = TypeVar("V")


def text_of(lent: abi.kvf_text) -> str:
    return string_at(c_void_p.from_buffer(lent).value or 0, lent.length).decode() if lent.length else ""


def extents_of(pointer: int | None, rank: int) -> tuple[int, ...]:
    return tuple(cast(pointer, POINTER(c_uint64))[:rank]) if pointer else ()


def tensor_name(name: object) -> tuple[bytes, int]:
    """A name and its length. It may hold NULs, as JSON allows."""
    try:
        if isinstance(name, str):
            return (encoded := name.encode()), len(encoded)
    except UnicodeEncodeError:
        pass
    raise NotFoundError(f"there is no tensor {name!r}; a name is a string of valid Unicode")


class _ByName(Handle, Mapping[str, V]):
    """A mapping whose values are made only when they are asked for."""

    __slots__ = ()
    _count: Callable[..., int]
    _describe: Callable[..., int]
    _find: Callable[..., int]

    def _value(self, raw: Raw, index: int, info: abi.kvf_tensor_info) -> V:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._count(self._open())

    def __iter__(self) -> Iterator[str]:
        raw = self._open()
        for index in range(self._count(raw)):
            yield text_of(describe(abi.kvf_tensor_info, self._describe, raw, index).name)

    def __getitem__(self, name: str) -> V:
        raw = self._open()
        index = fetch(c_size_t, self._find, raw, *tensor_name(name))
        return self._value(raw, index, describe(abi.kvf_tensor_info, self._describe, raw, index))

    def _summary(self) -> str:
        return f"of {len(self)} tensors"
