"""What the package keeps for one process: above all, the objects that the library has borrowed.

A signal handler may raise between any two bytecodes. So an object is lent before the library hears of it, and is let
go only when the library gives its ticket back. An exception at any point can leak it, but never free it early.
"""

import _thread
import atexit
import contextlib
import ctypes
import os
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
        if native.settle(loan):
            del self._lent[loan]
        elif self._collector is None:
            # With no thread to be had, the next loan tries again. Two collectors would do no harm.
            with contextlib.suppress(RuntimeError):
                self._collector = _thread.start_new_thread(self._collect, ())

    def _collect(self) -> None:
        native.await_returned(self.runtime)
        while not self.exiting:
            while loan := native.take_returned(self.runtime):
                del self._lent[loan]
            native.await_returned(self.runtime)


class _LastAtExit:
    """Python drops the arguments of exit handlers when all of those have run, and before it starts to kill threads."""

    def __del__(self) -> None:
        # A child of multiprocessing drops them too, without exiting.
        if Process.current.exiting:
            native.stop_callbacks(Process.current.runtime)


Process.current = Process()
os.register_at_fork(after_in_child=lambda: setattr(Process, "current", Process()))
atexit.register(id, _LastAtExit())
