"""The transfers of one job, which nobody waits for."""

import contextlib
import time
from collections.abc import Callable

from .._errors import Error, TimeoutError
from .._transfer import Transfer

# Queueing a get from the memory tier on the GPU takes less. Anything else is left to end by itself.
_QUEUEING_SECONDS = 0.005


class Flight:
    """Keeps the first error instead of raising it, and cancels what has not started by the deadline."""

    def __init__(self, timeout: float) -> None:
        self.error: Error | None = None
        self.arrived_bytes = 0
        self.seconds = 0.0
        self._running: list[Transfer] = []
        self._deadline = time.monotonic() + timeout

    def start(self, submit: Callable[..., Transfer], *arguments: object, **options: object) -> None:
        try:
            self._running.append(submit(*arguments, **options))
        except Error as error:
            self._fail(error)

    def has_ended(self) -> bool:
        """Once it has, it touches the engine's blocks no more."""
        self._running = [transfer for transfer in self._running if not self._poll(transfer)]
        if self.is_overdue():
            self.cancel()
        return not self._running

    def is_overdue(self) -> bool:
        return bool(self._running) and time.monotonic() >= self._deadline

    def cancel(self) -> None:
        for transfer in self._running:
            with contextlib.suppress(Error):
                transfer.cancel()

    def wait(self) -> None:
        while not self.has_ended():
            with contextlib.suppress(Error):
                self._running[0].wait(timeout=0.1)

    def hold_stream(self) -> bool:
        """Makes later work on the current stream wait for it. If that succeeds, only a fault of the GPU can fail it."""
        try:
            for transfer in self._running:
                transfer.wait_stream(timeout=_QUEUEING_SECONDS)
        except TimeoutError:
            return False
        except Error as error:
            self._fail(error)
        if self.error is None:
            self._deadline = float("inf")
        return self.error is None

    def _poll(self, transfer: Transfer) -> bool:
        try:
            if not transfer.poll():
                return False
        except Error as error:
            self._fail(error)
        info = transfer.info()
        self.arrived_bytes += info.arrived_bytes
        self.seconds = max(self.seconds, info.queued_seconds + info.running_seconds)
        return True

    def _fail(self, error: Error) -> None:
        # A traceback would keep the transfer, and its pins in the store, until a collection.
        self.error = self.error or error.with_traceback(None)
