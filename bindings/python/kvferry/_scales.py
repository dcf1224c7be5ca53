"""Tells from names which scales belong to a weight. docs/checkpoint-entries.md states the rules."""

import re
from collections.abc import Container, Iterable, Sequence

from ._errors import InvalidArgumentError

_SCALE_WORD = re.compile(r"(scales?|scaling|absmax)\d*(_|$)")
# A scale with one of these words is for something that passes through the layer, or for its bias.
_OTHER_SUBJECTS = {"input", "output", "in", "out", "act", "activation", "q", "k", "v", "kv", "prob", "cache", "bias"}
# The most words that a scale's name is taken to have of its own, as in `weight_quantizer._scale_inv`.
_MOST_WORDS = 6

# What follows a weight's name in a scale that is known to multiply. `_scale_inv` does, despite its name.
_SUFFIXES = ("_scale", "_scale_inv", "_weight_scale", "_weight_scale_inv")
# What modules call their weight, and the scales that are known to multiply it.
_NEIGHBOURS = {
    # DeepSeek's own format, ComfyUI's and Mistral's.
    "weight": ("scale", "scale_weight", "qscale_weight"),
    # torchao's and Quanto's.
    "_weight_qdata": ("_weight_scale",),
    "_data": ("_scale",),
}


def scales_by_weight(names: Iterable[str]) -> dict[str, list[str]]:
    """For each weight that has any, the names that may be its scales."""
    scales, weights = list[str](), set[str]()
    for name in names:
        if _SCALE_WORD.search(name.rpartition(".")[2]):
            scales.append(name)
        else:
            weights.add(name)
    found: dict[str, list[str]] = {}
    for scale in scales:
        if (weight := _weight_of(scale, weights)) is not None:
            found.setdefault(weight, []).append(scale)
    return found


def _weight_of(scale: str, weights: Container[str]) -> str | None:
    """Takes words off the end of the name, until the rest is a weight's name or that of its module."""
    start = len(scale) + 1
    for _ in range(_MOST_WORDS):
        start = max(scale.rfind(separator, 0, start - 1) for separator in "._") + 1
        head, tail = scale[:start], scale[start:]
        # With a dot in the tail, the scale is in another module than those weights.
        neighbours = [] if "." in tail else [head + weight for weight in _NEIGHBOURS]
        for weight in (head[:-1], *neighbours):
            if weight in weights:
                return weight if _OTHER_SUBJECTS.isdisjoint(re.split("[._]", tail)) else None
        if start == 0:
            break
    return None


def scale_to_apply(weight: str, scales: Sequence[str], loaded: Container[str]) -> str | None:
    """Which of its `scales` gives `weight` its real values, unless the caller loads them all as well."""
    if all(scale in loaded for scale in scales):
        return None
    module, dot, last = weight.rpartition(".")
    multipliers = [weight + suffix for suffix in _SUFFIXES] + [module + dot + end for end in _NEIGHBOURS.get(last, ())]
    # Other formats have a second level of scaling, or divide, or add a zero point.
    if len(scales) > 1 or scales[0] not in multipliers:
        raise InvalidArgumentError(
            f"tensor {weight!r} is FP8 with {' and '.join(map(repr, scales))} beside it, and it is not clear how to "
            "scale it; load each scale too, or name the one that multiplies in Upload.enqueue"
        )
    return scales[0]
