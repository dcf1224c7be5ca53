"""Moves an LLM's KV cache and weights between GPU memory, host memory, files and processes.

`wrap` describes an engine's arrays as a cache, `allocate` makes another in any layout and tier, and `copy` moves
blocks between them. `open_store` keeps blocks under keys, in memory and on disk. Every failure is an `Error`.
"""

from ._binding import Binding
from ._checkpoint import Checkpoint, CheckpointWarning, StoredTensor
from ._context import Context, default_context
from ._copy import Copy, Route, copy, explain, submit
from ._errors import (
    BusyError,
    CancelledError,
    CorruptError,
    CudaError,
    Error,
    ExistingFileError,
    ForbiddenFileError,
    InternalError,
    InvalidArgumentError,
    IoError,
    MissingFileError,
    NoGpuError,
    NoRoomError,
    NotFoundError,
    OutOfMemoryError,
    RemoteError,
    TimeoutError,
    UnsupportedError,
    WrongTypeError,
)
from ._feed import Feed, KeyEvent
from ._file import BlockEntry, File, create_file, open_file
from ._hold import Hold
from ._layout import Geometry, Layout, Stride, dtype_size
from ._load import load, load_into
from ._memory import Buffer, Cache, allocate
from ._probe import checksum, fill, verify
from ._queue import Completion, CompletionQueue
from ._raw import copy_batch, copy_bytes, memset, permute, round_up
from ._sharing import Agent, Event, Export, Notification, allocate_shared, export_cache, import_cache, notify
from ._snapshot import Sample, Snapshot, prometheus_text
from ._store import SpaceInfo, Store, Verification, open_store
from ._stream_checkpoint import stream
from ._streams import STREAM_LEGACY, STREAM_PER_THREAD
from ._system import VERSION, DeviceInfo, DriverInfo, device_info, driver_info, has_gpu
from ._tensor_stream import TensorStream
from ._tensors import Tensor, Tensors
from ._transfer import Transfer, TransferInfo
from ._upload import Upload
from ._wrap import wrap

__version__ = VERSION

__all__ = [
    "STREAM_LEGACY",
    "STREAM_PER_THREAD",
    "Agent",
    "Binding",
    "BlockEntry",
    "Buffer",
    "BusyError",
    "Cache",
    "CancelledError",
    "Checkpoint",
    "CheckpointWarning",
    "Completion",
    "CompletionQueue",
    "Context",
    "Copy",
    "CorruptError",
    "CudaError",
    "DeviceInfo",
    "DriverInfo",
    "Error",
    "Event",
    "ExistingFileError",
    "Export",
    "Feed",
    "File",
    "ForbiddenFileError",
    "Geometry",
    "Hold",
    "InternalError",
    "InvalidArgumentError",
    "IoError",
    "KeyEvent",
    "Layout",
    "MissingFileError",
    "NoGpuError",
    "NoRoomError",
    "NotFoundError",
    "Notification",
    "OutOfMemoryError",
    "RemoteError",
    "Route",
    "Sample",
    "Snapshot",
    "SpaceInfo",
    "Store",
    "StoredTensor",
    "Stride",
    "Tensor",
    "TensorStream",
    "Tensors",
    "TimeoutError",
    "Transfer",
    "TransferInfo",
    "UnsupportedError",
    "Upload",
    "Verification",
    "WrongTypeError",
    "allocate",
    "allocate_shared",
    "checksum",
    "copy",
    "copy_batch",
    "copy_bytes",
    "create_file",
    "default_context",
    "device_info",
    "driver_info",
    "dtype_size",
    "explain",
    "export_cache",
    "fill",
    "has_gpu",
    "import_cache",
    "load",
    "load_into",
    "memset",
    "notify",
    "open_file",
    "open_store",
    "permute",
    "prometheus_text",
    "round_up",
    "stream",
    "submit",
    "verify",
    "wrap",
]

# So that tracebacks say kvferry.CorruptError, which is how to catch it.
for _kind in (Error, *Error.__subclasses__(), ExistingFileError, ForbiddenFileError, MissingFileError, WrongTypeError):
    _kind.__module__ = __name__
