"""Converts Python's values to C's. ctypes would wrap a number that does not fit, and cut a string at a NUL."""

import operator
import os
import reprlib
from array import array
from collections.abc import Container, Iterable
from typing import Any, TypeVar

from . import _abi as abi
from ._errors import InvalidArgumentError

T = TypeVar("T")
Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def refuse(name: str, value: object, remedy: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {reprlib.repr(value)}; {remedy}")


def refuse_options(options: Iterable[str], known: Container[str] = ()) -> None:
    for name in options:
        if name not in known:
            raise InvalidArgumentError(f"there is no option {name!r}")


def instance(value: object, name: str, kind: type[T]) -> T:
    if isinstance(value, kind):
        return value
    raise InvalidArgumentError(f"{name} is of type {type(value).__name__}; pass a {kind.__name__}")


def integer(value: Any, name: str, low: int, high: int) -> int:
    try:
        if low <= (number := operator.index(value)) <= high:
            return number
    except TypeError:
        pass
    raise refuse(name, value, f"pass an integer from {low} to {high}")


def u64(value: object, name: str) -> int:
    return integer(value, name, 0, 2**64 - 1)


def u32(value: object, name: str) -> int:
    return integer(value, name, 0, 2**32 - 1)


def i32(value: object, name: str) -> int:
    return integer(value, name, -(2**31), 2**31 - 1)


def numbers(values: Any, name: str, code: str = "Q") -> "array[Any]":
    """Packs a sequence or host array as the C type that `code` names in the array module."""
    if isinstance(values, set | frozenset | dict | str | bytes | bytearray):
        raise refuse(name, values, "pass a list or a one-dimensional array")
    if isinstance(values, range) and values[abi.KVF_MAX_IDS :]:
        raise refuse(name, values, f"pass {abi.KVF_MAX_IDS} at most")
    try:
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        return array(code, values)
    except (TypeError, OverflowError):
        wanted = {"Q": "an unsigned 64-bit integer", "q": "a 64-bit integer", "f": "a number"}[code]
    for index, value in enumerate(values if isinstance(values, list) else ()):
        try:
            array(code, [value])
        except (TypeError, OverflowError):
            raise refuse(f"{name}[{index}]", value, f"pass {wanted}") from None
    raise refuse(name, values, "pass a list or a one-dimensional array")


def address(values: "array[Any] | None") -> int | None:
    return None if values is None else values.buffer_info()[0]


def items(values: Iterable[T], name: str) -> list[T]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise refuse(name, values, "pass a list")
    return list(values)


def text(value: object, name: str) -> bytes:
    try:
        if isinstance(value, str) and "\0" not in value:
            return value.encode()
    except UnicodeEncodeError:
        pass
    raise refuse(name, value, "pass a string of valid Unicode with no NUL")


def optional_text(value: object, name: str) -> bytes | None:
    return None if value is None else text(value, name)


def file_name(value: Path, name: str = "path") -> bytes:
    try:
        if b"\0" not in (encoded := os.fsencode(value)):
            return encoded
    except (TypeError, UnicodeEncodeError):
        pass
    raise refuse(name, value, "pass a string or path with no NUL")


def span(value: object, name: str) -> abi.kvf_range:
    if not isinstance(value, range) or value.step != 1 or not 0 <= value.start <= value.stop < 2**64:
        raise refuse(name, value, "pass range(start, stop) with 0 <= start <= stop")
    return abi.kvf_range(value.start, value.stop - value.start)


class Names:
    """One of the header's enumerations, spelled as strings."""

    def __init__(self, prefix: str, *, upper: bool = False, below: int = 2**32) -> None:
        found = {
            name[len(prefix) :]: code for name, code in vars(abi).items() if name.startswith(prefix) and code < below
        }
        self.codes: dict[str, int] = {name if upper else name.lower(): code for name, code in found.items()}
        self._names = {code: name for name, code in self.codes.items()}

    def code(self, value: object, name: str) -> int:
        if isinstance(value, str) and value in self.codes:
            return self.codes[value]
        raise refuse(name, value, f"pass one of {', '.join(self.codes)}")

    def optional(self, value: object, name: str) -> int:
        return 0 if value is None else self.code(value, name)

    def name(self, code: int) -> str:
        return self._names[code]


AXES = Names("KVF_AXIS_")
CODECS = Names("KVF_CODEC_")
COUNTERS = Names("KVF_COUNTER_")
DTYPES = Names("KVF_DTYPE_", upper=True, below=abi.KVF_DTYPE_BOOL)
TENSOR_DTYPES = Names("KVF_DTYPE_", upper=True)
LOG_LEVELS = Names("KVF_LOG_")
PATTERNS = Names("KVF_PATTERN_")
ROUTES = Names("KVF_ROUTE_")
TIERS = Names("KVF_TIER_")

FRAMEWORK_DTYPES = {
    **{f"{long}{bits}": f"{long[0].upper()}{bits}" for long in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


def dtype_name(dtype: object) -> str:
    """The safetensors name of a PyTorch, NumPy, CuPy or JAX dtype. Anything else is given back as text."""
    name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")
    return FRAMEWORK_DTYPES.get(name, name)


def dtype_code(dtype: object, name: str = "dtype") -> int:
    return DTYPES.code(dtype_name(dtype), name)
