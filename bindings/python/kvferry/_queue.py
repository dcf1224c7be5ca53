"""Completion queues, for event loops other than asyncio's."""

import time
from ctypes import byref, c_int, c_size_t, c_uint32
from typing import NamedTuple

from . import _abi as abi
from ._errors import BY_STATUS, Error
from ._handles import Handle, create
from ._library import WAIT_SLICE_SECONDS, call, deadline_of, fetch, lib
from ._transfer import Transfer
from ._values import instance, integer, u32, u64

_MAX_CAPACITY = 2**20


class Completion(NamedTuple):
    """The end of a watched transfer or stage. `status` is None if it arrived, or else the kind of its error."""

    token: int
    status: type[Error] | None


class CompletionQueue(Handle):
    """Collects the ends of any number of transfers and stages, of any contexts, behind one descriptor.

    Closing it forgets its watches, and leaves the transfers alone. Under asyncio, just `await` a transfer.
    """

    __slots__ = ()

    def __init__(self) -> None:
        self._raw = create(lib.kvf_queue_free, lib.kvf_queue_create)

    def fileno(self) -> int:
        """A descriptor that is readable for as long as there is a completion to reap. Never read or close it."""
        return int(fetch(c_int, lib.kvf_queue_fd, self._open()))

    def watch(self, transfer: Transfer, token: int, *, stage: int | None = None) -> None:
        """Adds one completion with `token`, from 0 to 2**64 - 1, when the transfer or stage ends, or now if it has."""
        number = None if stage is None else byref(c_uint32(u32(stage, "stage")))
        watched = instance(transfer, "transfer", Transfer)._open()
        call(lib.kvf_queue_watch, self._open(), watched, number, u64(token, "token"))

    def reap(self, timeout: float | None = None, *, capacity: int = 256) -> list[Completion]:
        """Takes the oldest completions, `capacity` at most. It waits for the first, and gives none after `timeout`."""
        found = (abi.kvf_completion * integer(capacity, "capacity", 1, _MAX_CAPACITY))()
        deadline = deadline_of(timeout)
        while True:
            left = max(deadline - time.monotonic(), 0)
            nanoseconds = int(min(left, WAIT_SLICE_SECONDS) * 1e9)
            count = fetch(c_size_t, lib.kvf_queue_reap, self._open(), found, len(found), nanoseconds)
            if count or left <= WAIT_SLICE_SECONDS:
                return [_convert(each) for each in found[:count]]

    def _summary(self) -> str:
        return "open"


def _convert(raw: abi.kvf_completion) -> Completion:
    return Completion(raw.token, BY_STATUS.get(raw.status, Error) if raw.status else None)
