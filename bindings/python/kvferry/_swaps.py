"""Notices axes that were named in the wrong order, which a copy would follow without an error.

Every order in memory is a valid one, so strides prove nothing. The only evidence is an extent that no model has,
beside another axis that it could change places with.
"""

import math
import warnings

MOST_KV = 2
# These two leave room above large models, such as those with 128 KV heads or 126 layers.
MOST_HEADS = 256
MOST_LAYERS = 512
# With shorter rows, `head` may stand for channels, as it does to shard a convolution's state.
LEAST_HEAD_SIZE = 32
LIST_AXES = ("block", "layer", "kv")


def _extent(axis: str, names: list[str], extents: list[int]) -> int:
    """The whole extent of an axis, which may be split or left out."""
    return math.prod(extent for name, extent in zip(names, extents, strict=True) if name == axis)


def _limits(names: list[str], extents: list[int]) -> dict[str, int]:
    """The largest extent that is believable, for each axis that has one."""
    limits = {"kv": MOST_KV, "layer": MOST_LAYERS}
    is_attention = _extent("kv", names, extents) == 2 and _extent("dim", names, extents) >= LEAST_HEAD_SIZE
    if is_attention:
        limits["head"] = MOST_HEADS
    return limits


def _swapped(names: list[str], first: int, second: int) -> list[str]:
    result = names.copy()
    result[first], result[second] = names[second], names[first]
    return result


def _likely_swaps(axis: str, names: list[str], extents: list[int], levels: int) -> list[tuple[int, int]]:
    """Positions of `axis` and of another whose exchange makes both extents believable, the likeliest first."""
    limits = _limits(names, extents)
    swaps = []
    for own in (index for index, name in enumerate(names) if name == axis):
        for other in range(len(names)):
            mended = _swapped(names, own, other)
            fits = all(_extent(name, mended, extents) <= limits.get(name, math.inf) for name in (axis, names[other]))
            if fits and all(name in LIST_AXES for name in mended[:levels]):
                swaps.append((own, other))

    def unlikeliness(swap: tuple[int, int]) -> tuple[bool, bool, int, int]:
        own, other = swap
        fits_anywhere = extents[other] == 1
        crosses_slash = (own < levels) != (other < levels)
        return fits_anywhere, crosses_slash, abs(own - other), extents[other]

    return sorted(swaps, key=unlikeliness)


def _axis_string(names: list[str], levels: int) -> str:
    return " ".join([*names[:levels], "/", *names[levels:]] if levels else names)


def warn_if_swapped(names: list[str], extents: list[int], levels: int) -> None:
    """Warns the caller of `wrap`. The first `levels` of the names and extents are list levels."""
    for axis, limit in _limits(names, extents).items():
        extent = _extent(axis, names, extents)
        if extent <= limit:
            continue
        swaps = _likely_swaps(axis, names, extents, levels)
        if not swaps:
            continue
        _, partner = swaps[0]
        # Axes of equal extent cannot be told apart, so each is offered.
        orders = [_swapped(names, own, other) for own, other in swaps if extents[other] == extents[partner]]
        warnings.warn(
            f"axes seem swapped: {_axis_string(names, levels)!r} makes {axis} {extent} and {names[partner]} "
            f"{_extent(names[partner], names, extents)}, but no known model has {axis} above {limit}. Name the list "
            f"levels and then the array's axes in the order of their extents, {tuple(extents)}: perhaps "
            + " or ".join(repr(_axis_string(order, levels)) for order in orders),
            stacklevel=3,
        )
        return
