"""Describes an engine's own arrays as a cache."""

import math

from ._anchors import Anchors, distinct
from ._arrays import View, view_of
from ._context import Context
from ._errors import InvalidArgumentError
from ._layout import Layout, dtype_size
from ._memory import Cache, context_of, tier_of
from ._swaps import warn_if_swapped
from ._values import DTYPES, instance, refuse

# No layout has more axes, so this also stops a list that holds itself.
MAX_LEVELS = 12


def _flatten(arrays: object) -> tuple[list[int], dict[str, object]]:
    """The length of each list level, and the arrays by name in row-major order."""
    extents: list[int] = []
    level = {"arrays": arrays}
    while isinstance(first := next(iter(level.values())), list | tuple):
        if not first or len(extents) == MAX_LEVELS:
            raise refuse(next(iter(level)), first, "pass an array, or nested lists of arrays")
        extents.append(len(first))
        deeper: dict[str, object] = {}
        for name, each in level.items():
            if not isinstance(each, list | tuple) or len(each) != len(first):
                raise InvalidArgumentError(f"{name} is not a list of {len(first)}, as {next(iter(level))} is")
            deeper |= {f"{name}[{index}]": item for index, item in enumerate(each)}
        level = deeper
    return extents, level


def _alike(views: dict[str, View]) -> View:
    first_name, first = next(iter(views.items()))
    first.require_forward(first_name)
    for name, view in views.items():
        for field in ("dtype", "shape", "strides", "device"):
            if getattr(view, field) != getattr(first, field):
                raise InvalidArgumentError(
                    f"{name} has {field} {getattr(view, field)}, but {first_name} has {getattr(first, field)}; "
                    "arrays that differ are separate caches"
                )
    return first


def _by_index(anchors: list[Anchors], levels: list[int], level: int) -> list[Anchors]:
    """Groups the arrays' anchors, which are in row-major order, by their index at one list level."""
    groups: list[list[Anchors]] = [[] for _ in range(levels[level])]
    step = math.prod(levels[level + 1 :])
    for position, each in enumerate(anchors):
        groups[position // step % len(groups)].append(each)
    return [distinct(group) for group in groups]


def wrap(
    arrays: object,
    axes: str,
    *,
    dtype: object = None,
    tier: str | None = None,
    read_only: bool = False,
    context: Context | None = None,
) -> Cache:
    """Describes arrays as a cache, without copying them. They are kept alive for as long as they are in use.

    Args:
        arrays: An array or nested lists of them, from PyTorch, NumPy, CuPy, JAX, or anything else with DLPack or
            the buffer protocol. Strides come from the arrays, so views and padded pages work.
        axes: Names the list levels and then the array's axes, from `block layer kv token head dim`. An axis that is
            left out has extent 1, and one that is named twice is split. A "/" may follow the list levels.
        dtype: Takes the elements as another dtype of the same size, such as FP8 stored in uint8.
        tier: A claim that is checked. "pinned" finds pinned memory that the array's library does not report.
        read_only: Refuses writes. JAX arrays and read-only arrays always do.
    """
    levels, leaves = _flatten(arrays)
    views = {name: view_of(array, name) for name, array in leaves.items()}
    first = _alike(views)
    outer, slash, inner = instance(axes, "axes", str).partition("/")
    names = [*outer.split(), *inner.split()]
    if len(names) != len(levels) + len(first.shape) or (slash and len(outer.split()) != len(levels)):
        raise InvalidArgumentError(
            f"axes is {axes!r}, but it must name {len(levels)} list levels and then the {len(first.shape)} axes of "
            f"shape {first.shape}"
        )
    if dtype is None:
        DTYPES.code(first.dtype, "the arrays' dtype")
    elif dtype_size(dtype) != first.itemsize:
        raise refuse("dtype", dtype, f"pass one of {first.itemsize} bytes, as the arrays' {first.dtype} is")
    extents, steps = [*levels, *first.shape], [0] * len(levels) + list(first.strides)
    for index in reversed(range(len(levels), len(names))):
        # Any stride serves an extent of 1, and the dense one reads best.
        if extents[index] == 1:
            steps[index] = steps[index + 1] * extents[index + 1] if index + 1 < len(names) else first.itemsize
    strides = zip(names, extents, steps, strict=True)
    cache = Cache.borrow(
        Layout.from_strides(strides, first.dtype if dtype is None else dtype, len(levels)),
        [view.pointer for view in views.values()],
        first.reach(),
        owner=[view.owner for view in views.values()],
        tier=tier,
        read_only=read_only or any(view.read_only for view in views.values()),
        context=context_of(context, None, tier if tier_of(first) == "system" else "device", first.device),
    )
    raw, anchors = cache._open(), [view.anchors for view in views.values()]
    raw.anchors = distinct(anchors)
    if raw.anchors and names.count("layer") == 1 and "layer" in names[: len(levels)]:
        raw.layer_anchors = _by_index(anchors, levels, names.index("layer"))
    cache._framework = "" if cache._gpu is None else first.framework
    warn_if_swapped(names, extents, len(levels))
    return cache
