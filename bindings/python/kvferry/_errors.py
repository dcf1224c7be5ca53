"""One exception for each status of the C ABI."""

import builtins
from typing import ClassVar

from . import _abi as abi


class Error(Exception):
    """Any failure. `status` is its KVF_ERROR_* number."""

    status: ClassVar[int] = abi.KVF_ERROR_INTERNAL


class InvalidArgumentError(Error, ValueError):
    """The request was refused as malformed, before any write."""

    status = abi.KVF_ERROR_INVALID_ARGUMENT


class UnsupportedError(Error):
    """The request is well formed, but this machine, tier or route cannot serve it."""

    status = abi.KVF_ERROR_UNSUPPORTED


class NoGpuError(Error):
    """There is no usable CUDA driver or GPU."""

    status = abi.KVF_ERROR_NO_GPU


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed."""

    status = abi.KVF_ERROR_OUT_OF_MEMORY


class CudaError(Error):
    """The CUDA driver reported an error."""

    status = abi.KVF_ERROR_CUDA


class TimeoutError(Error, builtins.TimeoutError):
    """A wait reached its deadline. The transfer goes on, and its memory is still in use."""

    status = abi.KVF_ERROR_TIMEOUT


class CancelledError(Error):
    """The transfer or load was cancelled."""

    status = abi.KVF_ERROR_CANCELLED


class BusyError(Error):
    """The call would have blocked, or something else holds the resource."""

    status = abi.KVF_ERROR_BUSY


class IoError(Error, OSError):
    """A system call failed."""

    status = abi.KVF_ERROR_IO


class CorruptError(Error):
    """Data is damaged, or is not what was expected."""

    status = abi.KVF_ERROR_CORRUPT


class NotFoundError(Error, KeyError):
    """A file, tensor or block does not exist. It is a KeyError so that mappings of tensors behave as mappings."""

    status = abi.KVF_ERROR_NOT_FOUND

    def __str__(self) -> str:
        return Exception.__str__(self)


class RemoteError(Error):
    """Another process or the link to it failed."""

    status = abi.KVF_ERROR_REMOTE


class InternalError(Error):
    """A bug in this library."""


BY_STATUS: dict[int, type[Error]] = {kind.status: kind for kind in Error.__subclasses__()}
