"""Loaded tensors."""

import importlib
import itertools
from ctypes import byref, c_char, c_uint64, c_void_p
from typing import Any

from . import _abi as abi
from . import _dlpack as dlpack
from ._anchors import Anchors, refuse_moved
from ._by_name import _ByName, extents_of, text_of
from ._errors import InvalidArgumentError, UnsupportedError
from ._handles import Raw, create
from ._library import fetch, lib
from ._memory import Buffer
from ._raw import copy_bytes
from ._streams import StreamsInUse
from ._transfer import place
from ._values import FRAMEWORK_DTYPES, TIERS


def _numpy_dtype(numpy: Any, name: str, dtype: str) -> Any:
    spelling = next((long for long, short in FRAMEWORK_DTYPES.items() if short == dtype), None)
    if spelling is None:
        raise UnsupportedError(f"tensor {name!r} is {dtype}, whose elements share bytes; call tobytes()")
    if not dtype.startswith(("BF", "F8")):
        return numpy.dtype(spelling)
    try:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), spelling))
    except (ImportError, AttributeError) as cause:
        remedy = "install ml_dtypes, or load it with dtype='F32'"
        raise UnsupportedError(f"tensor {name!r} is {dtype}, which NumPy lacks; {remedy}") from cause


class Tensor:
    """A loaded tensor, which outlives its set. `torch.from_dlpack` and `numpy.asarray` take it without a copy.

    Attributes:
        dtype: Its safetensors name, such as "BF16".
        strides: In bytes. There are none for a scalar, or for F4 and F6, which are dense.
        pointer: The first element's host or device address.
        device: The GPU that holds it, or None.
    """

    __slots__ = (
        "_anchors",
        "_index",
        "_set",
        "_users",
        "device",
        "dtype",
        "name",
        "nbytes",
        "pointer",
        "shape",
        "strides",
        "tier",
    )

    def __init__(self, raw: Raw, index: int, info: abi.kvf_tensor_info) -> None:
        self._set, self._index = raw, index
        self._anchors: Anchors = ()
        # Set if its memory goes back to a stream of tensors.
        self._users: StreamsInUse | None = None
        self.name = text_of(info.name)
        self.dtype: str = info.dtype_name.decode()
        self.shape = extents_of(info.shape, info.rank)
        self.strides = extents_of(info.strides, info.rank)
        self.nbytes: int = info.bytes
        self.pointer: int = info.pointer or 0
        self.tier = TIERS.name(info.tier)
        self.device: int | None = None if info.device == abi.KVF_NO_DEVICE else info.device

    def buffer(self) -> tuple[Buffer, int]:
        """The buffer that holds it, and its offset there."""
        offset = c_uint64()

        def find(output: object, error: object) -> int:
            return int(lib.kvf_tensors_buffer(self._set, self._index, output, byref(offset), error))

        raw = create(lib.kvf_buffer_free, find)
        raw.anchors = self._anchors
        return Buffer._of(raw, self.device), offset.value

    def tobytes(self) -> bytes:
        """A copy of its elements in row-major order, from whichever tier."""
        if not self.nbytes:
            return b""
        refuse_moved(self._anchors)
        # The axes outside the longest contiguous run.
        outer, run = list(zip(self.shape, self.strides, strict=False)), self.nbytes
        for extent, _ in outer:
            run //= extent
        while outer and (outer[-1][0] == 1 or outer[-1][1] == run):
            run *= outer.pop()[0]
        reach, start = run + sum(stride * (extent - 1) for extent, stride in outer), self.pointer
        if self.device is not None:
            (buffer, offset), host = self.buffer(), Buffer.allocate(reach)
            copy_bytes(buffer, host, reach, src_offset=offset).wait()
            start = host.pointer
        data = memoryview((c_char * reach).from_address(start))
        starts = map(sum, itertools.product(*([step * stride for step in range(extent)] for extent, stride in outer)))
        return b"".join(data[first : first + run] for first in starts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """For `numpy.asarray`: a host tensor where it lies. BF16 and FP8 need the package ml_dtypes."""
        if self.device is not None:
            raise UnsupportedError(f"tensor {self.name!r} is on the GPU; load it with device='cpu', or call tobytes()")
        numpy, (buffer, offset) = importlib.import_module("numpy"), self.buffer()
        kind, memory = _numpy_dtype(numpy, self.name, self.dtype), buffer.view() if self.nbytes else None
        array = numpy.ndarray(self.shape, kind, memory, offset, self.strides or None)
        if dtype is not None and numpy.dtype(dtype) != kind and copy is False:
            raise InvalidArgumentError(f"copy is False, but tensor {self.name!r} is {self.dtype}, not {dtype}")
        return array.astype(kind if dtype is None else dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.device is None else (dlpack.CUDA, self.device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A DLPack capsule: of the tensor where it lies, or of a copy if `copy` or `dl_device` asks for one.

        The bytes have all arrived, so `stream` has nothing to wait for.
        """
        refuse_moved(self._anchors)
        is_moved = dl_device not in (None, self.__dlpack_device__())
        if is_moved and (copy is False or dl_device != (dlpack.CPU, 0)):
            raise _ExportError(f"{self!r} is exported where it lies, or as a copy there or on the CPU")
        is_copy = bool(copy) or is_moved
        if is_copy:
            tensors, index = self._copy("system" if is_moved or self.device is None else "device"), 0
        else:
            tensors, index = self._set, self._index
            if self._users is not None:
                # -1 says that the consumer names none, as None does for host memory.
                self._users.add(None if stream in (None, -1) else stream)
        versioned = max_version is not None and max_version[0] >= 1
        flags = 0 if versioned else abi.KVF_DLPACK_LEGACY
        managed = fetch(c_void_p, lib.kvf_tensors_export_dlpack, tensors, index, flags)
        if versioned and is_copy:
            dlpack.Versioned.from_address(managed).flags |= dlpack.IS_COPY
        return dlpack.capsule_of(managed, versioned)

    def _copy(self, tier: str) -> Raw:
        """A set that holds a copy of it, made after the work on the current stream."""
        context, order, stream = place([self.buffer()[0]], background=True)
        arguments = context._open(), self._set, self._index, TIERS.code(tier, "tier"), order, stream
        return create(lib.kvf_tensors_free, lib.kvf_tensors_copy, *arguments)

    def __repr__(self) -> str:
        place = f"in {self.tier} memory" if self.device is None else f"on cuda:{self.device}"
        return f"<kvferry.Tensor {self.name!r} {self.dtype} {list(self.shape)} {place}>"


class _ExportError(UnsupportedError, BufferError):
    """DLPack's consumers expect a BufferError."""


class Tensors(_ByName[Tensor]):
    """The results of a load, by name."""

    __slots__ = ("_anchors",)
    # Those of each result that lies in the caller's memory.
    _anchors: dict[str, Anchors]
    _count, _describe, _find = lib.kvf_tensors_count, lib.kvf_tensors_describe, lib.kvf_tensors_find

    @classmethod
    def _of(cls, raw: Raw, anchors: dict[str, Anchors]) -> "Tensors":
        tensors = cls._adopt(raw)
        tensors._anchors = anchors
        return tensors

    def _value(self, raw: Raw, index: int, info: abi.kvf_tensor_info) -> Tensor:
        tensor = Tensor(raw, index, info)
        tensor._anchors = self._anchors.get(tensor.name, ())
        return tensor

    def close(self) -> None:
        self._raw, self._anchors = None, {}
