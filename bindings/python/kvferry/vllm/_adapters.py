"""LoRA adapters. vLLM's hashes have an adapter's name and path, and the store's keys add its contents.

The scheduler hashes the files that are at the path. A worker may have read others there, earlier or later, so it notes
the files' stamps as it loads, and takes no job that was planned with other stamps.
"""

import hashlib
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from .._plugins.checkpoint import checkpoint_files
from .._plugins.digests import stamp_of
from .._plugins.settings import Settings
from .._plugins.weights import UnknownWeights, find_checkpoint, weights_identity
from ._engine import logger

_Stamps = tuple[tuple[str, tuple[int, ...]], ...]
_SUFFIX_BYTES = 16


@dataclass(frozen=True)
class Adapter:
    """What a request's blocks depend on beside the model: vLLM's number for it, its files, and the end of its keys."""

    number: int
    stamps: _Stamps
    key_suffix: bytes


NO_ADAPTER = Adapter(0, (), b"")


def _location_of(lora: LoRARequest) -> str:
    return find_checkpoint(os.path.expanduser(lora.lora_path), revision=None, download_dir=None)


def _stamps_of(lora: LoRARequest) -> _Stamps | None:
    """None if the adapter is not known by its files, as is one that comes as tensors."""
    if type(lora) is not LoRARequest:
        return None
    try:
        files = checkpoint_files(_location_of(lora))
        return tuple((name, stamp_of(os.stat(path))) for name, path in sorted(files.items()))
    except (OSError, UnknownWeights):
        return None


class LoadedAdapters:
    """On a worker: the files that each adapter was last loaded from."""

    def __init__(self, lora_manager: Any) -> None:
        self._stamps: dict[int, _Stamps | None] = {}
        if lora_manager is not None:
            self._load = lora_manager._load_adapter
            lora_manager._load_adapter = self._load_and_note

    def agrees_with(self, adapter: Adapter) -> bool:
        """One that is not loaded yet is about to be, from the files that the scheduler has just seen."""
        return self._stamps.get(adapter.number, adapter.stamps) == adapter.stamps

    def _load_and_note(self, lora: LoRARequest) -> Any:
        before = _stamps_of(lora)
        loaded = self._load(lora)
        self._stamps[lora.lora_int_id] = before if before == _stamps_of(lora) else None
        return loaded


class RequestAdapters:
    """On the scheduler: each request's adapter, which a thread identifies."""

    def __init__(self, settings: Settings, options: str) -> None:
        self._settings, self._options = settings, options
        self._thread = ThreadPoolExecutor(1, "kvferry-adapters")
        self._pending: dict[str, tuple[Future[Adapter | None], float]] = {}
        self._known: dict[str, Adapter | None] = {}
        # The thread's: by path, the last files that it hashed.
        self._hashed: dict[str, tuple[_Stamps, bytes]] = {}
        # By path, what blocks in the engine's own prefix cache were computed with. None if it was not one adapter.
        self._in_prefix_cache: dict[str, bytes | None] = {}

    def start(self, request: Request) -> None:
        if request.lora_request is not None:
            future = self._thread.submit(self._identify, request.lora_request)
            self._pending[request.request_id] = future, time.monotonic() + self._settings.timeout

    def is_pending(self, request: Request) -> bool:
        if request.request_id not in self._pending:
            return False
        future, deadline = self._pending[request.request_id]
        if not future.done() and time.monotonic() < deadline:
            return True
        self._known[request.request_id] = future.result() if future.done() else None
        del self._pending[request.request_id]
        future.cancel()
        return False

    def of(self, request: Request) -> Adapter | None:
        """None if the request cannot use the store."""
        return NO_ADAPTER if request.lora_request is None else self._known.get(request.request_id)

    def note_running(self, request: Request) -> None:
        if request.lora_request is not None:
            adapter, path = self.of(request), request.lora_request.lora_path
            suffix = None if adapter is None else adapter.key_suffix
            if suffix is None or self._in_prefix_cache.setdefault(path, suffix) != suffix:
                self.note_mixed(request)

    def note_mixed(self, request: Request) -> None:
        """The request's blocks in the engine's own cache may not be those of the files at its adapter's path."""
        if request.lora_request is not None:
            path = request.lora_request.lora_path
            self._in_prefix_cache[path] = None
            logger.warning_once("kvferry: no blocks are saved for adapter %r until the prefix cache is reset", path)

    def may_save(self, request: Request) -> bool:
        """vLLM's own cache mistakes two adapters at one path for each other, and that must not reach the store."""
        lora = request.lora_request
        return lora is None or self._in_prefix_cache.get(lora.lora_path) is not None

    def note_reset(self) -> None:
        self._in_prefix_cache.clear()

    def forget(self, request: Request) -> None:
        self._known.pop(request.request_id, None)
        if pending := self._pending.pop(request.request_id, None):
            pending[0].cancel()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _identify(self, lora: LoRARequest) -> Adapter | None:
        try:
            stamps = _stamps_of(lora)
            if stamps is None:
                raise UnknownWeights("its files cannot be found")
            hashed, suffix = self._hashed.get(lora.lora_path, (None, b""))
            if stamps != hashed:
                contents = weights_identity(_location_of(lora), self._settings.path, loaded_since=time.time())
                if _stamps_of(lora) != stamps:
                    raise UnknownWeights("its files are being changed")
                suffix = hashlib.sha256((contents + self._options).encode()).digest()[:_SUFFIX_BYTES]
                self._hashed[lora.lora_path] = stamps, suffix
        except UnknownWeights as reason:
            logger.warning_once("kvferry: a request for adapter %r cannot use the store: %s", lora.name, str(reason))
            return None
        return Adapter(lora.lora_int_id, stamps, suffix)
