"""Tensors that come one by one."""

from collections.abc import Iterator
from ctypes import byref, c_void_p

from . import _abi as abi
from ._handles import Handle, Raw, create
from ._library import describe, lib, wait
from ._streams import StreamsInUse
from ._tensors import Tensor


class TensorStream(Handle, Iterator[tuple[str, Tensor]]):
    """Names and tensors in storage order, of which the next are being read. `stream` and `Upload.stream` make one.

    Closing it, or dropping it, stops the reads. The tensors that it gave stay valid.
    """

    __slots__ = ("_users",)
    # None for memory that no GPU reads.
    _users: StreamsInUse | None

    @classmethod
    def _of(cls, raw: Raw, users: StreamsInUse | None) -> "TensorStream":
        tensors = cls._adopt(raw)
        tensors._users = users
        return tensors

    def __next__(self) -> tuple[str, Tensor]:
        raw, users = self._open(), self._users

        def take(output: object, _: object) -> int:
            def attempt(timeout_ns: int, error: object) -> int:
                pointers = () if users is None else users.pointers()
                streams = (c_void_p * len(pointers))(*pointers)
                return int(lib.kvf_tensor_stream_next(raw, byref(streams), len(streams), timeout_ns, output, error))

            wait(attempt, timeout=None)
            return abi.KVF_OK

        one = create(lib.kvf_tensors_free, take)
        if not one:
            raise StopIteration
        tensor = Tensor(one, 0, describe(abi.kvf_tensor_info, lib.kvf_tensors_describe, one, 0))
        tensor._users = users
        return tensor.name, tensor

    def _summary(self) -> str:
        return "open"
