"""Loads checkpoints."""

import threading
from collections.abc import Callable, Iterable
from ctypes import addressof, byref
from typing import TypedDict

from . import _abi as abi
from . import _native as native
from ._anchors import Anchors, refuse_moved
from ._arrays import View, view_of
from ._by_name import tensor_name
from ._checkpoint import Checkpoint
from ._context import Context
from ._errors import InvalidArgumentError
from ._handles import Handle, create, raw_of
from ._library import call, lib, sized
from ._memory import Buffer, context_of
from ._process import Process
from ._streams import STREAM_PER_THREAD, Stream, StreamsInUse
from ._tensor_stream import TensorStream
from ._tensors import Tensors
from ._transfer import place
from ._values import (
    TENSOR_DTYPES,
    TIERS,
    Path,
    address,
    dtype_name,
    integer,
    items,
    numbers,
    refuse,
    span,
    u64,
)


class LoadOptions(TypedDict, total=False):
    """The options of `Upload.finish`."""

    stream: Stream
    progress: Callable[[int, int], object] | None
    release_page_cache: bool
    bypass_page_cache: bool


def _cast(dtype: object, floats_only: bool) -> tuple[int, int]:
    return 0 if dtype is None else TENSOR_DTYPES.code(
        dtype_name(dtype), "dtype"
    ), abi.KVF_ENTRY_FLOATS_ONLY if floats_only else 0


def page_cache_flags(release: bool, bypass: bool) -> int:
    return (abi.KVF_UPLOAD_RELEASE_PAGE_CACHE if release else 0) | (abi.KVF_UPLOAD_BYPASS_PAGE_CACHE if bypass else 0)


def _interruptibly(work: Callable[[], None], cancel: Callable[[], None]) -> None:
    """Runs `work` on another thread, because a signal that is handled inside a ctypes callback is lost."""
    working, done = threading.Lock(), threading.Lock()
    done.acquire()

    def run() -> None:
        try:
            with working:
                work()
        finally:
            done.release()

    try:
        threading.Thread(target=run, name="kvferry-load").start()
        done.acquire()
    except BaseException:
        cancel()
        # The thread may never have started. Work that begins after this finds itself cancelled.
        with working:
            raise


class Upload(Handle):
    """A batch of tensors to load from one checkpoint: `enqueue` them, then `finish`.

    `device` or `context` says which GPU serves it, if any.
    """

    __slots__ = ("_anchors", "_checkpoint", "_context", "_targets")

    def __init__(self, checkpoint: Checkpoint | Path, device: object = None, *, context: Context | None = None) -> None:
        self._checkpoint = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        self._context = context_of(context, device, None)
        self._targets: list[Buffer] = []
        # Those of each result that goes to the caller's memory.
        self._anchors: dict[str, Anchors] = {}
        arguments = self._context._open(), raw_of(self._checkpoint, "checkpoint", Checkpoint)
        self._raw = create(lib.kvf_upload_free, lib.kvf_upload_create, *arguments)

    def enqueue(
        self,
        name: str,
        *,
        result_name: str | None = None,
        ranges: Iterable[range] = (),
        dtype: object = None,
        floats_only: bool = False,
        into: object = None,
        offset: int = 0,
        strides: Iterable[int] | None = None,
    ) -> None:
        """Checks one tensor, or one slice of it, and adds it.

        Args:
            result_name: What the result is called, where one name is loaded several times.
            ranges: Ranges of the leading dimensions. The others are whole.
            dtype: Casts to it. With `floats_only`, tensors that are not F16, BF16 or F32 load as stored.
            into: An array of the result's shape, which gives the dtype and strides; or a Buffer, with `offset` and
                `strides` in bytes. With neither, the library allocates.
        """
        spans = [span(each, f"ranges[{index}]") for index, each in enumerate(items(ranges, "ranges"))]
        if into is not None and not isinstance(into, Buffer):
            if dtype is not None or floats_only or offset or strides is not None:
                raise InvalidArgumentError(
                    "into is an array, which gives the dtype, offset and strides; leave them out"
                )
            view = into if isinstance(into, View) else view_of(into, f"the destination of {name!r}")
            into, dtype, strides = self._destination(name, spans, view)
        entry = sized(abi.kvf_upload_entry, offset=u64(offset, "offset"))
        entry.name, entry.name_length = tensor_name(name)
        if result_name is not None:
            entry.result_name, entry.result_name_length = tensor_name(result_name)
        entry.dtype, entry.flags = _cast(dtype, floats_only)
        packed = (abi.kvf_range * len(spans))(*spans)
        entry.ranges, entry.range_count = addressof(packed), len(packed)
        if strides is not None:
            steps = numbers(strides, "strides")
            entry.strides, entry.stride_count = address(steps), len(steps)
        target = None if into is None else raw_of(into, "into", Buffer)
        entry.buffer = target
        call(lib.kvf_upload_enqueue, self._open(), byref(entry))
        if isinstance(into, Buffer):
            self._targets.append(into)
        if target is not None and target.anchors:
            self._anchors[name if result_name is None else result_name] = target.anchors

    def _destination(
        self, name: str, spans: list[abi.kvf_range], view: View
    ) -> tuple[Buffer | None, str | None, tuple[int, ...] | None]:
        """The C ABI knows a destination only as bytes, so an array's shape is compared here."""
        stored = self._checkpoint[name]
        shape = (*(each.count for each in spans), *stored.shape[len(spans) :])
        if view.shape != shape:
            raise InvalidArgumentError(f"tensor {name!r} has shape {shape}, but its destination has {view.shape}")
        view.require_forward(f"the destination of {name!r}")
        buffer = Buffer._of_view(view, context=None) if view.reach() else None
        return (
            buffer,
            None if view.dtype == stored.dtype else view.dtype,
            None if view.is_contiguous() else view.strides,
        )

    def enqueue_all(self, dtype: object = None, *, floats_only: bool = False) -> None:
        """Adds every tensor, whole and under its own name."""
        call(lib.kvf_upload_enqueue_all, self._open(), *_cast(dtype, floats_only))

    def finish(
        self,
        *,
        tier: str | None = None,
        stream: Stream = None,
        progress: Callable[[int, int], object] | None = None,
        release_page_cache: bool = False,
        bypass_page_cache: bool = False,
    ) -> Tensors:
        """Loads the batch, once, and returns when every byte has arrived. Ctrl-C cancels it.

        Args:
            tier: Where entries with no destination go. The default is the GPU if there is one, or else "system".
            stream: The first write follows the work now queued on it. The default is the arrays' current stream.
            progress: Called on any thread with the bytes done and in all, about every 50 ms. An exception from it
                cancels the load, and is raised here.
            release_page_cache: Drops the files from the page cache as they are read.
            bypass_page_cache: Leaves the page cache as it was, so each process that loads reads the disk itself.
        """
        raw, failures = self._open(), list[BaseException]()
        results: list[Tensors] = []
        anchors = self._anchors
        refuse_moved(*anchors.values())
        _, order, pointer = place(self._targets, True, stream, None, self._context)
        flags = page_cache_flags(release_page_cache, bypass_page_cache)
        options = sized(abi.kvf_upload_options, tier=TIERS.optional(tier, "tier"), flags=flags)

        def report(_: object, done: int, total: int) -> int:
            try:
                if progress is not None:
                    progress(done, total)
            except BaseException as failure:
                failures.append(failure)
            return len(failures)

        def work() -> None:
            try:
                loaded = create(lib.kvf_tensors_free, lib.kvf_upload_finish, raw, order, pointer, byref(options))
                results.append(Tensors._of(loaded, anchors))
            except Exception as failure:
                failures.append(failure)

        if progress is not None:
            if not callable(progress):
                raise refuse("progress", progress, "pass a function that takes the bytes done and in all")
            options.callback_storage = abi.kvf_progress_callback(report)
            options.ticket_storage = Process.current.ticket(options.callback_storage)
            options.progress, options.progress_user_data = native.PROGRESS, addressof(options.ticket_storage)
        if pointer == STREAM_PER_THREAD or threading.current_thread() is not threading.main_thread():
            work()
        else:
            _interruptibly(work, lambda: call(lib.kvf_upload_cancel, raw))
        if failures:
            try:
                raise failures[0]
            finally:
                failures.clear()
        return results.pop()

    def stream(
        self,
        window_bytes: int = 1 << 30,
        *,
        tier: str | None = None,
        stream: Stream = None,
        release_page_cache: bool = False,
        bypass_page_cache: bool = False,
    ) -> TensorStream:
        """Starts to read the batch, in place of `finish`, and gives its tensors one by one. No entry may have `into`.

        Args:
            window_bytes: The most memory for staging and for tensors that are not kept. A larger one comes alone.
            stream: Where the tensors are used, by default the current stream. A dropped tensor's memory is written
                again only after the work on it, and on each stream that a tensor was exported on through DLPack.
            tier, release_page_cache, bypass_page_cache: As for `finish`.
        """
        options = sized(abi.kvf_tensor_stream_options, tier=TIERS.optional(tier, "tier"))
        options.window_bytes = integer(window_bytes, "window_bytes", 1, 2**64 - 1)
        options.flags = page_cache_flags(release_page_cache, bypass_page_cache)
        device = None if tier == "system" else self._context.device
        users = None if device is None else StreamsInUse(device, stream)
        raw = create(lib.kvf_tensor_stream_free, lib.kvf_upload_stream, self._open(), byref(options))
        return TensorStream._of(raw, users)

    def cancel(self) -> None:
        """From any thread: makes `finish`, now or later, stop soon with CancelledError."""
        call(lib.kvf_upload_cancel, self._open())

    def close(self) -> None:
        self._raw, self._targets, self._anchors = None, [], {}

    def _summary(self) -> str:
        return f"from {self._checkpoint!r}"
