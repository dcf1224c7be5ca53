"""Finds the scale that is stored beside an FP8 weight."""

from collections.abc import Container, Mapping

from ._checkpoint import Checkpoint
from ._errors import InvalidArgumentError

_FP8 = ("F8_E4M3", "F8_E5M2")
_WIDE = ("F16", "BF16", "F32")

# What follows a weight's own name. Despite its name, `_scale_inv` multiplies too.
_SUFFIXES = ("_scale", "_scale_inv")
# The last part of a weight's name, and what stands in its place in the scale's.
_NEIGHBOURS = {
    # DeepSeek's own format, ComfyUI's and Mistral's.
    "weight": ("scale", "scale_weight", "qscale_weight"),
    # torchao's and Quanto's.
    "_weight_qdata": ("_weight_scale",),
    "_data": ("_scale",),
}
# Second levels of scaling, and names under which formats differ: some divide, and some add a zero point.
_UNCLEAR_SUFFIXES = ("_scale_2", "_global_scale", "_chan_scale", "_scales", "_inv_scale", ".scale", ".absmax")
_UNCLEAR_NEIGHBOURS = {"weight": ("scales", "scale_inv", "inv_scale", "w_scale", "_weight_scale", "global_scale")}


def _stored(
    checkpoint: Checkpoint, weight: str, suffixes: tuple[str, ...], neighbours: Mapping[str, tuple[str, ...]]
) -> list[str]:
    module, dot, last = weight.rpartition(".")
    names = [weight + suffix for suffix in suffixes] + [module + dot + other for other in neighbours.get(last, ())]
    return [name for name in names if name in checkpoint]


def scale_to_apply(checkpoint: Checkpoint, weight: str, dtype: str, loaded: Container[str]) -> str | None:
    """The scale that gives `weight` its real values as it becomes `dtype`, unless the caller loads that as well."""
    if dtype not in _WIDE or checkpoint[weight].dtype not in _FP8:
        return None
    usual = _stored(checkpoint, weight, _SUFFIXES, _NEIGHBOURS)
    unclear = _stored(checkpoint, weight, _UNCLEAR_SUFFIXES, _UNCLEAR_NEIGHBOURS)
    found = usual + unclear
    if not found or any(name in loaded for name in found):
        return None
    if unclear or len(usual) > 1:
        raise InvalidArgumentError(
            f"tensor {weight!r} is FP8 with {' and '.join(map(repr, found))} beside it, and it is not clear how to "
            "scale it; load the scales too, or name the one that multiplies in Upload.enqueue"
        )
    return usual[0]
