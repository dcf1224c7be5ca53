"""Contexts, the default ones, and what happens to them when the interpreter exits."""

import atexit
import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Callable
from ctypes import byref, c_uint64, c_void_p, cast
from typing import Any

from . import _abi as abi
from ._errors import Error
from ._handles import Handle, Process, create, keep_until
from ._library import fetch, lib, sized, wait
from ._streams import current_device
from ._values import COUNTERS, LOG_LEVELS, ROUTES, integer, refuse, u32, u64

# How long an exiting interpreter lets transfers finish, in all.
EXIT_SECONDS = 5.0

_logs: dict[int, Callable[[str, str], object]] = {}
_log_keys = itertools.count(1)
defaults: dict[int | None, "Context"] = {}
_contexts: "weakref.WeakValueDictionary[int, Context]" = weakref.WeakValueDictionary()
# Transfers with held stages, which would never end by themselves.
held_transfers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _log(key: int, level: int, line: bytes) -> None:
    if log := _logs.get(key):
        log(LOG_LEVELS.name(level), line.decode(errors="replace"))


_log_callback = abi.kvf_log_callback(_log)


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

    __slots__ = ("_log_key", "device")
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
        self._raw, self._log_key = None, next(_log_keys)
        self.device = device_number(device)
        options = sized(
            abi.kvf_context_options,
            staging_bytes=u64(staging_bytes, "staging_bytes"),
            threads=u32(threads, "threads"),
            max_thread_blocks=u32(max_thread_blocks, "max_thread_blocks"),
            log_level=LOG_LEVELS.code(log_level, "log_level"),
        )
        if log is not None:
            if not callable(log):
                raise refuse("log", log, "pass a function that takes a level and a line")
            options.log, options.log_user_data = cast(_log_callback, c_void_p), self._log_key
        ordinal = abi.KVF_NO_DEVICE if self.device is None else self.device
        self._raw = create(lib.kvf_context_free, lib.kvf_context_create, ordinal, byref(options))
        _contexts[self._log_key] = self
        if log is not None:
            _logs[self._log_key] = log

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

    def close(self) -> None:
        """Gives up the context without waiting. Its transfers run to their end; `drain` waits for them."""
        raw, key = self._raw, self._log_key
        self._raw = None
        if raw is None or raw.process is not raw.process.current or raw.process.exiting:
            return
        # Until its transfers end, a stand-in remains for the interpreter's exit to drain.
        _contexts[key] = heir = _Heir._adopt(raw)

        def drained() -> bool:
            idle = bool(lib.kvf_context_drain(raw, 0, None) != abi.KVF_ERROR_TIMEOUT)
            if idle:
                _logs.pop(key, None)
            return idle

        keep_until(drained, heir)

    def __del__(self) -> None:
        self.close()

    def _summary(self) -> str:
        return "with no GPU" if self.device is None else f"on cuda:{self.device}"


class _Heir(Context):
    __slots__ = ()

    def __del__(self) -> None:
        pass


def default_context(device: object = None) -> Context:
    """The context that calls use for a device when they are given none. Each process makes its own, on first use."""
    return context_for(device_number(device))


def context_for(device: int | None) -> Context:
    context = defaults.get(device)
    if context is None or context._raw is None:
        context = defaults[device] = Context(device)
    return context


def _forget() -> None:
    for inherited in (defaults, _contexts, held_transfers):
        inherited.clear()


def _finish() -> None:
    """Lets transfers end while their arrays and log callbacks still exist. After this, nothing is freed."""
    Process.current.exiting = True
    deadline = time.monotonic() + EXIT_SECONDS
    for transfer in list(held_transfers.values()):
        transfer._abandon()
    for context in list(_contexts.values()):
        with contextlib.suppress(Error):
            context.drain(max(deadline - time.monotonic(), 0))


os.register_at_fork(after_in_child=_forget)
atexit.register(_finish)
