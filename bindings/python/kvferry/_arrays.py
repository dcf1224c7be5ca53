"""Finds where another library's array lies, without importing that library or copying the array."""

import ctypes as c
import math
import mmap
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _dlpack as dlpack
from ._anchors import Anchor, Anchors
from ._errors import Error, InvalidArgumentError
from ._values import dtype_name


class View(NamedTuple):
    """An array's memory, which stays where it is for as long as `owner` lives and `anchors` hold."""

    owner: object
    pointer: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    # In bytes, and 0 where the extent is 1, since libraries disagree about those.
    strides: tuple[int, ...]
    read_only: bool
    # The GPU that holds it, or None for host memory.
    device: int | None = None
    pinned: bool = False
    # The top-level module of its type.
    framework: str = ""
    anchors: Anchors = ()
    # The width of elements that share bytes. Those are dense, and their itemsize and strides are 0.
    packed_bits: int = 0

    def reach(self) -> int:
        """Bytes from the first element to the end of the last."""
        if self.packed_bits:
            return -(-math.prod(self.shape) * self.packed_bits // 8)
        steps = (stride * (extent - 1) for extent, stride in zip(self.shape, self.strides, strict=True))
        return sum(steps) + self.itemsize if all(self.shape) else 0

    def is_contiguous(self) -> bool:
        return not all(self.shape) or self.strides == _strides(self.shape, None, self.itemsize)

    def require_forward(self, name: str) -> None:
        if any(stride < 0 for stride in self.strides):
            raise InvalidArgumentError(f"{name} has negative strides, {self.strides}; pass a view that is not reversed")


def _strides(shape: Sequence[int], given: Sequence[int] | None, itemsize: int, unit: int = 1) -> tuple[int, ...]:
    if given is None:
        given, unit = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], itemsize
    return tuple([stride * unit if extent > 1 else 0 for extent, stride in zip(shape, given, strict=True)])


def _of_torch(tensor: Any, name: str) -> View:
    """PyTorch's DLPack export refuses parameters, tensors on another GPU than the current one, and (before 2.9) FP8."""
    if not (tensor.is_cuda or tensor.is_cpu):
        raise BufferError(f"it is on device {tensor.device}, not on the CPU or a CUDA GPU")
    if tensor.is_neg() or tensor.is_conj():
        raise BufferError("its values are negated or conjugated lazily; resolve them first")
    size, shape = tensor.element_size(), tuple(tensor.shape)
    strides = _strides(shape, tensor.stride(), size, size)
    device = tensor.get_device() if tensor.is_cuda else None
    pinned = device is None and sys.modules["torch"].cuda.is_initialized() and tensor.is_pinned()
    # The anchor keeps the storage even if the caller assigns to `tensor.data`.
    anchor, dtype = Anchor(tensor.untyped_storage(), name), dtype_name(tensor.dtype)
    return View(anchor, tensor.data_ptr(), dtype, size, shape, strides, False, device, pinned, "torch", (anchor,))


class _BufferStorage:
    """An mmap or a bytearray as a storage. Holding a view of it instead would stop its owner from closing it."""

    def __init__(self, buffer: mmap.mmap | bytearray) -> None:
        self._buffer = buffer

    def data_ptr(self) -> int:
        return 0 if getattr(self._buffer, "closed", False) else _address_of(self._buffer)

    def nbytes(self) -> int:
        return 0 if getattr(self._buffer, "closed", False) else len(self._buffer)


def _watch_base(array: Any, name: str) -> tuple[object, Anchors]:
    """For a NumPy array or a memoryview, gives what holds the owner of its memory still, or else notices a move."""
    base, is_exported = array, False
    while (below := base.obj if isinstance(base, memoryview) else getattr(base, "base", None)) is not None:
        base, is_exported = below, isinstance(base, memoryview)
    if _is(base, "torch", "Tensor"):
        return None, (Anchor(base.untyped_storage(), name),)
    if _is(base, "numpy", "ndarray"):
        # NumPy will not resize an array that has a weak reference, even with refcheck=False.
        return weakref.ref(base), ()
    if isinstance(base, mmap.mmap | bytearray) and not is_exported:
        return None, (Anchor(_BufferStorage(base), name),)
    return None, ()


def _of_numpy(array: Any, name: str) -> View:
    """NumPy's DLPack export refuses the dtypes of ml_dtypes, and (before 2.1) read-only arrays."""
    if not array.dtype.isnative or array.dtype.hasobject:
        raise BufferError(f"its dtype, {array.dtype}, is not a number in this machine's byte order")
    pointer, read_only = array.__array_interface__["data"]
    strides = _strides(array.shape, array.strides, array.itemsize)
    dtype, (hold, anchors) = dtype_name(array.dtype), _watch_base(array, name)
    return View((array, hold), pointer, dtype, array.itemsize, array.shape, strides, read_only, anchors=anchors)


def _of_dlpack(array: Any) -> View:
    framework = type(array).__module__.partition(".")[0]
    immutable = framework in ("jax", "jaxlib")
    if immutable:
        # JAX shows no stream to order after, but an array that is ready never changes.
        array.block_until_ready()
    # -1 asks for no ordering now: each transfer orders itself later.
    options = {} if immutable or array.__dlpack_device__()[0] in (dlpack.CPU, dlpack.CUDA_HOST) else {"stream": -1}
    try:
        capsule = array.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    tensor, flags = dlpack.read(capsule)
    if flags & dlpack.IS_COPY:
        raise BufferError("its library exported a copy")
    if tensor.device_type not in (dlpack.CPU, dlpack.CUDA, dlpack.CUDA_HOST, dlpack.CUDA_MANAGED):
        raise BufferError(f"it is on DLPack device type {tensor.device_type}, not on the CPU or a CUDA GPU")
    size, shape = tensor.bits * tensor.lanes // 8, tuple(tensor.shape[: tensor.ndim])
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    packed = None if flags & dlpack.IS_PADDED else tensor.packed_dtype()
    if packed and all(shape) and _strides(shape, strides, 1) != _strides(shape, None, 1):
        raise BufferError(f"its {packed} elements share bytes, so it must be contiguous")
    return View(
        owner=(capsule, array),
        pointer=(tensor.data or 0) + tensor.byte_offset,
        dtype=packed or tensor.dtype(),
        itemsize=size,
        shape=shape,
        strides=_strides(shape, strides, size, size),
        read_only=immutable or bool(flags & dlpack.READ_ONLY),
        device=tensor.device_id if tensor.device_type in (dlpack.CUDA, dlpack.CUDA_MANAGED) else None,
        pinned=tensor.device_type == dlpack.CUDA_HOST,
        framework=framework,
        packed_bits=tensor.bits if packed else 0,
    )


_get_buffer = dlpack.python_function("PyObject_GetBuffer", c.c_int, c.py_object, c.c_void_p, c.c_int)
_release_buffer = dlpack.python_function("PyBuffer_Release", None, c.c_void_p)
_PYBUF_STRIDES = 0x18
_FORMATS = {**dict.fromkeys("bhilqn", "I"), **dict.fromkeys("BHILQNc", "U"), **dict.fromkeys("efd", "F")}


def _address_of(buffer: object) -> int:
    # A Py_buffer, whose first field is the address.
    exported = (c.c_void_p * 16)()
    _get_buffer(buffer, exported, _PYBUF_STRIDES)
    pointer: int = exported[0] or 0
    _release_buffer(exported)
    return pointer


def _of_buffer(view: memoryview, name: str) -> View:
    """The memoryview goes on holding the export."""
    shape, kind = view.shape or (), _FORMATS.get(view.format.lstrip("@=<"))
    dtype = f"{kind}{8 * view.itemsize}" if kind else f"format {view.format!r}"
    strides, (hold, anchors) = _strides(shape, view.strides, view.itemsize), _watch_base(view, name)
    return View((view, hold), _address_of(view), dtype, view.itemsize, shape, strides, view.readonly, anchors=anchors)


def _is(array: object, module: str, kind: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), kind, ()))


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or isinstance(value, memoryview)


def view_of(array: Any, name: str) -> View:
    """Takes a PyTorch or NumPy array, or anything with DLPack or the buffer protocol."""
    try:
        if _is(array, "torch", "Tensor"):
            return _of_torch(array, name)
        if _is(array, "numpy", "ndarray"):
            return _of_numpy(array, name)
        return _of_dlpack(array) if hasattr(array, "__dlpack__") else _of_buffer(memoryview(array), name)
    except Error:
        raise
    except Exception as cause:
        kind = type(array).__name__
        raise InvalidArgumentError(f"{name}, of type {kind}, cannot be used as an array: {cause}") from cause
