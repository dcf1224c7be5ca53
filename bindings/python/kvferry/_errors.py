"""One exception for each status of the C ABI."""

import builtins
import errno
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
    """A file, tensor, block or key does not exist. It is a KeyError so that mappings of tensors behave as such."""

    status = abi.KVF_ERROR_NOT_FOUND

    def __str__(self) -> str:
        return Exception.__str__(self)


class RemoteError(Error):
    """Another process or the link to it failed."""

    status = abi.KVF_ERROR_REMOTE


class NoRoomError(Error):
    """A block found no room in a pool's budget, and keeps what it held; or all that a store could evict is held."""

    status = abi.KVF_ERROR_NO_ROOM


class InternalError(Error):
    """A bug in this library."""


class MissingFileError(NotFoundError, FileNotFoundError):
    """A path leads nowhere."""


class ExistingFileError(InvalidArgumentError, FileExistsError):
    """A file is in the way."""


class ForbiddenFileError(IoError, PermissionError):
    """The system denied access."""


class WrongTypeError(InvalidArgumentError, TypeError):
    """A store's keys are not a list of bytes."""


BY_STATUS: dict[int, type[Error]] = {kind.status: kind for kind in Error.__subclasses__()}

# Errors that are also the built-in which Python's own calls raise for that errno.
_BY_CAUSE: dict[tuple[int, int], type[Error]] = {
    (abi.KVF_ERROR_NOT_FOUND, errno.ENOENT): MissingFileError,
    (abi.KVF_ERROR_INVALID_ARGUMENT, errno.EEXIST): ExistingFileError,
    (abi.KVF_ERROR_IO, errno.EACCES): ForbiddenFileError,
    (abi.KVF_ERROR_IO, errno.EPERM): ForbiddenFileError,
}


def error_of(status: int, cause: int, message: str) -> Error:
    """The exception for a status and an errno, which may be 0."""
    error = (_BY_CAUSE.get((status, cause)) or BY_STATUS.get(status, Error))(message)
    if cause and isinstance(error, OSError):
        # Pickling keeps only the second of these.
        error.errno = vars(error)["errno"] = cause
    return error
