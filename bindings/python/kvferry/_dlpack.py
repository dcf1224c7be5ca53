"""DLPack's structs, and the capsules that carry them."""

import ctypes as c
from typing import Any

from ._native import DESTROY_CAPSULE

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
READ_ONLY, IS_COPY, IS_PADDED = 1, 2, 4
LEGACY, VERSIONED = b"dltensor", b"dltensor_versioned"

_SIZED = {0: "I", 1: "U", 2: "F", 4: "BF", 5: "C"}
_NAMED = {6: "BOOL", 10: "F8_E4M3", 11: "F8_E4M3FNUZ", 12: "F8_E5M2", 13: "F8_E5M2FNUZ", 14: "F8_E8M0"}
_PACKED = {15: "F6_E2M3", 16: "F6_E3M2", 17: "F4"}
# PyTorch's name for two F4 elements in a byte.
F4_PAIRS = "float4_e2m1fn_x2"


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]

    def packed_dtype(self) -> str | None:
        """Its dtype, if that is one whose elements share bytes."""
        return _PACKED.get(self.code) if self.lanes == 1 else None

    def dtype(self) -> str:
        if (_PACKED.get(self.code), self.lanes) == ("F4", 2):
            return F4_PAIRS
        name = f"{_SIZED[self.code]}{self.bits}" if self.code in _SIZED else _NAMED.get(self.code)
        return name if name and self.lanes == 1 else f"DLPack type {self.code} ({self.lanes} x {self.bits} bits)"


class Versioned(c.Structure):
    _fields_ = [
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("manager", c.c_void_p),
        ("deleter", c.c_void_p),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    ]


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of Python's C API. Setting types on ctypes.pythonapi would change them for other packages too."""
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


_is_valid = python_function("PyCapsule_IsValid", c.c_int, c.py_object, c.c_char_p)
_pointer = python_function("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)


def read(capsule: object) -> tuple[Tensor, int]:
    """The tensor in a capsule, and its flags. The capsule is not consumed: dropping it releases the memory."""
    if not _is_valid(capsule, VERSIONED):
        return Tensor.from_address(_pointer(capsule, LEGACY)), 0
    managed = Versioned.from_address(_pointer(capsule, VERSIONED))
    if managed.major != 1:
        raise BufferError(f"it uses DLPack {managed.major}, not 1")
    return managed.tensor, managed.flags


_new = python_function("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)


def capsule_of(managed: int, versioned: bool) -> object:
    """Wraps a managed tensor, and deletes it if the capsule is dropped before a consumer takes it."""
    return _new(managed, VERSIONED if versioned else LEGACY, DESTROY_CAPSULE)
