"""Copies between caches."""

from collections.abc import Iterable
from ctypes import addressof, byref, sizeof
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from . import _abi as abi
from ._anchors import Anchors, refuse_moved
from ._context import Context
from ._library import describe, lib
from ._memory import Cache
from ._quick import try_copy
from ._side import Ids, Uses, pack, select
from ._streams import Order, Stream
from ._transfer import Handling, Ordering, Transfer, TransferOptions, place, start
from ._values import ROUTES, address, instance, items, numbers, refuse_options, u32

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SIZE = sizeof(abi.kvf_copy)
_submit = lib.kvf_transfer_submit


class CopyOptions(TypedDict, total=False):
    """The options of one copy. See `Copy`."""

    src_slots: Ids
    dst_slots: Ids
    src_layers: range | None
    dst_layers: range | None
    src_kv: range | None
    dst_kv: range | None
    src_heads: range | None
    dst_heads: range | None
    src_tokens: range | None
    dst_tokens: range | None
    src_tags: Iterable[int] | None
    dst_tags: Iterable[int] | None
    cast: bool
    scales: float | Iterable[float] | None
    stage: int
    by_layer: bool
    route: str | None


def _pack(
    src: Cache, dst: Cache, src_blocks: Ids, dst_blocks: Ids, options: Any, uses: Uses
) -> tuple[abi.kvf_copy, int]:
    """Makes a kvf_copy, and counts its destination ids."""
    if options or src_blocks is None or dst_blocks is None:
        source = select(src, src_blocks, options, "src_", uses)
        target = select(dst, dst_blocks, options, "dst_", uses)
    else:
        source, target = pack(src, src_blocks, "src_", uses), pack(dst, dst_blocks, "dst_", uses)
    uses.kept += source, target
    packed = abi.kvf_copy(_SIZE, addressof(source), addressof(target))
    if options:
        packed.flags = abi.KVF_COPY_CAST if options.pop("cast", False) else 0
        packed.flags |= abi.KVF_COPY_BY_LAYER if options.pop("by_layer", False) else 0
        packed.stage = u32(options.pop("stage", 0), "stage")
        packed.route = ROUTES.optional(options.pop("route", None), "route")
        if (given := options.pop("scales", None)) is not None:
            single = getattr(given, "ndim", None) == 0 or not isinstance(given, Iterable)
            uses.kept.append(scales := numbers([given] if single else given, "scales", "f"))
            packed.scales, packed.scale_count = address(scales), len(scales)
        refuse_options(options)
    return packed, target.id_count


def _is_by_layer(packed: abi.kvf_copy) -> bool:
    return bool(packed.flags & abi.KVF_COPY_BY_LAYER)


def _stages_of(packed: abi.kvf_copy, src: Cache, uses: Uses, held: bool) -> dict[int, list[Anchors]]:
    """The anchors of each stage of one copy. Unless stages are held, all are checked at once, so one entry will do."""
    if not (held and _is_by_layer(packed)):
        return {packed.stage: uses.anchors}
    layers = src.geometry.layers
    if given := abi.kvf_side.from_address(packed.src).layers:
        layers = min(layers, abi.kvf_range.from_address(given).count)
    return {packed.stage + layer: uses.anchors_of_layer(layer) for layer in range(layers)}


class Copy:
    """The description of one copy, for `submit` and `explain`. It can be submitted many times.

    Args:
        src_blocks, dst_blocks: Block ids, which spell a sequence of tokens: a list, a range or an integer array.
            Ids in a GPU array are read in stream order, and -1 there is skipped.
        src_slots, dst_slots: Token slots (`block * tokens_per_block + token`), in place of block ids.
        src_layers, dst_layers, src_kv, dst_kv, src_heads, dst_heads: Ranges. The default is the whole axis.
        src_tokens, dst_tokens: A range of the whole sequence that the ids spell.
        src_tags, dst_tags: For a block file, one tag for each id: what a read expects, or what a write stores.
        cast: Converts between the two dtypes.
        scales: For a cast with FP8 on one side: one scale, or one for each (layer, kv) of that cache.
        stage: A number by which this copy can be let go or awaited alone. Lower stages go first.
        by_layer: Gives each layer a stage of its own: the copy's layer n is stage `stage` + n.
        route: A route to demand: "cpu", "plain", "kernel", "ring", "staged", "file" or "remote".
    """

    def __init__(
        self, src: Cache, dst: Cache, src_blocks: Ids = None, dst_blocks: Ids = None, **options: "Unpack[CopyOptions]"
    ) -> None:
        self._caches = src, dst
        self._uses = Uses()
        self._packed, self._count = _pack(src, dst, src_blocks, dst_blocks, options, self._uses)

    def __repr__(self) -> str:
        return f"<kvferry.Copy from {self._caches[0]!r} to {self._count} ids of {self._caches[1]!r}>"


def _anchors_by_stage(copies: list[Copy], held: bool) -> dict[int, list[Anchors]]:
    stages: dict[int, dict[int, Anchors]] = {}
    for each in copies:
        for stage, groups in _stages_of(each._packed, each._caches[0], each._uses, held).items():
            # Copies of one cache share its anchors, which are checked once.
            stages.setdefault(stage, {}).update({id(anchors): anchors for anchors in groups})
    return {stage: list(groups.values()) for stage, groups in stages.items()}


class AllOptions(CopyOptions, Handling, total=False):
    """The options of `copy`."""


def copy(
    src: Cache,
    dst: Cache,
    src_blocks: Ids = None,
    dst_blocks: Ids = None,
    *,
    stream: Stream = None,
    order: Order | None = None,
    context: Context | None = None,
    **options: "Unpack[AllOptions]",
) -> Transfer:
    """Starts copying the tokens of `src_blocks` to those of `dst_blocks`, in order, between any layouts and tiers.

    It takes the options of `Copy`, such as `src_layers=range(0, 8)`, and those of `submit`, such as `priority=1`.
    """
    if not options and type(src_blocks) is type(dst_blocks) is list and type(src) is type(dst) is Cache:
        transfer = try_copy(src, dst, src_blocks, dst_blocks, stream, order, context)
        if transfer is not None:
            return transfer
    uses = Uses()
    rest: Any = options
    handling = {name: rest.pop(name) for name in Handling.__annotations__ if name in rest}
    packed, count = _pack(src, dst, src_blocks, dst_blocks, rest, uses)
    stages = _stages_of(packed, src, uses, handling.get("held", False))
    arguments = (byref(packed), 1), (src, dst), (count,), uses.lent, stages, _is_by_layer(packed)
    return start(_submit, *arguments, stream, order, context, **handling)


def submit(copies: Iterable[Copy], **options: "Unpack[TransferOptions]") -> Transfer:
    """Checks the copies and starts them as one transfer.

    Args:
        stream: The default is the current stream of the arrays' framework.
        order: "on" runs on that stream like a kernel; a route that needs host threads then holds the call until they
            are done. "after" runs on the context's streams, after the work now queued on that stream. "none" starts
            there at once. The default is "on" for device memory or a given stream, "after" for pinned memory or
            with `priority`, `held`, `after` or `by_layer`, and "none" where no GPU is involved.
        context: The default is that of the arrays' device.
        priority: On the context's streams, a higher one overtakes a lower. Above 0 is urgent.
        held: Holds each stage until `Transfer.ready` lets it go.
        nonblocking: Raises BusyError where the call would have to wait.
        after: A transfer of any context to start after. If that does not arrive whole, this one is cancelled.
        label: Names the transfer in errors, logs and NVTX ranges.
    """
    given = [instance(each, f"copies[{index}]", Copy) for index, each in enumerate(items(copies, "copies"))]
    packed = (abi.kvf_copy * len(given))(*(each._packed for each in given))
    caches = [cache for each in given for cache in each._caches]
    lent = [owner for each in given for owner in each._uses.lent]
    counts, stages = [each._count for each in given], _anchors_by_stage(given, options.get("held", False))
    by_layer = any(_is_by_layer(each._packed) for each in given)
    return start(_submit, (packed, len(given)), caches, counts, lent, stages, by_layer, **options)


@dataclass(frozen=True)
class Route:
    """The way that a copy takes, the longest run that is contiguous on both sides, and why in words."""

    name: str
    run_bytes: int
    reason: str


def explain(copy: Copy, **ordering: "Unpack[Ordering]") -> Route:
    """Says which route a copy would take, and why. Nothing is moved."""
    refuse_options(ordering, Ordering.__annotations__)
    refuse_moved(*instance(copy, "copy", Copy)._uses.anchors)
    context, order, stream = place(copy._caches, _is_by_layer(copy._packed), **ordering)
    info = describe(abi.kvf_route_info, lib.kvf_copy_explain, context._open(), byref(copy._packed), order, stream)
    return Route(ROUTES.name(info.route), info.run_bytes, info.reason.decode())
