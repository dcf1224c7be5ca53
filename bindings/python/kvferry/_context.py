"""Contexts, the default ones, and what happens to them when the interpreter exits."""

import _thread
import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Callable
from ctypes import byref, c_uint64
from typing import Any

from . import _abi as abi
from . import _native as native
from ._errors import Error
from ._handles import Handle, Raw, create
from ._library import fetch, lib, sized, wait
from ._process import Process
from ._snapshot import Snapshot
from ._streams import current_device
from ._values import COUNTERS, LOG_LEVELS, ROUTES, integer, refuse, text, u32, u64

# How long an exiting interpreter lets transfers finish, in all.
EXIT_SECONDS = 5.0

defaults: dict[int | None, "Context"] = {}
# Every context that is open, or closed with transfers in flight, by the id of its handle.
_contexts: dict[int, Raw] = {}
# Transfers with held stages, which would never end by themselves.
held_transfers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
# Stores, which are flushed at exit.
open_stores: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _Log:
    """A context's log function. The library refers to it weakly, since it may be a method of the context's owner."""

    def __init__(self, function: Callable[[str, str], object]) -> None:
        self.function = function

    def lend(self) -> int:
        reference = weakref.ref(self)

        def write(_: object, level: int, line: bytes) -> None:
            if log := reference():
                log.function(LOG_LEVELS.name(level), line.decode(errors="replace"))

        return Process.current.lend(None, abi.kvf_log_callback(write))


def _retire(raw: Raw, _bequest: list[_Log | None]) -> None:
    """Keeps a closed context, and what is left to it, until its transfers have ended."""
    lib.kvf_context_drain(raw, abi.KVF_FOREVER, None)
    _contexts.pop(id(raw), None)


def device_number(device: object, name: str = "device") -> int | None:
    """Reads None, an ordinal, "cpu", "cuda", "cuda:N" or a torch.device."""
    if isinstance(device, int):
        return integer(device, name, 0, 2**31 - 1)
    kind, _, ordinal = ("cpu" if device is None else str(device)).partition(":")
    if kind == "cpu" and not ordinal:
        return None
    if kind == "cuda" and (not ordinal or ordinal.isdecimal()):
        return integer(int(ordinal), name, 0, 2**31 - 1) if ordinal else current_device()
    raise refuse(name, device, "pass 'cpu', 'cuda', 'cuda:N' or a GPU's number")


class Context(Handle):
    """One GPU or none, with its streams, threads, staging and counters.

    Args:
        device: A GPU's number, "cuda:N" or a torch.device. None or "cpu" needs no driver.
        staging_bytes: The most host staging. 0 is the library's default, as for the next two.
        threads: Host threads for each route.
        max_thread_blocks: The most thread blocks in any kernel, which caps a transfer's share of the GPU.
        log: Called on any thread with a level and a line. It must not wait for a transfer.
        log_level: The least important level to log: "error", "warning" or "debug".
    """

    __slots__ = ("_bequest", "_log", "device")
    device: int | None

    def __init__(
        self,
        device: object = None,
        *,
        staging_bytes: int = 0,
        threads: int = 0,
        max_thread_blocks: int = 0,
        log: Callable[[str, str], object] | None = None,
        log_level: str = "warning",
    ) -> None:
        self._raw = None
        self._log: _Log | None = None
        self._bequest: list[_Log | None] = []
        self.device = device_number(device)
        options = sized(
            abi.kvf_context_options,
            staging_bytes=u64(staging_bytes, "staging_bytes"),
            threads=u32(threads, "threads"),
            max_thread_blocks=u32(max_thread_blocks, "max_thread_blocks"),
            log_level=LOG_LEVELS.code(log_level, "log_level"),
        )
        loan = 0
        if log is not None:
            if not callable(log):
                raise refuse("log", log, "pass a function that takes a level and a line")
            self._log = _Log(log)
            loan = self._log.lend()
            options.log, options.log_release, options.log_user_data = native.LOG, native.RELEASE, loan
        ordinal = abi.KVF_NO_DEVICE if self.device is None else self.device
        self._raw = raw = create(lib.kvf_context_free, lib.kvf_context_create, ordinal, byref(options), loan=loan)
        _contexts[id(raw)] = raw

    def drain(self, timeout: float | None = None) -> None:
        """Waits until no transfer of this context is in flight, or raises TimeoutError after `timeout` seconds."""
        wait(lib.kvf_context_drain, self._open(), timeout=timeout)

    def counter(self, name: str, route: str | None = None) -> int:
        """Reads one counter, such as "bytes" or "failures", for one route or over all."""
        codes = COUNTERS.code(name, "name"), ROUTES.optional(route, "route")
        return int(fetch(c_uint64, lib.kvf_context_counter, self._open(), *codes))

    def counters(self) -> dict[str, int]:
        """Reads every counter, over all routes."""
        return {name: self.counter(name) for name in COUNTERS.codes}

    def snapshot(self, name: str = "") -> Snapshot:
        """Reads every figure, by route and direction. `name` tells this context from others in `prometheus_text`."""
        raw = create(lib.kvf_snapshot_free, lib.kvf_context_snapshot, self._open(), text(name, "name"))
        snapshot = Snapshot._adopt(raw)
        snapshot.name = name
        return snapshot

    def close(self) -> None:
        """Gives up the context without waiting. Its transfers run to their end; `drain` waits for them."""
        raw, self._raw = self._raw, None
        if raw is None or raw.process is not raw.process.current or raw.process.exiting:
            return
        if lib.kvf_context_drain(raw, 0, None) != abi.KVF_ERROR_TIMEOUT:
            _contexts.pop(id(raw), None)
            return
        # With no thread to be had, it stays until the exit.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(_retire, (raw, self._bequest))

    def __del__(self) -> None:
        self.close()
        # No sooner, since the log may keep a transfer's handle alive, and so keep its held stages from ever ending.
        self._bequest.append(self._log)

    def _summary(self) -> str:
        return "with no GPU" if self.device is None else f"on cuda:{self.device}"


def default_context(device: object = None) -> Context:
    """The context that calls use for a device when they are given none. Each process makes its own, on first use."""
    return context_for(device_number(device))


def context_for(device: int | None) -> Context:
    context = defaults.get(device)
    if context is None or context._raw is None:
        context = defaults[device] = Context(device)
    return context


def _forget() -> None:
    for inherited in (defaults, _contexts, held_transfers, open_stores):
        inherited.clear()


def _finish() -> None:
    """Lets transfers end while their arrays and log callbacks still exist, and flushes. Nothing is freed later."""
    Process.current.exiting = True
    deadline = time.monotonic() + EXIT_SECONDS
    for transfer in list(held_transfers.values()):
        transfer._abandon()
    for raw in list(_contexts.values()):
        with contextlib.suppress(Error):
            wait(lib.kvf_context_drain, raw, timeout=max(deadline - time.monotonic(), 0))
    for store in list(open_stores.values()):
        store._flush_at_exit()


os.register_at_fork(after_in_child=_forget)
atexit.register(_finish)
