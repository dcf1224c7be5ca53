"""The common copy, of whole blocks named by lists, in as few steps of the interpreter as it can take.

It does what `_copy.copy` does in general, with less overhead: see benches/python_overhead.py.
"""

import struct
from array import array
from ctypes import addressof, byref, c_size_t, c_void_p, sizeof
from typing import Any

from . import _abi as abi
from ._context import Context, defaults
from ._handles import Process, Raw
from ._library import lib, sized, take_error
from ._memory import Cache
from ._streams import Order, Stream, current_stream
from ._transfer import Transfer, place

# A second object for the function, with no argument types: ctypes then converts nothing.
_submit = lib["kvf_transfer_submit"]
_ONE = c_size_t(1)
# The fields `cache`, `ids` and `id_count` of a kvf_side, which lie together.
_write_side = struct.Struct("PPN").pack_into
_SRC = abi.kvf_side.cache.offset
_DST = _SRC + sizeof(abi.kvf_side)


class _RawTransfer(Raw):
    __slots__ = ()
    __init__ = c_void_p.__init__
    free = lib.kvf_transfer_free


def _new_form() -> tuple[Any, ...]:
    """The arguments of one call, which can be filled in again."""
    sides = (abi.kvf_side * 2)(*[sized(abi.kvf_side, id_dtype=abi.KVF_DTYPE_I64)] * 2)
    request, error = sized(abi.kvf_copy, src=addressof(sides[0]), dst=addressof(sides[1])), c_void_p()
    return memoryview(sides).cast("B"), byref(request), c_void_p(), error, byref(error)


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
    src_raw, dst_raw = src._raw, dst._raw
    if src_raw is None or dst_raw is None:
        return None
    try:
        src_ids, dst_ids = array("q", src_blocks), array("q", dst_blocks)
    except (TypeError, OverflowError):
        return None
    gpu, memories = dst.device if src.device is None else src.device, (src, dst)
    pointer: int | None
    known = defaults.get(gpu) if stream is None and order is None and context is None else None
    if gpu is not None and known is not None and known._raw is not None:
        # What `place` would say.
        context, code = known, abi.KVF_ORDER_ON_STREAM
        pointer = current_stream(gpu, (src._framework, dst._framework))
    else:
        context, code, pointer = place(memories, False, stream, order, context)
    try:
        form = _forms.pop()
    except IndexError:
        form = _new_form()
    sides, request, stream_argument, error, error_argument = form
    _write_side(sides, _SRC, src_raw.value, src_ids.buffer_info()[0], len(src_ids))
    _write_side(sides, _DST, dst_raw.value, dst_ids.buffer_info()[0], count := len(dst_ids))
    stream_argument.value = pointer
    raw = _RawTransfer()
    raw.process = Process.current
    if _submit(context._raw or context._open(), request, _ONE, code, stream_argument, None, byref(raw), error_argument):
        raise take_error(error)
    _forms.append(form)
    transfer = Transfer()
    transfer._raw, transfer._context, transfer._memories = raw, context, memories
    transfer._counts = (count,)
    transfer._hold = transfer._unready = None
    return transfer
