"""Loads the shared library, calls it, and turns its errors into exceptions. ctypes releases the GIL in each call."""

import os
import time
from collections.abc import Callable
from ctypes import CDLL, Structure, byref, c_void_p, sizeof
from typing import Any, TypeVar

from . import _abi as abi
from ._errors import Error, InvalidArgumentError, error_of

S = TypeVar("S", bound=Structure)

# Python runs signal handlers only between C calls, so this is the longest that Ctrl-C goes unheard.
WAIT_SLICE_SECONDS = 0.05


def _load() -> CDLL:
    path = os.environ.get("KVFERRY_LIBRARY") or os.path.join(os.path.dirname(__file__), "libkvferry.so")
    try:
        library = CDLL(path)
        for name, (result, *arguments) in abi.FUNCTIONS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as cause:
        remedy = "reinstall kvferry, or set KVFERRY_LIBRARY to a libkvferry.so of the same version"
        raise ImportError(f"{cause}; {remedy}") from cause
    return library


lib = _load()


def take_error(error: c_void_p) -> Error:
    """Frees a kvf_error, and gives its exception."""
    try:
        message = lib.kvf_error_message(error).decode(errors="replace")
        return error_of(lib.kvf_error_status(error), lib.kvf_error_errno(error), message)
    finally:
        lib.kvf_error_free(error)


def call(function: Callable[..., int], *arguments: object) -> None:
    """Calls a function whose last argument is the error."""
    error = c_void_p()
    if function(*arguments, byref(error)):
        raise take_error(error)


def fetch(kind: Callable[[], Any], function: Callable[..., int], *arguments: object) -> Any:
    """Calls a function whose one output, a scalar of type `kind`, comes just before the error."""
    output = kind()
    call(function, *arguments, byref(output))
    return output.value


def sized(kind: type[S], **fields: object) -> S:
    """Makes a struct that starts with its size."""
    return kind(sizeof(kind), **fields)


def describe(kind: type[S], function: Callable[..., int], *arguments: object) -> S:
    """Calls a function that fills in a struct."""
    info = sized(kind)
    call(function, *arguments, byref(info))
    return info


def deadline_of(timeout: float | None) -> float:
    """When a wait that starts now gives up, by `time.monotonic`."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidArgumentError(f"timeout is {timeout!r}; pass seconds from 0 up, or None for no limit")
    return float("inf") if timeout is None else time.monotonic() + timeout


def wait(function: Callable[..., int], *arguments: object, timeout: float | None) -> None:
    """Calls a function whose last input is a timeout, in slices, so that signals are handled meanwhile."""
    deadline = deadline_of(timeout)
    while True:
        left = max(deadline - time.monotonic(), 0)
        error = c_void_p()
        status = function(*arguments, int(min(left, WAIT_SLICE_SECONDS) * 1e9), byref(error))
        if not status:
            return
        if status != abi.KVF_ERROR_TIMEOUT or left <= WAIT_SLICE_SECONDS:
            raise take_error(error)
        lib.kvf_error_free(error)
