"""What a checkpoint stores."""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from ctypes import byref, c_char_p
from dataclasses import dataclass
from itertools import islice

from . import _abi as abi
from ._by_name import _ByName, extents_of, text_of
from ._handles import Raw, create
from ._library import call, lib, sized
from ._scales import scales_by_weight
from ._values import Path, file_name, optional_text, refuse


class CheckpointWarning(UserWarning):
    """Opening a checkpoint passed over a file or found something amiss, such as a stale index."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a checkpoint. `dtype` is its safetensors name, such as "BF16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint(_ByName[StoredTensor]):
    """The index of a model's folder, of a model.safetensors.index.json, or of one .safetensors file or a list of them.

    It maps names to `StoredTensor`s, in the order of the files, and reads no payload.

    Args:
        variant: Which of a folder's variants to read, such as "fp16" for model.fp16.safetensors.
    """

    __slots__ = ("_scales",)
    _count, _describe, _find = lib.kvf_checkpoint_count, lib.kvf_checkpoint_describe, lib.kvf_checkpoint_find

    def __init__(self, path: Path | Iterable[Path], *, variant: str | None = None) -> None:
        self._raw = _open_checkpoint(_file_names(path), variant)
        self._scales: dict[str, list[str]] | None = None
        for line in self.warnings:
            warnings.warn(line, CheckpointWarning, stacklevel=_level_of_caller())

    def _value(self, raw: Raw, index: int, info: abi.kvf_tensor_info) -> StoredTensor:
        return StoredTensor(text_of(info.name), info.dtype_name.decode(), extents_of(info.shape, info.rank), info.bytes)

    def _scales_of(self, weight: str) -> list[str]:
        """The names are sorted out once, since a caller may load a model layer by layer."""
        if self._scales is None:
            self._scales = scales_by_weight(self)
        return self._scales.get(weight, [])

    @property
    def metadata(self) -> dict[str, str]:
        """The files' "__metadata__"."""
        raw, key, value, found = self._open(), abi.kvf_text(), abi.kvf_text(), {}
        for index in range(lib.kvf_checkpoint_metadata_count(raw)):
            call(lib.kvf_checkpoint_metadata, raw, index, byref(key), byref(value))
            found[text_of(key)] = text_of(value)
        return found

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the open passed over or found amiss. Each was also issued as a `CheckpointWarning`."""
        raw, lines = self._open(), list[str]()
        while (line := lib.kvf_checkpoint_warning(raw, len(lines))) is not None:
            lines.append(line.decode())
        return tuple(lines)


Source = Checkpoint | Path | Iterable[Path]


def as_checkpoint(source: Source, variant: str | None = None) -> Checkpoint:
    """Opens `source`, unless it is open already."""
    if not isinstance(source, Checkpoint):
        return Checkpoint(source, variant=variant)
    if variant is not None:
        raise refuse("variant", variant, "the checkpoint is open already, so pass the variant to Checkpoint")
    return source


def _open_checkpoint(names: list[bytes], variant: str | None) -> Raw:
    if len(names) == 1 and variant is None:
        return create(lib.kvf_checkpoint_free, lib.kvf_checkpoint_open, names[0])
    paths = (c_char_p * len(names))(*names)
    options = sized(abi.kvf_checkpoint_options, variant=optional_text(variant, "variant"))
    return create(lib.kvf_checkpoint_free, lib.kvf_checkpoint_open_with, paths, len(names), byref(options))


def _file_names(path: Path | Iterable[Path]) -> list[bytes]:
    if isinstance(path, str | bytes | os.PathLike):
        return [file_name(path)]
    # A mapping, such as a Checkpoint, would give its keys.
    if not isinstance(path, Iterable) or isinstance(path, Mapping):
        raise refuse("path", path, "pass a string or path with no NUL, or a list of them")
    # The library refuses one more than its limit, however many there would be.
    files = islice(path, abi.KVF_MAX_SHARDS + 1)
    return [file_name(file, f"path[{index}]") for index, file in enumerate(files)]


def _level_of_caller() -> int:
    """The `stacklevel` of the nearest frame outside this package, for a warning from the function that asks."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    return level
