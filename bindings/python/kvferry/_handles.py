"""Ownership of C handles, and of the Python objects whose memory the library has borrowed."""

import _thread
import ctypes
import os
import time
from collections.abc import Callable
from ctypes import byref, c_void_p
from typing import TYPE_CHECKING, Any, NoReturn

from ._errors import InvalidArgumentError, UnsupportedError
from ._library import call
from ._values import instance

if TYPE_CHECKING:
    from typing_extensions import Self

SWEEP_SECONDS = 0.02


class Process:
    """Tells what this process made from what it inherited by fork, whose locks may be held for ever."""

    current: "Process"

    def __init__(self) -> None:
        self.exiting = False
        self.sweeper = _thread.allocate_lock()
        # The objects whose memory is borrowed, by the id of their loan.
        self.lent: dict[int, object] = {}
        # Loans that outlived their Python handle, each with a test of whether it has ended.
        self.overdue: dict[int, tuple[Callable[[], bool], object]] = {}
        # Library threads may still use these while the interpreter takes its modules apart, so they are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


Process.current = Process()
os.register_at_fork(after_in_child=lambda: setattr(Process, "current", Process()))


class Raw(c_void_p):
    """A C handle, freed with its last reference. A call holds one, so a close on another thread cannot hurt it."""

    __slots__ = ("free", "loan", "process")
    # What must outlive the handle. Slots are cleared after __del__, so a loan usually finds its memory returned.
    loan: object

    def __init__(self, free: Callable[..., None]) -> None:
        self.free = free
        self.process = Process.current

    def __del__(self) -> None:
        process = self.process
        if process is process.current and not process.exiting:
            self.free(self)


def create(free: Callable[..., None], function: Callable[..., int], *arguments: object) -> Raw:
    """Calls a function whose one output is a new handle."""
    raw = Raw(free)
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


def keep_until(ended: Callable[[], bool], owners: object) -> None:
    """Holds `owners` until `ended()`. It runs in finalizers, so it takes no lock that it would wait for."""
    process = Process.current
    if not process.exiting and ended():
        return
    process.overdue[id(ended)] = (ended, owners)
    if not process.exiting and process.sweeper.acquire(blocking=False):
        try:
            _thread.start_new_thread(_sweep, (process,))
        except RuntimeError:
            process.sweeper.release()


def _sweep(process: Process) -> None:
    while not process.exiting:
        time.sleep(SWEEP_SECONDS)
        for key in [key for key, (ended, _) in process.overdue.copy().items() if ended()]:
            del process.overdue[key]
        process.sweeper.release()
        if not process.overdue or not process.sweeper.acquire(blocking=False):
            return


_libc = ctypes.PyDLL(None)


class Loan:
    """Keeps `owners` alive until the library calls `RELEASE` on `user_data`.

    That callback is libc's sem_post. A Python function would make a library thread take the GIL, which aborts the
    process if the interpreter is exiting.
    """

    RELEASE = ctypes.cast(_libc.sem_post, c_void_p).value

    def __init__(self, owners: object) -> None:
        self._semaphore = (ctypes.c_uint64 * 8)()
        _libc.sem_init(self._semaphore, 0, 0)
        self._process = Process.current
        self._process.lent[id(self)] = (self._semaphore, owners)
        self.user_data = ctypes.addressof(self._semaphore)
        self.refused = False

    def __del__(self) -> None:
        process, semaphore = self._process, self._semaphore
        if process is process.current and not process.exiting:
            owners = process.lent.pop(id(self))
            if not self.refused:
                keep_until(lambda: bool(_libc.sem_trywait(semaphore) == 0), owners)


def lend(owners: object, options: Any, borrow: Callable[[], Raw]) -> Raw:
    """Runs `borrow`, which passes the kvf_borrow_options `options`, with a callback that lets `owners` go."""
    loan = Loan(owners)
    options.release, options.release_user_data = Loan.RELEASE, loan.user_data
    try:
        raw = borrow()
    except Exception:
        loan.refused = True
        raise
    raw.loan = loan
    return raw
