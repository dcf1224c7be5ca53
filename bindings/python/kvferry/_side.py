"""One side of a copy: a cache, ids into it, and the ranges that take part."""

from collections.abc import Sequence
from ctypes import addressof, sizeof
from typing import Any

from . import _abi as abi
from ._anchors import Anchors
from ._arrays import is_array, view_of
from ._errors import InvalidArgumentError
from ._handles import Raw, raw_of
from ._memory import Cache
from ._values import DTYPES, address, numbers, span

Ids = Any
"""A list, range or one-dimensional array of integers. An int32 or int64 array may be on the GPU."""

_SIZE = sizeof(abi.kvf_side)
_I64 = abi.KVF_DTYPE_I64
_RANGES = ("layers", "kv", "heads", "tokens")


class Uses:
    """What packed sides point to."""

    __slots__ = ("anchors", "common", "kept", "layered", "lent")

    def __init__(self) -> None:
        # What is read during the call, and what is still read after it.
        self.kept: list[object] = []
        self.lent: list[object] = []
        # Those of the ids, and of the layers that take part.
        self.anchors: list[Anchors] = []
        # The same, split: those that every layer needs, and each layer's own where a cache has an array for each.
        self.common: list[Anchors] = []
        self.layered: list[Sequence[Anchors]] = []

    def add_cache(self, raw: Raw, layers: object = None) -> None:
        """`layers` is the range that takes part, if any."""
        self.kept.append(raw)
        if raw.layer_anchors and isinstance(layers, range):
            self.layered.append(raw.layer_anchors[layers.start : layers.stop])
            self.anchors += self.layered[-1]
        elif raw.layer_anchors:
            self.layered.append(raw.layer_anchors)
            self.anchors.append(raw.anchors)
        elif raw.anchors:
            self.common.append(raw.anchors)
            self.anchors.append(raw.anchors)

    def anchors_of_layer(self, layer: int) -> list[Anchors]:
        """`layer` counts from the first that takes part."""
        return self.common + [side[layer] for side in self.layered if layer < len(side)]


def pack_ids(ids: Ids, name: str, uses: Uses) -> tuple[int, int, int, int]:
    """Gives the address, the count, the KVF_DTYPE_* and the KVF_IDS_* flags of ids."""
    if is_array(ids):
        view = view_of(ids, name)
        usable = len(view.shape) == 1 and view.dtype in ("I32", "I64") and view.is_contiguous()
        if usable and view.shape[0]:
            on_device = view.device is not None
            uses.common.append(view.anchors)
            uses.anchors.append(view.anchors)
            (uses.lent if on_device else uses.kept).append(view.owner)
            return view.pointer, view.shape[0], DTYPES.codes[view.dtype], abi.KVF_IDS_ON_DEVICE if on_device else 0
        if not usable and (view.device is not None or len(view.shape) != 1 or view.dtype[0] not in "IU"):
            raise InvalidArgumentError(
                f"{name} has dtype {view.dtype} and shape {view.shape}; ids are one row of integers, and on the GPU "
                "contiguous int32 or int64"
            )
        packed = numbers(() if usable else ids, name, "q")
    else:
        packed = numbers(ids, name, "q")
    uses.kept.append(packed)
    return *packed.buffer_info(), _I64, 0


def pack(cache: Cache, ids: Ids, prefix: str, uses: Uses, noun: str = "blocks", layers: object = None) -> abi.kvf_side:
    """Makes a kvf_side with no ranges. `layers` is the range that it will get, if any."""
    raw = raw_of(cache, prefix.rstrip("_") or "cache", Cache)
    uses.add_cache(raw, layers)
    return abi.kvf_side(_SIZE, raw, *pack_ids(ids, prefix + noun, uses))


def select(cache: Cache, blocks: Ids, options: dict[str, Any], prefix: str, uses: Uses) -> abi.kvf_side:
    """As `pack`, and takes this side's slots, ranges and tags out of `options`."""
    slots = options.pop(prefix + "slots", None)
    if (blocks is None) == (slots is None):
        raise InvalidArgumentError(f"pass either {prefix}blocks or {prefix}slots")
    ids, noun = (blocks, "blocks") if slots is None else (slots, "slots")
    side = pack(cache, ids, prefix, uses, noun, options.get(prefix + "layers"))
    if slots is not None:
        side.id_flags |= abi.KVF_IDS_SLOTS
    for axis in _RANGES:
        if (given := options.pop(prefix + axis, None)) is not None:
            uses.kept.append(packed := span(given, prefix + axis))
            setattr(side, axis, addressof(packed))
    if (given := options.pop(prefix + "tags", None)) is not None:
        uses.kept.append(tags := numbers(given, prefix + "tags"))
        if len(tags) != side.id_count:
            raise InvalidArgumentError(f"{prefix}tags has {len(tags)} tags, but there are {side.id_count} ids")
        side.tags = address(tags)
    return side
