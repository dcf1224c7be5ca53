"""Wakes asyncio's tasks at the ends of transfers and stages, through one completion queue for each event loop.

It is imported at the first `await`, so that nobody else pays for importing asyncio.
"""

import asyncio
import itertools
import os
import weakref
from ctypes import byref, c_int, c_size_t, c_uint32

from . import _abi as abi
from ._errors import IoError
from ._handles import Handle, create
from ._library import call, fetch, lib

_REAP_CAPACITY = 256
# How often a task looks at its transfer while the process has no descriptor for a queue.
_POLL_SECONDS = 0.002


class _Waker:
    """Serves one loop, on that loop's thread. The loop's reader keeps it alive, so it goes when the loop is closed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._queue = create(lib.kvf_queue_free, lib.kvf_queue_create)
        self._reaped = (abi.kvf_completion * _REAP_CAPACITY)()
        self._new_tokens = itertools.count(1)
        # A watch cannot be withdrawn. So all the awaits of one end share one, and cancelled awaits leave nothing.
        self._tokens: weakref.WeakKeyDictionary[Handle, dict[int | None, int]] = weakref.WeakKeyDictionary()
        self._waiters: dict[int, set[asyncio.Future[None]]] = {}
        loop.add_reader(fetch(c_int, lib.kvf_queue_fd, self._queue), self._wake)

    def _watch(self, transfer: Handle, stage: int | None) -> "set[asyncio.Future[None]]":
        tokens = self._tokens.setdefault(transfer, {})
        token = tokens.get(stage, 0)
        if token not in self._waiters:
            token, number = next(self._new_tokens), None if stage is None else byref(c_uint32(stage))
            call(lib.kvf_queue_watch, self._queue, transfer._open(), number, token)
            self._waiters[token], tokens[stage] = set(), token
        return self._waiters[token]

    async def until_ended(self, transfer: Handle, stage: int | None) -> None:
        waiters, waiter = self._watch(transfer, stage), self._loop.create_future()
        waiters.add(waiter)
        try:
            await waiter
        finally:
            waiters.discard(waiter)

    def _wake(self) -> None:
        # The loop calls again if more are left.
        count = fetch(c_size_t, lib.kvf_queue_reap, self._queue, self._reaped, _REAP_CAPACITY, 0)
        for completion in self._reaped[:count]:
            for waiter in self._waiters.pop(completion.token, ()):
                if not waiter.cancelled():
                    waiter.set_result(None)


# By the id of the loop, which each waker keeps alive.
_wakers: weakref.WeakValueDictionary[int, _Waker] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_wakers.clear)


async def pause(transfer: Handle, stage: int | None) -> None:
    """Returns when the transfer or stage has ended, or soon if no queue can be made. So look, and call again."""
    loop = asyncio.get_running_loop()
    waker = _wakers.get(id(loop))
    if waker is None:
        try:
            waker = _wakers[id(loop)] = _Waker(loop)
        except IoError:
            # To raise would tell the caller that the transfer has failed, while it still uses its memory.
            return await asyncio.sleep(_POLL_SECONDS)
    await waker.until_ended(transfer, stage)
