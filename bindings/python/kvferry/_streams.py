"""CUDA streams: the caller's, or the current one of the library that made the arrays."""

import sys
from collections.abc import Callable, Collection
from typing import Any, Literal

from . import _abi as abi
from ._errors import InvalidArgumentError
from ._values import refuse, u64

Stream = Any
"""A PyTorch, CuPy or cuda.core stream, or a CUstream as an integer."""
Order = Literal["on", "after", "none"]

STREAM_LEGACY = abi.KVF_STREAM_LEGACY
STREAM_PER_THREAD = abi.KVF_STREAM_PER_THREAD

_ORDERS = {"on": abi.KVF_ORDER_ON_STREAM, "after": abi.KVF_ORDER_AFTER_STREAM, "none": abi.KVF_ORDER_NONE}


# Gives PyTorch's current stream on a GPU. It is set once PyTorch is seen to use CUDA.
torch_stream: Callable[[int], int] | None = None


def _of_torch(device: int) -> int | None:
    global torch_stream
    if torch_stream is None:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return None
        # The public call builds a Stream object, which costs more than a small copy.
        quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        torch_stream = quick or (lambda device: torch.cuda.current_stream(device).cuda_stream)
    return torch_stream(device) or STREAM_LEGACY


def _of_cupy(device: int) -> int | None:
    cupy = sys.modules.get("cupy")
    return None if cupy is None else cupy.cuda.get_current_stream(device).ptr or STREAM_LEGACY


def current_stream(device: int, frameworks: Collection[str]) -> int:
    """The current stream of the arrays' framework; failing that PyTorch's, CuPy's, or the legacy stream."""
    if "cupy" not in frameworks:
        return _of_torch(device) or _of_cupy(device) or STREAM_LEGACY
    stream = _of_cupy(device) or STREAM_LEGACY
    if "torch" in frameworks and _of_torch(device) not in (None, stream):
        raise InvalidArgumentError("the arrays are PyTorch's and CuPy's, whose current streams differ; pass stream=")
    return stream


def current_device() -> int:
    """The GPU to use where no array names one."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(cupy.cuda.runtime.getDevice()) if cupy is not None and cupy.cuda.is_available() else 0


def stream_pointer(stream: Stream) -> int:
    """A framework's default stream is the legacy one. A bare 0 is passed on, for the library to refuse."""
    if isinstance(stream, int):
        return u64(stream, "stream")
    pointer = getattr(stream, "cuda_stream", None)
    if pointer is None and hasattr(stream, "__cuda_stream__"):
        pointer = stream.__cuda_stream__()[1]
    if pointer is None:
        pointer = getattr(stream, "ptr", None)
    if pointer is None:
        raise refuse("stream", stream, "pass a PyTorch or CuPy stream, or a CUstream as an integer")
    return u64(pointer, "stream") or STREAM_LEGACY


def order_code(order: object) -> int:
    if isinstance(order, str) and order in _ORDERS:
        return _ORDERS[order]
    raise refuse("order", order, "pass 'on', 'after' or 'none'")


class StreamsInUse:
    """The streams that may have work queued on some tensors: the caller's, and each that one was exported on."""

    def __init__(self, device: int, stream: Stream) -> None:
        self._device, self._follows_current = device, stream is None
        # The values keep alive those that are destroyed with their object.
        self._seen: dict[int, object] = {} if stream is None else {stream_pointer(stream): stream}
        # The library would refuse it only in the loop.
        if 0 in self._seen:
            raise refuse("stream", stream, "for a default stream, pass STREAM_LEGACY or STREAM_PER_THREAD")

    def add(self, pointer: int | None = None) -> None:
        """Adds a stream, by default the current one."""
        pointer = pointer or current_stream(self._device, ())
        if pointer not in self._seen:
            cupy = sys.modules.get("cupy")
            self._seen[pointer] = None if cupy is None else cupy.cuda.get_current_stream(self._device)

    def pointers(self) -> tuple[int, ...]:
        if self._follows_current:
            self.add()
        return tuple(self._seen)
