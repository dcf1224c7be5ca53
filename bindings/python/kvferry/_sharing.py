"""Caches and events of other processes."""

from collections.abc import Callable, Iterable
from ctypes import POINTER, byref, c_char, c_int, c_size_t, cast
from dataclasses import dataclass

from . import _abi as abi
from ._anchors import refuse_moved
from ._context import Context
from ._errors import NoGpuError
from ._handles import Handle, Raw, create, raw_of
from ._layout import Layout, layout_of
from ._library import call, lib, sized, wait
from ._memory import Cache, context_of, set_packing
from ._nixl import wheel_library
from ._streams import Stream, current_stream, stream_pointer
from ._transfer import Transfer
from ._values import TIERS, i32, items, refuse, text


def _bytes(value: object, name: str) -> tuple[bytes, int]:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise refuse(name, value, "pass bytes")
    return (data := bytes(value)), len(data)


def _lent_bytes(function: Callable[..., int], raw: Raw) -> bytes:
    count = c_size_t()
    pointer = function(raw, byref(count))
    return bytes((c_char * count.value).from_address(pointer))


@dataclass(frozen=True)
class Notification:
    """A peer's message, and whether every position of the transfer that it followed arrived."""

    message: bytes
    arrived: bool


class Agent(Handle):
    """A NIXL endpoint that serves this process's exports and reaches other agents'.

    Args:
        device: The network device to listen on, such as "lo", "eth0" or "mlx5_0:1".
        timeout: The seconds for which a peer may leave a request unanswered, if not the library's default.
    """

    __slots__ = ("_device",)

    def __init__(self, device: str, *, timeout: float | None = None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and 1e-9 <= timeout < 1e10):
            raise refuse("timeout", timeout, "pass seconds above 0 and under 1e10, or None")
        options = sized(abi.kvf_agent_options, timeout_ns=int((timeout or 0) * 1e9), nixl_library=wheel_library())
        self._raw = create(lib.kvf_agent_free, lib.kvf_agent_create, text(device, "device"), byref(options))
        self._device = device

    def receive(self, timeout: float | None = None) -> Notification:
        """Takes the oldest notification, or raises TimeoutError if none comes in `timeout` seconds."""
        raw, found = self._open(), sized(abi.kvf_notification)
        wait(lambda limit, error: lib.kvf_agent_receive(raw, limit, byref(found), error), timeout=timeout)
        return Notification(bytes(found.message[: found.count]), bool(found.arrived))

    def _summary(self) -> str:
        return f"on {self._device!r}"


class Export(Handle):
    """A cache's descriptor, from `export_cache`. Send `data` and `fds` over a channel of your own, then close it."""

    __slots__ = ()

    @property
    def data(self) -> bytes:
        """The bytes to send."""
        return _lent_bytes(lib.kvf_export_bytes, self._open())

    @property
    def fds(self) -> list[int]:
        """The file descriptors to send with them, as by `socket.send_fds`. They are closed with the export."""
        raw, count = self._open(), c_size_t()
        pointer = lib.kvf_export_fds(raw, byref(count))
        return list(cast(pointer, POINTER(c_int))[: count.value])

    def _summary(self) -> str:
        return f"of {len(self.data)} bytes and {len(self.fds)} file descriptors"


def _agent(agent: Agent | None) -> Raw | None:
    return None if agent is None else raw_of(agent, "agent", Agent)


def allocate_shared(
    axes: str | Layout,
    *,
    like: Cache | Layout | None = None,
    dtype: object = None,
    tier: str = "system",
    codec: str | None = None,
    budget_bytes: int | None = None,
    device: object = None,
    context: Context | None = None,
    **extents: int,
) -> Cache:
    """As `allocate`, in system or pinned memory that other processes on this machine can import."""
    layout = layout_of(axes, like, dtype, extents)
    context = context_of(context, device, tier, getattr(like, "_gpu", None))
    options = sized(abi.kvf_allocate_options, flags=abi.KVF_ALLOCATE_SHARED)
    set_packing(options, codec, budget_bytes)
    arguments = context._open(), layout._open(), TIERS.code(tier, "tier"), byref(options)
    return Cache._of(create(lib.kvf_cache_free, lib.kvf_cache_allocate, *arguments), context.device)


def export_cache(cache: Cache, *, writable: bool = False, agent: Agent | None = None) -> Export:
    """Describes a cache for another process.

    With no agent, that process is on this machine, and the cache is in device memory or from `allocate_shared`.
    With one it may be anywhere, any memory serves, and the agent keeps that memory until it ends.
    """
    access = abi.KVF_ACCESS_WRITABLE if writable else abi.KVF_ACCESS_READ_ONLY
    arguments = raw_of(cache, "cache", Cache), _agent(agent), access
    refuse_moved(cache._open().anchors)
    return Export._adopt(create(lib.kvf_export_free, lib.kvf_cache_export, *arguments))


def import_cache(
    data: bytes,
    fds: Iterable[int] = (),
    *,
    agent: Agent | None = None,
    device: object = None,
    context: Context | None = None,
) -> Cache:
    """Gives the cache that an `Export`'s `data` and `fds` describe. `fds` stay the caller's.

    With no `device` or `context`, host memory is imported with no GPU, and device memory on the current one.
    """
    given = [i32(fd, f"fds[{index}]") for index, fd in enumerate(items(fds, "fds"))]
    arguments = _agent(agent), *_bytes(data, "data"), (c_int * len(given))(*given), len(given)

    def attempt(chosen: Context) -> Cache:
        return Cache._of(create(lib.kvf_cache_free, lib.kvf_cache_import, chosen._open(), *arguments), chosen.device)

    try:
        return attempt(context_of(context, device, None))
    except NoGpuError:
        if context is not None or device is not None:
            raise
    return attempt(context_of(None, None, "device"))


def notify(cache: Cache, message: bytes, *, after: Transfer | None = None) -> None:
    """Sends a message to the agent that exported a remote cache: at once, or when `after` ends, however it does."""
    transfer = None if after is None else raw_of(after, "after", Transfer)
    call(lib.kvf_cache_notify, raw_of(cache, "cache", Cache), transfer, *_bytes(message, "message"))


class Event(Handle):
    """A point in one process's stream that another's can wait for. Its maker keeps it while others use it.

    Args:
        data: The `data` of another process's event, to open that one. With None, a new event is made.
    """

    __slots__ = ("_gpu",)

    def __init__(self, data: bytes | None = None, *, device: object = None, context: Context | None = None) -> None:
        context = context_of(context, device, "device")
        if data is None:
            self._raw = create(lib.kvf_event_free, lib.kvf_event_create, context._open())
        else:
            self._raw = create(lib.kvf_event_free, lib.kvf_event_import, context._open(), *_bytes(data, "data"))
        self._gpu = context.device or 0

    def _stream(self, stream: Stream) -> int:
        return current_stream(self._gpu, ()) if stream is None else stream_pointer(stream)

    @property
    def data(self) -> bytes:
        """The descriptor to send."""
        return _lent_bytes(lib.kvf_event_bytes, self._open())

    def record(self, stream: Stream = None) -> None:
        """Marks the work now queued on `stream`, by default the current one, replacing any earlier mark."""
        call(lib.kvf_event_record, self._open(), self._stream(stream))

    def wait_stream(self, stream: Stream = None) -> None:
        """Holds later work on `stream` until the latest marked work is done. The host does not wait."""
        call(lib.kvf_event_wait_stream, self._open(), self._stream(stream))

    def _summary(self) -> str:
        return f"on cuda:{self._gpu}"
