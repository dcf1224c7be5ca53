"""What a checkpoint stores."""

from ctypes import byref
from dataclasses import dataclass

from . import _abi as abi
from ._by_name import _ByName, extents_of, text_of
from ._handles import Raw, create
from ._library import call, lib
from ._values import Path, file_name


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a checkpoint. `dtype` is its safetensors name, such as "BF16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint(_ByName[StoredTensor]):
    """The index of a .safetensors file, of a model.safetensors.index.json, or of a model's folder.

    It maps names to `StoredTensor`s, in the order of the files, and reads no payload.
    """

    __slots__ = ()
    _count, _describe, _find = lib.kvf_checkpoint_count, lib.kvf_checkpoint_describe, lib.kvf_checkpoint_find

    def __init__(self, path: Path) -> None:
        self._raw = create(lib.kvf_checkpoint_free, lib.kvf_checkpoint_open, file_name(path))

    def _value(self, raw: Raw, index: int, info: abi.kvf_tensor_info) -> StoredTensor:
        return StoredTensor(text_of(info.name), info.dtype_name.decode(), extents_of(info.shape, info.rank), info.bytes)

    @property
    def metadata(self) -> dict[str, str]:
        """The files' "__metadata__"."""
        raw, key, value, found = self._open(), abi.kvf_text(), abi.kvf_text(), {}
        for index in range(lib.kvf_checkpoint_metadata_count(raw)):
            call(lib.kvf_checkpoint_metadata, raw, index, byref(key), byref(value))
            found[text_of(key)] = text_of(value)
        return found
