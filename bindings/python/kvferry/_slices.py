"""The part of a tensor that an entry takes: a view, then ranges, then a rank's shard."""

from collections.abc import Iterable
from ctypes import addressof

from . import _abi as abi
from ._checkpoint import Checkpoint
from ._values import address, integer, items, numbers, refuse, u64


class Slice:
    """The arguments in C's terms. The library checks them against the tensor."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        view: Iterable[int] | None,
        ranges: Iterable[range | slice],
        shard: tuple[int, int, int] | None,
    ) -> None:
        self._checkpoint, self._name = checkpoint, name
        self.view = None if view is None else numbers(view, "view")
        self._ranges = [self._range(each, axis) for axis, each in enumerate(items(ranges, "ranges"))]
        self._shard = None if shard is None else self._checked_shard(shard)

    def _viewed_shape(self) -> tuple[int, ...]:
        return self._checkpoint[self._name].shape if self.view is None else tuple(self.view)

    def _range(self, given: object, axis: int) -> range:
        """A range whose stop is just past its last index."""
        found = given
        if isinstance(given, slice):
            shape = self._viewed_shape()
            try:
                found = range(shape[axis] if axis < len(shape) else 0)[given] or range(0)
            except (TypeError, ValueError):
                found = None
        if not isinstance(found, range) or not 0 < found.step < 2**64 or not 0 <= found.start <= found.stop < 2**64:
            remedy = "pass range(start, stop) with 0 <= start <= stop, or a slice, with a step of 1 or more"
            raise refuse(f"ranges[{axis}]", given, remedy)
        return range(found.start, found[-1] + 1, found.step) if found else found

    def _checked_shard(self, shard: object) -> tuple[int, int, int]:
        if not isinstance(shard, tuple | list) or len(shard) != 3:
            raise refuse("shard", shard, "pass (axis, rank, ranks)")
        dimensions = len(self._viewed_shape())
        axis = integer(shard[0], "the shard's axis", -dimensions, abi.KVF_MAX_RANK)
        rank, ranks = u64(shard[1], "the shard's rank"), integer(shard[2], "the shard's count of ranks", 1, 2**64 - 1)
        return axis + dimensions if axis < 0 else axis, rank, ranks

    def shape(self) -> tuple[int, ...]:
        """The result's shape, provided that the library accepts the slice."""
        counts = [-((each.start - each.stop) // each.step) for each in self._ranges]
        shape = (*counts, *self._viewed_shape()[len(counts) :])
        cut, _, ranks = self._shard or (0, 0, 1)
        return tuple(extent // ranks if axis == cut else extent for axis, extent in enumerate(shape))

    def describe(self, entry: abi.kvf_upload_entry) -> None:
        """Sets an entry's fields, and has it keep what they point to."""
        if self._ranges:
            spans = [abi.kvf_range(each.start, each.stop - each.start) for each in self._ranges]
            entry.ranges_storage = (abi.kvf_range * len(spans))(*spans)
            entry.ranges, entry.range_count = addressof(entry.ranges_storage), len(spans)
            entry.steps_storage = numbers([each.step for each in self._ranges], "steps")
            entry.steps, entry.step_count = address(entry.steps_storage), len(spans)
        if self.view is not None:
            # An empty array has no address, but NULL would mean no view.
            entry.view_storage = self.view or numbers([0], "view")
            entry.view, entry.view_count = address(entry.view_storage), len(self.view)
        if self._shard is not None:
            entry.shard_axis, entry.shard_rank, entry.shard_ranks = self._shard
