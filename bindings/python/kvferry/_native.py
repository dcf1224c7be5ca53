"""The library's private functions for this package. They are in src/ffi/python, which says why they exist."""

from collections.abc import Callable
from ctypes import CFUNCTYPE, PYFUNCTYPE, Structure, c_bool, c_size_t, c_void_p

from ._library import lib


class Ticket(Structure):
    """The `user_data` of each callback that the library is given."""

    _fields_ = [("runtime", c_void_p), ("callback", c_void_p), ("half_ended", c_bool)]


def _address(name: str) -> int:
    if address := lib.kvf_python_function(name.encode()):
        return int(address)
    raise ImportError(f"{lib._name} lacks {name}; set KVFERRY_LIBRARY to a libkvferry.so of the same version")


# Callbacks to hand to the library, with a ticket.
RELEASE, LOG, PROGRESS = _address("release"), _address("log"), _address("progress")
DESTROY_CAPSULE = _address("destroy_capsule")

new_runtime: Callable[[], int] = CFUNCTYPE(c_void_p)(_address("new_runtime"))
free_transfer: Callable[[int, int], None] = CFUNCTYPE(None, c_void_p, c_void_p)(_address("free_transfer"))
await_returned: Callable[[int], None] = CFUNCTYPE(None, c_void_p)(_address("await_returned"))
stop_callbacks: Callable[[int], None] = CFUNCTYPE(None, c_void_p)(_address("stop_callbacks"))
# These keep the GIL, since they never block.
settle: Callable[[int], bool] = PYFUNCTYPE(c_bool, c_void_p)(_address("settle"))
take_returned: Callable[[int], int] = PYFUNCTYPE(c_size_t, c_void_p)(_address("take_returned"))
