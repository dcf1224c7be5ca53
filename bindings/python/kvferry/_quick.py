"""The common copy, of whole blocks named by lists, in as few steps of the interpreter as it can take.

It does what `_copy.copy` does in general, with less overhead: see benches/python_overhead.py.
"""

import struct
from collections.abc import Callable
from ctypes import Structure, addressof, byref, c_int64, c_size_t, c_void_p, sizeof
from typing import Any

from . import _abi as abi
from . import _streams as streams
from ._anchors import refuse_moved
from ._context import Context, defaults
from ._handles import Raw
from ._library import lib, sized, take_error
from ._memory import Cache
from ._process import Process
from ._streams import STREAM_LEGACY, Order, Stream, current_stream
from ._transfer import Transfer, place

# The most ids a side. Beside a longer copy, the general way costs nothing that shows.
MAX_IDS = 1024

# A second object for this function, with no argument types: ctypes then converts nothing.
_submit = lib["kvf_transfer_submit"]
_ONE = c_size_t.from_param(1)
_NONE, _ON_STREAM = abi.KVF_ORDER_NONE, abi.KVF_ORDER_ON_STREAM


class _RawTransfer(Raw):
    __slots__ = ()
    __init__ = c_void_p.__init__
    free, loan = lib.kvf_transfer_free, 0


class _Request(Structure):
    _fields_ = [("src", abi.kvf_side), ("dst", abi.kvf_side), ("ids", c_int64 * (2 * MAX_IDS))]


# A kvf_side is its size, its `cache`, `ids` and `id_count`, and then a rest that is the same in every call.
_SIDE_SIZE = sizeof(abi.kvf_side)
_REST = bytes(sized(abi.kvf_side, id_dtype=abi.KVF_DTYPE_I64))[abi.kvf_side.id_dtype.offset :]
# By the number of ids, a function that writes a whole _Request.
_writers: dict[int, Callable[..., None]] = {}


def _new_writer(count: int) -> Callable[..., None]:
    _writers[count] = writer = struct.Struct(f"NNNN{len(_REST)}s" * 2 + f"{2 * count}q").pack_into
    return writer


def _new_form() -> tuple[Any, ...]:
    """The arguments of one call, which can be filled in again."""
    request, error = _Request(), c_void_p()
    copy = sized(abi.kvf_copy, src=addressof(request.src), dst=addressof(request.dst))
    return memoryview(request).cast("B"), addressof(request.ids), byref(copy), c_void_p(), error, byref(error)


# Those not in use. There are as many as there have been calls at once.
_forms: list[tuple[Any, ...]] = []


def try_copy(
    src: Cache,
    dst: Cache,
    src_blocks: list[int],
    dst_blocks: list[int],
    stream: Stream,
    order: Order | None,
    context: Context | None,
) -> Transfer | None:
    """Gives None for arguments that it cannot take. The general way then says what is wrong with them."""
    src_raw, dst_raw, count = src._raw, dst._raw, len(dst_blocks)
    if src_raw is None or dst_raw is None or count > MAX_IDS:
        return None
    if src_raw.anchors or dst_raw.anchors:
        refuse_moved(src_raw.anchors, dst_raw.anchors)
    gpu, memories = dst.device if src.device is None else src.device, (src, dst)
    pointer: int | None
    known = defaults.get(gpu) if stream is None and order is None and context is None else None
    # The first branches are what `place` would say.
    if known is None or known._raw is None or (gpu is None and not (src._gpu is dst._gpu is None)):
        context, code, pointer = place(memories, False, stream, order, context)
    elif gpu is None:
        context, code, pointer = known, _NONE, None
    elif streams.torch_stream is not None and src._framework != "cupy" != dst._framework:
        context, code, pointer = known, _ON_STREAM, streams.torch_stream(gpu) or STREAM_LEGACY
    else:
        context, code, pointer = known, _ON_STREAM, current_stream(gpu, (src._framework, dst._framework))
    try:
        form = _forms.pop()
    except IndexError:
        form = _new_form()
    request, ids, copy, stream_argument, error, error_argument = form
    try:
        (_writers.get(count) or _new_writer(count))(
            request, 0,
            _SIDE_SIZE, src_raw.value, ids, count, _REST,
            _SIDE_SIZE, dst_raw.value, ids + 8 * count, count, _REST,
            *src_blocks, *dst_blocks,
        )  # fmt: skip
    except (struct.error, TypeError):
        # The lists differ in length, or hold something that is no 64-bit integer.
        _forms.append(form)
        return None
    stream_argument.value = pointer
    raw = _RawTransfer()
    raw.process = Process.current
    if _submit(context._raw or context._open(), copy, _ONE, code, stream_argument, None, byref(raw), error_argument):
        raise take_error(error)
    _forms.append(form)
    transfer = Transfer()
    transfer._raw, transfer._context, transfer._memories = raw, context, memories
    transfer._counts = (count,)
    transfer._unready, transfer._holders = None, ()
    return transfer
