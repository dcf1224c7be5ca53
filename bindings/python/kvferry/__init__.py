"""Moves an LLM's KV cache and weights between GPU memory, host memory, files and processes.

`wrap` describes an engine's arrays as a cache, `allocate` makes another in any layout and tier, and `copy` moves
blocks between them. Every failure is an `Error`.
"""

from ._context import Context, default_context
from ._copy import Copy, Route, copy, explain, submit
from ._errors import (
    BusyError,
    CancelledError,
    CorruptError,
    CudaError,
    Error,
    InternalError,
    InvalidArgumentError,
    IoError,
    NoGpuError,
    NotFoundError,
    OutOfMemoryError,
    RemoteError,
    TimeoutError,
    UnsupportedError,
)
from ._layout import Geometry, Layout, Stride, dtype_size
from ._memory import Buffer, Cache, allocate
from ._probe import checksum, fill, verify
from ._streams import STREAM_LEGACY, STREAM_PER_THREAD
from ._system import VERSION, DeviceInfo, DriverInfo, device_info, driver_info, has_gpu
from ._transfer import Transfer
from ._wrap import wrap

__version__ = VERSION

__all__ = [
    "STREAM_LEGACY",
    "STREAM_PER_THREAD",
    "Buffer",
    "BusyError",
    "Cache",
    "CancelledError",
    "Context",
    "Copy",
    "CorruptError",
    "CudaError",
    "DeviceInfo",
    "DriverInfo",
    "Error",
    "Geometry",
    "InternalError",
    "InvalidArgumentError",
    "IoError",
    "Layout",
    "NoGpuError",
    "NotFoundError",
    "OutOfMemoryError",
    "RemoteError",
    "Route",
    "Stride",
    "TimeoutError",
    "Transfer",
    "UnsupportedError",
    "allocate",
    "checksum",
    "copy",
    "default_context",
    "device_info",
    "driver_info",
    "dtype_size",
    "explain",
    "fill",
    "has_gpu",
    "submit",
    "verify",
    "wrap",
]

# So that tracebacks say kvferry.CorruptError, which is how to catch it.
for _kind in (Error, *Error.__subclasses__()):
    _kind.__module__ = __name__
