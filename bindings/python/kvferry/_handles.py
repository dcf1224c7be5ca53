"""Ownership of C handles."""

from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p, py_object
from typing import TYPE_CHECKING, NoReturn

from ._anchors import Anchors
from ._dlpack import python_function
from ._errors import InvalidArgumentError, UnsupportedError
from ._library import call
from ._process import Process
from ._values import instance

if TYPE_CHECKING:
    from typing_extensions import Self


class Raw(c_void_p):
    """A C handle, freed with its last reference. A call holds one, so a close on another thread cannot hurt it."""

    __slots__ = ("anchors", "free", "layer_anchors", "loan", "parts", "process")
    # The storages behind its memory: all of them, and those of each layer if a cache's layers are separate arrays.
    anchors: Anchors
    layer_anchors: Sequence[Anchors]
    # Handles that are freed just after this one, so that their loans end at once.
    parts: object

    def __init__(self, free: Callable[..., None], loan: int = 0) -> None:
        self.free, self.loan = free, loan
        self.anchors = self.layer_anchors = ()
        self.process = Process.current

    def __del__(self) -> None:
        process = self.process
        if process is not process.current or process.exiting:
            return
        # Another finalizer of the same cycle may still use a transfer, and is then told that it is NULL.
        pointer, self.value = self.value, None
        if pointer:
            self.free(pointer)
            if self.loan:
                process.settle(self.loan)
        elif self.loan:
            process.withdraw(self.loan)


_hide_from_collector = python_function("PyObject_GC_UnTrack", None, py_object)


def create(free: Callable[..., None], function: Callable[..., int], *arguments: object, loan: int = 0) -> Raw:
    """Calls a function whose one output is a new handle, and which takes `loan` if it succeeds."""
    raw = Raw(free, loan)
    # In a cycle, it would be finalized beside objects whose own finalizers may still use it, or a view of its memory.
    _hide_from_collector(raw)
    call(function, *arguments, byref(raw))
    return raw


class Handle:
    """What owns a C handle. It is closed by `close`, by leaving a `with`, or with its last reference."""

    __slots__ = ("__weakref__", "_raw")
    _raw: Raw | None

    @classmethod
    def _adopt(cls, raw: Raw) -> "Self":
        handle = object.__new__(cls)
        handle._raw = raw
        return handle

    def _open(self) -> Raw:
        raw = self._raw
        if raw is None:
            raise InvalidArgumentError(f"this {type(self).__name__} is closed")
        return raw

    def _summary(self) -> str:
        raise NotImplementedError

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._raw is None

    def close(self) -> None:
        """Gives up this handle. Whatever still uses the thing behind it keeps that alive."""
        self._raw = None

    def __enter__(self) -> "Self":
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kvferry.{type(self).__name__} {'closed' if self.closed else self._summary()}>"

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(f"a {type(self).__name__} cannot be pickled or copied; export a cache to share it")


def raw_of(handle: object, name: str, kind: type[Handle]) -> Raw:
    raw = instance(handle, name, kind)._raw
    if raw is None:
        raise InvalidArgumentError(f"{name} is closed")
    return raw
