"""Checked copies of plain bytes: one, a batch, or blocks behind pointer tables."""

from collections.abc import Callable, Sequence
from ctypes import byref, c_uint64
from typing import TYPE_CHECKING, Any

from . import _abi as abi
from ._anchors import Anchors
from ._arrays import is_array, view_of
from ._context import Context
from ._errors import InvalidArgumentError
from ._layout import Geometry
from ._library import fetch, lib, sized
from ._memory import Buffer, Memory
from ._streams import current_device
from ._system import has_gpu
from ._transfer import Transfer, TransferOptions, start
from ._values import Names, dtype_code, instance, integer, numbers, u64

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FORMS, _KINDS, _MODES = Names("KVF_FORM_"), Names("KVF_KIND_"), Names("KVF_BATCH_MODE_")


def _somewhere(options: TransferOptions, device: int | None = None, framework: str = "") -> Memory:
    """Stands for memory that is known only by its address, and so may be on the GPU if there is one."""
    context = options.get("context")
    if context is not None:
        device = instance(context, "context", Context).device
    elif device is None and has_gpu():
        device = current_device()
    memory = Memory()
    memory.device = memory._gpu = device
    memory._framework = framework
    return memory


def _operand(value: object, name: str, context: Context | None) -> Buffer | int:
    if isinstance(value, Buffer):
        return value
    if value is None or isinstance(value, int):
        return u64(value or 0, name)
    view = view_of(value, name)
    if not view.is_contiguous():
        raise InvalidArgumentError(f"{name} is not contiguous; describe it with wrap, and use copy")
    return Buffer._of_view(view, context=context) if view.reach() else 0


def _one_stage(*operands: Buffer | int) -> dict[int, list[Anchors]]:
    return {0: [each._open().anchors for each in operands if isinstance(each, Buffer)]}


def _size(nbytes: int | None, operand: Buffer | int, offset: int) -> int:
    if nbytes is not None:
        return u64(nbytes, "nbytes")
    if isinstance(operand, int) and operand:
        raise InvalidArgumentError("nbytes is None, but an address has no size; pass nbytes")
    return max(operand.nbytes - offset, 0) if isinstance(operand, Buffer) else 0


def _address(operand: Buffer | int, offset: int, size: int, name: str) -> int:
    if isinstance(operand, int):
        return u64(operand and operand + offset, name)
    if offset + size > operand.nbytes:
        raise InvalidArgumentError(f"{size} bytes at offset {offset} leave {name}, which has {operand.nbytes}")
    if name == "dst" and operand.read_only and size:
        raise InvalidArgumentError("dst is read-only")
    return operand.pointer + offset


def copy_bytes(
    src: object,
    dst: object,
    nbytes: int | None = None,
    *,
    src_offset: int = 0,
    dst_offset: int = 0,
    kind: str | None = None,
    **options: "Unpack[TransferOptions]",
) -> Transfer:
    """Starts copying bytes. Each side is a Buffer, a contiguous array, or an address that stays valid until the end.

    Args:
        nbytes: The default is the rest of `src`.
        kind: A direction that is checked: "host_to_device", "device_to_host" or "device_to_device".
        options: Those of `submit`.
    """
    source, target = _operand(src, "src", options.get("context")), _operand(dst, "dst", options.get("context"))
    src_offset, dst_offset = u64(src_offset, "src_offset"), u64(dst_offset, "dst_offset")
    size, stages = _size(nbytes, source, src_offset), _one_stage(source, target)
    if isinstance(source, Buffer) and isinstance(target, Buffer) and kind is None:
        arguments = source._open(), src_offset, target._open(), dst_offset, size
        return start(lib.kvf_buffer_copy, arguments, (source, target), (1,), None, stages, **options)
    buffers = [each for each in (source, target) if isinstance(each, Buffer)]
    owners = [each._open() for each in buffers]
    pointers = _address(source, src_offset, size, "src"), _address(target, dst_offset, size, "dst")
    memories: list[Memory] = [*buffers, _somewhere(options)] if size and len(buffers) < 2 else [*buffers]
    by_address = *pointers, size, _KINDS.optional(kind, "kind")
    return start(lib.kvf_bytes_copy, by_address, memories, (1,), owners, stages, **options)


def memset(
    dst: object, value: int, nbytes: int | None = None, *, offset: int = 0, **options: "Unpack[TransferOptions]"
) -> Transfer:
    """Starts setting bytes (by default the rest) of a Buffer, a contiguous array or an address to `value`."""
    target, offset = _operand(dst, "dst", options.get("context")), u64(offset, "offset")
    value, size = integer(value, "value", 0, 255), _size(nbytes, target, offset)
    if isinstance(target, Buffer):
        in_buffer = target._open(), offset, value, size
        return start(lib.kvf_buffer_memset, in_buffer, (target,), (1,), None, _one_stage(target), **options)
    arguments = _address(target, offset, size, "dst"), value, size
    return start(lib.kvf_bytes_memset, arguments, [_somewhere(options)] if size else [], (1,), **options)


class _Table:
    """A list of 64-bit values, on the host or in the caller's array."""

    def __init__(self, values: Any, name: str) -> None:
        view = view_of(values, name) if is_array(values) else None
        self.device, self.framework = (view.device, view.framework) if view else (None, "")
        if view is not None and view.dtype in ("I64", "U64") and view.is_contiguous():
            self.owner, self.pointer, self.count = view.owner, view.pointer, view.reach() // 8
        elif self.device is None:
            self.owner = packed = numbers(values, name)
            self.pointer, self.count = packed.buffer_info()
        else:
            raise InvalidArgumentError(f"{name} is on the GPU, so it must be contiguous int64 or uint64")


def _on_stream(
    function: Callable[..., int],
    request: object,
    count: int,
    tables: Sequence[_Table],
    owner: object,
    options: TransferOptions,
) -> Transfer:
    """Calls a function that runs only on a stream."""
    if options.get("order") not in (None, "on") or options.get("held") or options.get("priority"):
        raise InvalidArgumentError("this call runs on a stream, so it takes no other order, and no held or priority")

    def call(context: object, _order: int, *rest: object) -> int:
        return function(context, request, abi.KVF_ORDER_ON_STREAM, *rest)

    memories = [_somewhere(options, tables[0].device, tables[0].framework)]
    return start(call, (), memories, (count,), (owner, tables), **options)


def copy_batch(
    src: Any,
    dst: Any,
    sizes: Any,
    *,
    mode: str = "auto",
    kind: str | None = None,
    on_device: bool = False,
    owner: object = None,
    **options: "Unpack[TransferOptions]",
) -> Transfer:
    """Queues many copies on a stream, each from the address `src[i]` to `dst[i]`. They run in any order.

    Args:
        src, dst: Lists or arrays of addresses. The entries of int64 arrays on the GPU are read in stream order,
            and are not checked.
        sizes: One size for all pairs, or a list or array as `src` is.
        mode: "auto", "batch_or_single", "single", "batch_only" or "kernel".
        kind: As for `copy_bytes`.
        on_device: Has the GPU read arrays that are in pinned memory.
        owner: Kept alive until the end, such as the arrays behind the addresses.
    """
    tables = [_Table(src, "src"), _Table(dst, "dst")]
    batch = sized(abi.kvf_batch, src=tables[0].pointer, dst=tables[1].pointer, count=tables[0].count)
    if isinstance(sizes, int) or getattr(sizes, "ndim", None) == 0:
        batch.pair_size = u64(sizes, "sizes")
    else:
        tables.append(_Table(sizes, "sizes"))
        batch.sizes = tables[2].pointer
    for name, table in zip(("dst", "sizes"), tables[1:], strict=False):
        if table.count != batch.count:
            raise InvalidArgumentError(f"{name} has {table.count} entries, but src has {batch.count}")
    batch.mode, batch.kind = _MODES.code(mode, "mode"), _KINDS.optional(kind, "kind")
    batch.flags = abi.KVF_BATCH_ON_DEVICE if on_device or any(each.device is not None for each in tables) else 0
    return _on_stream(lib.kvf_batch_copy, byref(batch), batch.count, tables, owner, options)


def permute(
    src: Any,
    dst: Any,
    src_form: str,
    dst_form: str,
    geometry: Geometry,
    dtype: object,
    *,
    owner: object = None,
    **options: "Unpack[TransferOptions]",
) -> Transfer:
    """Converts blocks from one form to another with one kernel on a stream.

    Args:
        src, dst: int64 arrays of addresses, in device or pinned memory. Their entries are read in stream order, and
            are not checked.
        src_form, dst_form: "nhd_stack" or "hnd_stack", with an address for each (block, layer, kv); or "universal",
            "nhd_operational" or "hnd_operational", with one a block.
        geometry: How many blocks there are, and the five dimensions of one.
        owner: Kept alive until the end, such as the arrays behind the addresses.
    """
    tables, extents = [_Table(src, "src"), _Table(dst, "dst")], instance(geometry, "geometry", Geometry)._asdict()
    request = sized(
        abi.kvf_permute,
        src=tables[0].pointer,
        dst=tables[1].pointer,
        geometry=abi.kvf_geometry(**{name: u64(extent, name) for name, extent in extents.items()}),
        src_form=_FORMS.code(src_form, "src_form"),
        dst_form=_FORMS.code(dst_form, "dst_form"),
        dtype=dtype_code(dtype),
    )
    for name, table, form in zip(("src", "dst"), tables, (src_form, dst_form), strict=True):
        wanted = geometry.blocks * (geometry.layers * geometry.kv if form.endswith("_stack") else 1)
        if table.count != wanted:
            raise InvalidArgumentError(f"{name} has {table.count} addresses, but {form} needs {wanted} for {geometry}")
    return _on_stream(lib.kvf_blocks_permute, byref(request), geometry.blocks, tables, owner, options)


def round_up(nbytes: int) -> int:
    """Rounds a size up to a multiple of 16 bytes, the kernels' widest access."""
    return int(fetch(c_uint64, lib.kvf_bytes_round_up, u64(nbytes, "nbytes")))
