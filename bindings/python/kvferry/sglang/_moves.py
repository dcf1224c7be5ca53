"""Saves and loads with a deadline. When a call returns, nothing reads or writes its blocks any more."""

import contextlib
import logging
import time
from collections.abc import Sequence

from .._binding import Binding
from .._errors import Error, NoRoomError, NotFoundError
from .._transfer import Transfer

logger = logging.getLogger("kvferry")

# No request waits for a save, so this is not the user's timeout. It only frees the host pages behind a stuck one.
_SAVE_SECONDS = 10.0


class Mover:
    """Moves the blocks of all a back end's pools, which share a disk."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # A read of the disk that missed its deadline. Until it ends, no other is started.
        self._overdue: Transfer | None = None

    def deadline(self) -> float:
        """For a load that starts now."""
        return time.monotonic() + self._timeout

    def save(self, binding: Binding, keys: Sequence[bytes], blocks: Sequence[int]) -> int:
        """Returns how many leading keys were stored."""
        put = binding.put(keys, blocks, order="none")
        if not _ends_by(put, time.monotonic() + _SAVE_SECONDS):
            # What has begun must end here: SGLang reuses the pages, and their new bytes would go under these keys.
            put.cancel()
        return _finish(put)

    def load(self, binding: Binding, keys: Sequence[bytes], blocks: Sequence[int], deadline: float) -> int:
        """Returns how many leading keys arrived.

        A read of the disk cannot be stopped, so it goes to the store's memory, and only from there to the blocks.
        """
        with binding.hold(keys, in_memory=True) as hold:
            if hold.count_in_memory() < hold.count:
                self._read_disk(binding, keys[: hold.count], deadline)
            count = hold.count_in_memory()
            return _finish(binding.get(keys[:count], blocks[:count], order="none")) if count else 0

    def _read_disk(self, binding: Binding, keys: Sequence[bytes], deadline: float) -> None:
        if self._overdue is not None and not _has_ended(self._overdue):
            return
        prefetch = binding.prefetch(keys)
        if _ends_by(prefetch, deadline):
            self._overdue = None
            _finish(prefetch)
            return
        self._overdue = prefetch
        logger.warning(
            "kvferry: the disk took more than %g s, so its pages are recomputed until it answers", self._timeout
        )


def _has_ended(transfer: Transfer) -> bool:
    try:
        return transfer.poll()
    except Error:
        return True


def _ends_by(transfer: Transfer, deadline: float) -> bool:
    with contextlib.suppress(Error):
        transfer.wait(max(0.0, deadline - time.monotonic()))
    return _has_ended(transfer)


def _finish(transfer: Transfer) -> int:
    """Waits for the end, and counts the leading positions that arrived."""
    with contextlib.suppress(Error):
        transfer.wait()
    statuses = transfer.statuses()
    for position, status in enumerate(statuses):
        if status is not None:
            if status not in (NotFoundError, NoRoomError):
                logger.warning("kvferry: a page will be recomputed: %s", transfer.reason(position))
            return position
    return len(statuses)
