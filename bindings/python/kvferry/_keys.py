"""A store's keys, packed as the library takes them."""

import reprlib
from array import array
from collections.abc import Iterable
from ctypes import byref, c_uint32
from typing import Any

from ._errors import WrongTypeError

Keys = Iterable[bytes | bytearray | memoryview]
"""Bytes-like objects of 1 to 64 bytes each, in the order of their prefix."""


def _refuse(name: str, value: object, remedy: str) -> WrongTypeError:
    return WrongTypeError(f"{name} is {reprlib.repr(value)}, of type {type(value).__name__}; {remedy}")


def _bytes_of(key: Any, position: int) -> bytes:
    name = f"keys[{position}]"
    if isinstance(key, str):
        raise _refuse(name, key, "a key is bytes, so encode it, or pass a hash's digest()")
    try:
        view = memoryview(key)
    except (TypeError, ValueError, BufferError):
        view = None
    # NumPy's numbers have buffers too, whose bytes would depend on their dtype.
    if view is None or view.ndim == 0:
        raise _refuse(name, key, "a key is bytes, such as a hash's digest() or an int's to_bytes()")
    return view.tobytes()


def pack_keys(keys: Keys) -> tuple[bytes, Any, int]:
    """Gives the library's three arguments: the keys end to end, their lengths and their count."""
    given: Any = keys
    if isinstance(given, bytes | bytearray | memoryview):
        raise _refuse("keys", given, "pass a list of keys, as in [key]")
    if isinstance(given, set | frozenset):
        raise _refuse("keys", given, "their order matters, so pass a list")
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise _refuse("keys", given, "pass a list of keys, each of which is bytes")
    listed = list(given)
    # A scheduler matches thousands of keys for each request, so plain bytes take no step in Python.
    if set(map(type, listed)) != {bytes}:
        listed = [_bytes_of(key, position) for position, key in enumerate(listed)]
    lengths = array("I", list(map(len, listed)))
    # This stands for the whole array, and keeps it alive. A ctypes array would need a new type for each count.
    return b"".join(listed), byref(c_uint32.from_buffer(lengths)) if listed else None, len(listed)
