"""What the package keeps for one process: above all, the objects that the library has borrowed.

A signal handler may raise between any two bytecodes. So an object is lent before the library hears of it, and is let
go only when the library gives its ticket back. An exception at any point can leak it, but never free it early.
"""

import _thread
import atexit
import contextlib
import ctypes
import os
from functools import partial
from typing import Any

from . import _native as native


class Process:
    """Tells what this process made from what it inherited by fork, whose locks may be held for ever."""

    current: "Process"

    def __init__(self) -> None:
        self.exiting = False
        self.runtime = native.new_runtime()
        # Each ticket and what it keeps alive, by the ticket's address, which is called a loan.
        self._lent: dict[int, tuple[object, ...]] = {}
        self._collector: int | None = None
        # Library threads may still use these while the interpreter takes its modules apart, so they are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def ticket(self, callback: Any = None) -> native.Ticket:
        """The `user_data` for `native.LOG` or `native.PROGRESS`, which call `callback` until the interpreter exits."""
        return native.Ticket(self.runtime, None if callback is None else ctypes.cast(callback, ctypes.c_void_p))

    def lend(self, owners: object, callback: Any = None) -> int:
        """Keeps `owners` and `callback` until the library calls `native.RELEASE` on the loan that this gives."""
        ticket = self.ticket(callback)
        loan = ctypes.addressof(ticket)
        self._lent[loan] = ticket, owners, callback
        return loan

    def withdraw(self, loan: int) -> None:
        """Ends a loan that the library never took."""
        del self._lent[loan]

    def settle(self, loan: int) -> None:
        """Ends a loan whose handle has been freed: now if the library has finished with it, or else when it has."""
        self._collect()
        if loan in self._lent and self._collector is None:
            # With no thread to be had, the next handle to be freed collects it. Two collectors would do no harm.
            with contextlib.suppress(RuntimeError):
                self._collector = _thread.start_new_thread(self._collect_until_exit, ())

    def _collect(self) -> None:
        # No bytecode runs between taking a loan and removing it. The owners, whose finalizers may come back here, go
        # only once the list is whole.
        list(map(self._lent.pop, iter(partial(native.take_returned, self.runtime), 0)))

    def _collect_until_exit(self) -> None:
        native.await_returned(self.runtime)
        while not self.exiting:
            self._collect()
            native.await_returned(self.runtime)


# The current process's, in a cell that the exit handler reads.
_runtime = ctypes.c_void_p()


def _begin() -> None:
    Process.current = Process()
    _runtime.value = Process.current.runtime


_begin()
os.register_at_fork(after_in_child=_begin)
# It runs after the package's other exit handler, and has no bytecode for a signal to interrupt.
atexit.register(native.stop_callbacks, _runtime)
