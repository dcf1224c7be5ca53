"""Transfers: where one runs, and how to wait for it."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Sequence
from ctypes import byref, c_int, c_int32, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

from . import _abi as abi
from . import _native as native
from ._anchors import Anchors, refuse_moved
from ._context import Context, context_for, held_transfers
from ._errors import BY_STATUS, Error, TimeoutError, UnsupportedError
from ._handles import Handle, Raw, raw_of
from ._library import call, describe, fetch, lib, sized, take_error, wait
from ._memory import Memory
from ._process import Process
from ._streams import Order, Stream, current_device, current_stream, order_code, stream_pointer
from ._values import i32, instance, integer, optional_text, refuse_options, u32, u64

if TYPE_CHECKING:
    from typing_extensions import Self


class Ordering(TypedDict, total=False):
    """Where a call runs. See `submit`."""

    stream: Stream
    order: Order | None
    context: Context | None


class Handling(TypedDict, total=False):
    """What a kvf_transfer_options holds. See `submit`."""

    priority: int
    held: bool
    nonblocking: bool
    label: str | None
    after: "Transfer | None"


class TransferOptions(Ordering, Handling, total=False):
    """The options of every call that starts a transfer."""


def place(
    memories: Sequence[Memory],
    background: bool = False,
    stream: Stream = None,
    order: Order | None = None,
    context: Context | None = None,
) -> tuple[Context, int, int | None]:
    """Fills in the context, the KVF_ORDER_* and the stream that the caller left out."""
    gpu, on_device, frameworks = None, False, []
    for memory in memories:
        if memory._gpu is not None:
            frameworks.append(memory._framework)
            if not on_device:
                gpu, on_device = memory._gpu, memory.device is not None
    if context is None:
        context = context_for(current_device() if gpu is None and stream is not None else gpu)
    else:
        instance(context, "context", Context)
    if order is not None:
        code = order_code(order)
    elif stream is None and (gpu is None or context.device is None):
        return context, abi.KVF_ORDER_NONE, None
    elif background or not (on_device or stream is not None):
        code = abi.KVF_ORDER_AFTER_STREAM
    else:
        code = abi.KVF_ORDER_ON_STREAM
    if stream is not None:
        return context, code, stream_pointer(stream)
    if code == abi.KVF_ORDER_NONE or context.device is None:
        return context, abi.KVF_ORDER_NONE, None
    return context, code, current_stream(context.device, frameworks)


@dataclass(frozen=True)
class TransferInfo:
    """What a transfer came to. It was queued until its first piece started, and then ran until its end was seen."""

    arrived_bytes: int
    queued_seconds: float
    running_seconds: float


class Transfer(Handle):
    """Copies that were submitted together. `await transfer` waits under asyncio.

    Leaving a `with` waits for it; on an exception, it is cancelled first. Dropping or closing it neither waits nor
    cancels, except that stages which are still held are cancelled.
    """

    __slots__ = ("_context", "_counts", "_delayed", "_frameworks", "_holders", "_memories", "_unready")
    _context: Context
    # The number of destination ids of each copy.
    _counts: Sequence[int]
    _memories: Sequence[Memory]
    # Those of its GPU memories. It is set at first need, and kept, since each stage may need it.
    _frameworks: set[str]
    # The stages that are still held, each with the anchors of its memory.
    _unready: dict[int, list[Anchors]] | None
    # The held transfers that it starts after, at any remove.
    _holders: Sequence["weakref.ref[Transfer]"]
    # If it is held: the memories of the transfers that start after it.
    _delayed: list[Memory]

    def _open(self) -> Raw:
        raw = self._raw or super()._open()
        if raw.process is not Process.current:
            raise UnsupportedError("the transfer belongs to the process before a fork; wait for it there")
        return raw

    def _stream(self, stream: Stream) -> int | None:
        if stream is not None:
            return stream_pointer(stream)
        device = self._context.device
        if not hasattr(self, "_frameworks"):
            self._frameworks = {memory._framework for memory in self._memories if memory._gpu is not None}
        return None if device is None else current_stream(device, self._frameworks)

    def poll(self) -> bool:
        """Whether everything has arrived. If the transfer has ended otherwise, raises its error."""
        return bool(fetch(c_int, lib.kvf_transfer_poll, self._open()))

    def wait(self, timeout: float | None = None, *, stage: int | None = None) -> "Self":
        """Waits for the end, or for one stage, and raises if any position did not arrive.

        Neither TimeoutError, after `timeout` seconds, nor Ctrl-C ends the transfer: its memory is still in use.
        """
        if stage is None:
            wait(lib.kvf_transfer_wait, self._open(), timeout=timeout)
        else:
            wait(lib.kvf_stage_wait, self._open(), u32(stage, "stage"), timeout=timeout)
        return self

    def wait_stream(self, stream: Stream = None, *, stage: int | None = None, timeout: float | None = None) -> None:
        """Holds later work on `stream`, by default the current one, until the transfer or one stage has arrived.

        The host waits only until the last GPU step is queued. With no GPU there is no stream, and this is `wait`.
        """
        pointer = self._stream(stream)
        if pointer is None:
            self.wait(timeout, stage=stage)
        elif stage is None:
            wait(lib.kvf_transfer_wait_stream, self._open(), pointer, timeout=timeout)
        else:
            wait(lib.kvf_stage_wait_stream, self._open(), u32(stage, "stage"), pointer, timeout=timeout)

    def ready(self, stage: int, stream: Stream = None, *, ordered: bool = True) -> None:
        """Lets a held stage go after the work now queued on `stream`, by default the current one, or else at once."""
        stage, unready = u32(stage, "stage"), self._unready or {}
        refuse_moved(*unready.get(stage, ()))
        pointer = self._stream(stream) if ordered else None
        order = abi.KVF_ORDER_NONE if pointer is None else abi.KVF_ORDER_AFTER_STREAM
        call(lib.kvf_stage_ready, self._open(), stage, order, pointer)
        unready.pop(stage, None)

    def cancel(self) -> None:
        """Drops the pieces that have not started. The rest run on, so wait before reusing the memory."""
        call(lib.kvf_transfer_cancel, self._open())

    def statuses(self, copy: int = 0) -> list[type[Error] | None]:
        """After the end, gives for each destination id of one copy None if it arrived, or else the kind of error."""
        copy = integer(copy, "copy", 0, len(self._counts) - 1)
        found = (c_int32 * self._counts[copy])()
        call(lib.kvf_transfer_statuses, self._open(), copy, found, len(found))
        return [BY_STATUS.get(status, Error) if status else None for status in found]

    def reason(self, position: int, copy: int = 0) -> Error | None:
        """After the end, gives the reason why one position did not arrive, or None if it did."""
        reason = fetch(c_void_p, lib.kvf_transfer_reason, self._open(), u64(copy, "copy"), u64(position, "position"))
        return take_error(c_void_p(reason)) if reason else None

    def event_fd(self) -> int:
        """A new non-blocking file descriptor that becomes readable at the end. The caller closes it."""
        return int(fetch(c_int, lib.kvf_transfer_event_fd, self._open()))

    def info(self) -> TransferInfo:
        """After the end, however that came, gives the bytes that arrived and the times."""
        found = describe(abi.kvf_transfer_info, lib.kvf_transfer_describe, self._open())
        return TransferInfo(found.arrived_bytes, found.queued_ns / 1e9, found.running_ns / 1e9)

    def _has_arrived(self, stage: int | None) -> bool:
        if stage is None:
            return self.poll()
        try:
            self.wait(0, stage=stage)
        except TimeoutError:
            return False
        return True

    async def wait_async(self, *, stage: int | None = None) -> "Self":
        """As `wait`, under asyncio. Cancelling the task does not end the transfer: its memory is still in use."""
        from ._awaiting import pause

        stage = None if stage is None else u32(stage, "stage")
        while not self._has_arrived(stage):
            await pause(self, stage)
        return self

    def __await__(self) -> Generator[Any, None, "Self"]:
        return self.wait_async().__await__()

    def _abandon(self) -> None:
        if self._unready:
            with contextlib.suppress(Error):
                self.cancel()

    def close(self) -> None:
        self._raw = self._unready = None
        self._memories, self._delayed = (), []

    def __exit__(self, *exception: object) -> None:
        try:
            if self.closed:
                return
            if exception[0] is None:
                self._abandon()
                self.wait()
            else:
                with contextlib.suppress(Error):
                    self.cancel()
                    self.wait()
        finally:
            self.close()

    def _summary(self) -> str:
        try:
            return "done" if self.poll() else "in flight"
        except Error as error:
            return f"{type(error).__name__}: {error}"


def _new_raw(owners: object) -> Raw:
    """A transfer's handle, which keeps arrays that the library reads by address, such as device ids, until the end."""
    if not owners:
        return Raw(lib.kvf_transfer_free)
    loan = Process.current.lend(owners)
    return Raw(partial(native.free_transfer, loan), loan)


def _holders_of(earlier: Transfer) -> list[Transfer]:
    """The transfers whose held stages keep `earlier` from ending."""
    found = [earlier, *(reference() for reference in earlier._holders)]
    return [each for each in found if each is not None and each._unready]


def start(
    function: Callable[..., int],
    arguments: Sequence[object],
    memories: Sequence[Memory],
    counts: Sequence[int],
    owners: object = None,
    stages: dict[int, list[Anchors]] | None = None,
    by_layer: bool = False,
    /,
    stream: Stream = None,
    order: Order | None = None,
    context: Context | None = None,
    priority: int = 0,
    held: bool = False,
    nonblocking: bool = False,
    label: str | None = None,
    after: Transfer | None = None,
    **unknown: object,
) -> Transfer:
    """Calls `function(context, *arguments, order, stream, options, &transfer)`, and keeps `owners` until the end.

    `stages` has the anchors of each stage's memory. The default is one stage, with none.
    """
    if unknown:
        refuse_options(unknown)
    stages = stages or {0: []}
    for anchors in stages.values():
        refuse_moved(*anchors)
    earlier = None if after is None else raw_of(after, "after", Transfer)
    options = None
    if priority or held or nonblocking or label is not None or earlier:
        flags = (abi.KVF_TRANSFER_HELD if held else 0) | (abi.KVF_TRANSFER_NONBLOCKING if nonblocking else 0)
        given = {"priority": i32(priority, "priority"), "flags": flags, "label": optional_text(label, "label")}
        options = byref(sized(abi.kvf_transfer_options, after=earlier, **given))
    context, code, pointer = place(memories, bool(held or priority or by_layer or earlier), stream, order, context)
    transfer = Transfer()
    transfer._raw = raw = _new_raw(owners)
    transfer._context, transfer._memories, transfer._counts = context, memories, counts
    transfer._unready, transfer._holders, transfer._delayed = stages if held else None, (), []
    error = c_void_p()
    if function(context._raw or context._open(), *arguments, code, pointer, options, byref(raw), byref(error)):
        raise take_error(error)
    if held:
        held_transfers[id(transfer)] = transfer
    if after is not None:
        holders = _holders_of(after)
        transfer._holders = [weakref.ref(holder) for holder in holders]
        for holder in holders:
            holder._delayed += memories
    return transfer
