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
from ._checkpoint import Checkpoint, Source, as_checkpoint
from ._context import Context
from ._destinations import elements_of, strides_for
from ._errors import InvalidArgumentError
from ._handles import Handle, create, raw_of
from ._library import call, lib, sized
from ._memory import Buffer, context_of
from ._process import Process
from ._slices import Slice
from ._streams import STREAM_PER_THREAD, Stream, StreamsInUse
from ._tensor_stream import TensorStream
from ._tensors import Tensors
from ._transfer import place
from ._values import (
    TENSOR_DTYPES,
    TIERS,
    address,
    dtype_name,
    integer,
    numbers,
    refuse,
    u64,
)


class LoadOptions(TypedDict, total=False):
    """The options of `Upload.finish`."""

    stream: Stream
    progress: Callable[[int, int], object] | None
    release_page_cache: bool
    bypass_page_cache: bool


def _cast(dtype: object, floats_only: bool, keep_scales: bool) -> tuple[int, int]:
    flags = (abi.KVF_ENTRY_FLOATS_ONLY if floats_only else 0) | (abi.KVF_ENTRY_KEEP_SCALES if keep_scales else 0)
    return 0 if dtype is None else TENSOR_DTYPES.code(dtype_name(dtype), "dtype"), flags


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

    `device` or `context` says which GPU serves it, if any. `checkpoint` and `variant` are as for `Checkpoint`, or it
    is one that is open.
    """

    __slots__ = ("_anchors", "_checkpoint", "_context", "_targets")

    def __init__(
        self, checkpoint: Source, device: object = None, *, context: Context | None = None, variant: str | None = None
    ) -> None:
        self._checkpoint = as_checkpoint(checkpoint, variant)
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
        view: Iterable[int] | None = None,
        ranges: Iterable[range | slice] = (),
        shard: tuple[int, int, int] | None = None,
        dtype: object = None,
        floats_only: bool = False,
        keep_scales: bool = False,
        scale: str | None = None,
        scale_block: Iterable[int] | None = None,
        into: object = None,
        offset: int = 0,
        strides: Iterable[int] | None = None,
    ) -> None:
        """Checks one tensor, or one slice of it, and adds it. `view` applies first, then `ranges`, then `shard`.

        Args:
            result_name: What the result is called, where one name is loaded several times.
            view: A shape to see the stored elements in.
            ranges: Ranges or slices of the leading dimensions, which may have a step. The others are whole.
            shard: (axis, rank, ranks), for one of `ranks` equal parts of a dimension.
            dtype: Casts to it. With `floats_only`, tensors that are not F16, BF16 or F32 load as stored.
            keep_scales: As `floats_only`, and tensors that are named as scales load as stored too.
            scale: The name of a tensor to multiply by as FP8 is widened: one value, one a row, or one a block.
            scale_block: The shape of that block, where the shapes of the two tensors do not imply it.
            into: An array of the result's shape, which gives the dtype and strides; or a Buffer, with `offset` and
                `strides` in bytes. With neither, the library allocates. With `view`, a dimension of the array may
                stand for several neighbouring ones of the result.
        """
        entry = sized(abi.kvf_upload_entry, offset=u64(offset, "offset"))
        entry.name, entry.name_length = tensor_name(name)
        part = Slice(self._checkpoint, name, view, ranges, shard)
        part.describe(entry)
        if into is not None and not isinstance(into, Buffer):
            if dtype is not None or floats_only or keep_scales or offset or strides is not None:
                raise InvalidArgumentError(
                    "into is an array, which gives the dtype, offset and strides; leave them out"
                )
            array = into if isinstance(into, View) else view_of(into, f"the destination of {name!r}")
            into, dtype, strides = self._destination(name, part, entry, array)
        if result_name is not None:
            entry.result_name, entry.result_name_length = tensor_name(result_name)
        entry.dtype, entry.flags = _cast(dtype, floats_only, keep_scales)
        if scale is not None:
            entry.scale_name, entry.scale_name_length = tensor_name(scale)
        if scale_block is not None:
            block = numbers(scale_block, "scale_block")
            entry.scale_block, entry.scale_block_count = address(block), len(block)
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
        self, name: str, part: Slice, entry: abi.kvf_upload_entry, array: View
    ) -> tuple[Buffer | None, str | None, tuple[int, ...] | None]:
        """The buffer, dtype and strides for `entry`, which has only its name and its slice so far."""
        stored, shape = self._checkpoint[name], part.shape()
        try:
            strides = strides_for(name, shape, array, may_merge=part.view is not None)
        except InvalidArgumentError:
            # If the slice itself is wrong, such as a shard that does not divide, the library names that cause.
            with Upload(self._checkpoint, context=self._context) as trial:
                call(lib.kvf_upload_enqueue, trial._open(), byref(entry))
            raise
        buffer = Buffer._of_view(array, context=None) if array.reach() else None
        dtype, _ = elements_of(array)
        return buffer, None if dtype == stored.dtype else dtype, strides

    def enqueue_all(self, dtype: object = None, *, floats_only: bool = False, keep_scales: bool = False) -> None:
        """Adds every tensor, whole and under its own name. The options are those of `enqueue`."""
        call(lib.kvf_upload_enqueue_all, self._open(), *_cast(dtype, floats_only, keep_scales))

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
        keep_order: bool = False,
        tier: str | None = None,
        stream: Stream = None,
        release_page_cache: bool = False,
        bypass_page_cache: bool = False,
    ) -> TensorStream:
        """Starts to read the batch, in place of `finish`, and gives its tensors one by one. No entry may have `into`.

        Args:
            window_bytes: The most memory for staging and for tensors that are not kept. A larger one comes alone.
            keep_order: Gives them in the order that they were enqueued, and not in storage order.
            stream: Where the tensors are used, by default the current stream. A dropped tensor's memory is written
                again only after the work on it, and on each stream that a tensor was exported on through DLPack.
            tier, release_page_cache, bypass_page_cache: As for `finish`.
        """
        options = sized(abi.kvf_tensor_stream_options, tier=TIERS.optional(tier, "tier"))
        options.window_bytes = integer(window_bytes, "window_bytes", 1, 2**64 - 1)
        options.flags = page_cache_flags(release_page_cache, bypass_page_cache)
        options.flags |= abi.KVF_UPLOAD_KEEP_ORDER if keep_order else 0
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
