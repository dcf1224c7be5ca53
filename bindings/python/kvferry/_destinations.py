"""An array as the destination of a tensor. The C ABI knows a destination only as bytes, so shapes are compared here."""

from ._arrays import View
from ._dlpack import F4_PAIRS
from ._errors import InvalidArgumentError


def elements_of(array: View) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape as safetensors has them. PyTorch counts F4 in pairs, along the last dimension."""
    if array.dtype != F4_PAIRS:
        return array.dtype, array.shape
    return "F4", (*array.shape[:-1], 2 * array.shape[-1] if array.shape else 2)


def strides_for(name: str, shape: tuple[int, ...], array: View, *, may_merge: bool) -> tuple[int, ...] | None:
    """The strides at which `array` holds a result of this shape, or None if it is dense.

    With `may_merge`, a dimension of the array may stand for several neighbouring ones of the result.
    """
    dtype, held = elements_of(array)
    strides: tuple[int, ...] | None = array.strides
    if held != shape:
        strides = _split_strides(shape, held, array.strides or (0,)) if may_merge else None
    if strides is None:
        counted = "" if dtype == array.dtype else f", as {array.shape} pairs of F4"
        raise InvalidArgumentError(f"tensor {name!r} has shape {shape}, but its destination has {held}{counted}")
    array.require_forward(f"the destination of {name!r}")
    if array.is_contiguous():
        return None
    if dtype != array.dtype:
        raise InvalidArgumentError(f"the destination of {name!r} holds packed F4, so it must be contiguous")
    return strides


def _split_strides(shape: tuple[int, ...], merged: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """A stride for each of `shape`, or None unless each of `merged` is the product of neighbours there."""
    if 0 in shape and 0 in merged:
        return (0,) * len(shape)
    left, split = list(shape), list[int]()
    for extent, stride in zip(reversed(merged), reversed(strides), strict=False):
        covered = 1
        while left and covered < extent:
            split.append(stride * covered)
            covered *= left.pop()
        if covered != extent:
            return None
    if any(extent != 1 for extent in left):
        return None
    return (*[0] * len(left), *reversed(split))
