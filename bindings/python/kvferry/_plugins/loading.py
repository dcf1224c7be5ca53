"""Gives an engine the tensors of its safetensors files, as its own loader would, but from a stream.

An engine's own loader gives views of mapped files, which cost nothing until they are touched. Some models count on
that: they pass over most of a checkpoint, keep all of it in a list, or have a table that is larger than the GPU. Such
tensors still come as views of the file.
"""

import contextlib
import itertools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import safetensors
import torch
from tqdm import tqdm

from .._checkpoint import Checkpoint, StoredTensor
from .._context import Context
from .._errors import InvalidArgumentError, OutOfMemoryError
from .._stream_checkpoint import stream
from .._tensor_stream import TensorStream
from .load_settings import LoadSettings

Weights = Iterator[tuple[str, torch.Tensor]]
NameTest = Callable[[str], bool]

# The engine may keep this many windows, and one tensor may be as large. By default that fits any usual embedding.
_LIMIT_IN_WINDOWS = 4
# At the worst, the GPU has the window, what the engine keeps, the last tensor, and the next one twice.
_LIMITS_IN_FREE_MEMORY = 5
# As in the engines' own bars, each state is a line, since the ranks share a log.
_BAR_FORMAT = "{desc}: {percentage:3.0f}% Completed | {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]\n"


class _Module(NamedTuple):
    """Neighbours such as a weight and its scale. A model may combine them, so they come in the same memory."""

    tensors: list[StoredTensor]
    is_streamed: bool


class _Shard(NamedTuple):
    path: str
    stored_names: list[str]
    modules: list[_Module]


def _never(_name: str) -> bool:
    return False


def read_weights(
    files: Sequence[str],
    settings: LoadSettings,
    logger: logging.Logger,
    *,
    is_skipped: NameTest = _never,
    is_unused: NameTest = _never,
    after_file: Callable[[str], object] | None = None,
    show_progress: bool = False,
) -> Weights:
    """Yields the files in turn, and each one's tensors by name. A name that several files have comes from each.

    Args:
        is_skipped: Whether to leave a tensor out.
        is_unused: Whether the model will probably pass over a tensor. That comes as a view of the file.
        after_file: Called with each file once all its tensors have been taken.
    """
    with contextlib.closing(_Reader(settings, logger)) as reader:
        shards = [_plan(path, reader.limit, is_skipped, is_unused) for path in files]
        title = "Loading safetensors checkpoint shards with kvferry"
        with tqdm(total=len(shards), desc=title, disable=not show_progress, bar_format=_BAR_FORMAT) as bar:
            for run in _runs_without_repeats(shards):
                reader.start(run)
                for shard in run:
                    yield from reader.read(shard)
                    if after_file is not None:
                        after_file(shard.path)
                    bar.update()
        reader.log_summary()


def _plan(path: str, limit: int, is_skipped: NameTest, is_unused: NameTest) -> _Shard:
    with Checkpoint(path) as checkpoint:
        names = sorted(checkpoint)
        tensors = [checkpoint[name] for name in names if not is_skipped(name)]
    modules = []
    for _, group in itertools.groupby(tensors, key=lambda tensor: tensor.name.rpartition(".")[0] or tensor.name):
        members = list(group)
        is_used = not all(is_unused(tensor.name) for tensor in members)
        modules.append(_Module(members, is_used and max(tensor.nbytes for tensor in members) <= limit))
    return _Shard(path, names, modules)


def _runs_without_repeats(shards: list[_Shard]) -> Iterator[list[_Shard]]:
    """A stream takes each name once. Unless a shard has a stale copy, all are one run."""
    run: list[_Shard] = []
    seen: set[str] = set()
    for shard in shards:
        if not seen.isdisjoint(shard.stored_names):
            yield run
            run, seen = [], set()
        run.append(shard)
        seen.update(shard.stored_names)
    yield run


class _Kept:
    """Counts the bytes of the given tensors that are still in use, also through views.

    The last one does not count, since any loop still holds it when it asks for the next.
    """

    def __init__(self) -> None:
        self._bytes = self._last_bytes = 0
        # Any thread may let go of a tensor.
        self._released: deque[int] = deque()

    def add(self, tensor: torch.Tensor) -> None:
        self._bytes += tensor.nbytes
        self._last_bytes = tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), self._released.append, tensor.nbytes)

    def bytes(self) -> int:
        while self._released:
            self._bytes -= self._released.popleft()
        return self._bytes - self._last_bytes


class _Reader:
    """Takes tensors from one stream at a time until memory runs short, and from the mapped files after that."""

    def __init__(self, settings: LoadSettings, logger: logging.Logger) -> None:
        self._logger, self._page_cache = logger, settings.page_cache
        self._device = _device_of(settings)
        self.limit = _LIMIT_IN_WINDOWS * settings.window_bytes
        if self._device == "cuda":
            self.limit = min(self.limit, torch.cuda.mem_get_info()[0] // _LIMITS_IN_FREE_MEMORY)
        self._window_bytes = min(settings.window_bytes, self.limit)
        # One of its own, so that no thread or staging outlasts the load.
        self._context = Context(None if self._device == "cpu" else torch.cuda.current_device())
        self._stream: TensorStream | None = None
        self._has_given_up = False
        self._kept = _Kept()
        self._streamed_bytes = self._mapped_bytes = 0

    def start(self, run: list[_Shard]) -> None:
        self._close_stream()
        modules = [module for shard in run for module in shard.modules if module.is_streamed]
        if self._has_given_up or not modules:
            return
        try:
            self._stream = stream(
                [shard.path for shard in run],
                names=[tensor.name for module in modules for tensor in module.tensors],
                keep_order=True,
                device=self._context.device if self._device == "cuda" else "cpu",
                tier="pinned" if self._device == "pinned" else None,
                window_bytes=self._window_bytes,
                bypass_page_cache=self._page_cache == "bypass",
                release_page_cache=self._page_cache == "release",
                context=self._context,
            )
        except OutOfMemoryError as error:
            self._give_up(str(error))

    def read(self, shard: _Shard) -> Weights:
        mapped: Any = None
        for module in shard.modules:
            if self._stream is not None and self._kept.bytes() > self.limit:
                self._give_up(f"the model keeps {self._kept.bytes() / 2**30:.2f} GiB of the tensors that it was given")
            for stored in module.tensors:
                tensor = self._take() if module.is_streamed else None
                if tensor is None:
                    mapped = mapped or safetensors.safe_open(shard.path, framework="pt")
                    tensor = mapped.get_tensor(stored.name)
                    self._mapped_bytes += stored.nbytes
                yield stored.name, tensor

    def _take(self) -> torch.Tensor | None:
        if self._stream is None:
            return None
        try:
            tensor = torch.from_dlpack(next(self._stream)[1])
            if self._device == "cuda":
                # A model may make it a parameter, and an engine's sleep and accounts cover only PyTorch's memory.
                tensor = tensor.clone()
        except (OutOfMemoryError, torch.OutOfMemoryError) as error:
            self._give_up(str(error))
            return None
        self._kept.add(tensor)
        self._streamed_bytes += tensor.nbytes
        return tensor

    def _give_up(self, reason: str) -> None:
        self._logger.warning("kvferry: the remaining tensors come from mapped files, as by default: %s", reason)
        self._has_given_up = True
        self._close_stream()

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def log_summary(self) -> None:
        mapped = f", and mapped {self._mapped_bytes:,} from the files" if self._mapped_bytes else ""
        self._logger.info(f"kvferry: streamed {self._streamed_bytes:,} bytes to {self._device}{mapped}")

    def close(self) -> None:
        self._close_stream()
        self._context.close()


def _device_of(settings: LoadSettings) -> str:
    # An engine on a GPU has started CUDA by now. On AMD's, PyTorch has the same functions, but no version of CUDA.
    is_on_gpu = torch.cuda.is_initialized() and torch.version.cuda is not None
    if settings.device == "auto":
        return "cuda" if is_on_gpu else "cpu"
    if settings.device != "cpu" and not is_on_gpu:
        raise InvalidArgumentError(
            f'--model-loader-extra-config: "device" is {settings.device!r}, but the engine runs on no NVIDIA GPU; '
            f'write "cpu", or leave it out'
        )
    return settings.device
