"""Notices, on one rank, that the weights are no longer those that the identity stands for.

vLLM tells a connector nothing of an update. So this counts the calls that load weights, and also looks at the weights
themselves, for those who write into a tensor: at a sample before each load and save, and at all of them at a reset.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig

_UPDATE_METHODS = ("reload_weights", "update_weights", "finish_weight_update")
_SAMPLED_BYTES = 256
# PyTorch gathers all samples in a few kernels only if each tensor can be indexed with 32 bits.
_PIECE_BYTES = 1 << 30


class _Look(NamedTuple):
    """A check whose sample may still be on its way from the GPU."""

    number: int
    updates: int
    sample: torch.Tensor
    arrived: torch.Event | None


class WeightsWatch:
    """Gives the weights a version, which grows whenever a check finds them changed."""

    def __init__(self, config: VllmConfig, worker: Any, models: list[torch.nn.Module]) -> None:
        self._config, self._models, self._device = config, models, worker.device
        self._version = self._updates = 0
        self._tensors: list[torch.Tensor] = []
        self._pointers: list[int] = []
        self._samples: list[torch.Tensor] = []
        self._looks: deque[_Look] = deque()
        for owner, name in [
            *((worker, name) for name in _UPDATE_METHODS),
            *((each, "load_weights") for each in models),
        ]:
            if hasattr(owner, name):
                setattr(owner, name, self._counted(getattr(owner, name)))
        self._last = self._look(0)
        self._sums = self._sum_all()

    def start_check(self, number: int) -> None:
        """It sees every write that is queued on the current stream by now."""
        self._looks.append(self._look(number))

    def finished_checks(self, wait: bool = False) -> dict[int, int]:
        """The version that each check found, by its number."""
        versions = {}
        while self._looks and (wait or self._looks[0].arrived is None or self._looks[0].arrived.query()):
            look = self._looks.popleft()
            if look.arrived is not None:
                look.arrived.synchronize()
            if look.updates != self._last.updates or not torch.equal(look.sample, self._last.sample):
                self._version += 1
                self._sums = self._sum_all()
            self._last, versions[look.number] = look, self._version
        return versions

    def check_every_byte(self) -> int:
        """Gives the version. Call `finished_checks` with `wait` first."""
        self._tensors = []
        self.start_check(0)
        self.finished_checks(wait=True)
        if (sums := self._sum_all()) != self._sums:
            self._version, self._sums = self._version + 1, sums
        return self._version

    def _counted(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def update(*arguments: Any, **options: Any) -> Any:
            self._updates += 1
            # The update may replace tensors, whose memory these would keep.
            self._tensors, self._samples = [], []
            return method(*arguments, **options)

        return update

    def _look(self, number: int) -> _Look:
        if not self._tensors or [tensor.data_ptr() for tensor in self._tensors] != self._pointers:
            self._tensors = list(self._weights())
            self._pointers = [tensor.data_ptr() for tensor in self._tensors]
            # An odd step comes to every byte of a value in turn.
            self._samples = [piece[:: len(piece) // _SAMPLED_BYTES | 1] for piece in self._pieces()]
        sample = torch.cat(self._samples).to("cpu", non_blocking=True) if self._samples else torch.empty(0)
        arrived = None if self._device.type == "cpu" else torch.accelerator.current_stream().record_event()
        return _Look(number, self._updates, sample, arrived)

    def _sum_all(self) -> list[int]:
        words = [piece.view(torch.int32) if _is_words(piece) else piece for piece in self._pieces()]
        sums = [piece.sum(dtype=torch.int32) for piece in words]
        return list(torch.stack(sums).tolist()) if sums else []

    def _pieces(self) -> list[torch.Tensor]:
        return [piece for tensor in self._tensors for piece in _bytes_of(tensor).split(_PIECE_BYTES)]

    def _weights(self) -> Iterator[torch.Tensor]:
        """The parameters and the cache's scales, but for those that vLLM itself moves around."""
        if self._config.offload_config.prefetch.offload_group_size > 0:
            return
        moves_experts = self._config.parallel_config.enable_eplb
        for model in self._models:
            scales = [(name, each) for name, each in model.named_buffers() if name.endswith(("_k_scale", "_v_scale"))]
            for name, tensor in [*model.named_parameters(), *scales]:
                is_readable = type(tensor.data) is torch.Tensor and tensor.device.type == self._device.type
                if is_readable and tensor.numel() > 0 and not (moves_experts and "experts" in name):
                    yield tensor


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of the memory, without a copy. Of a tensor with gaps, its first stretch."""
    dense = tensor.data.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    while not dense.is_contiguous():
        dense = dense[0]
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _is_words(piece: torch.Tensor) -> bool:
    return bool(len(piece) % 4 == 0 and piece.storage_offset() % 4 == 0)
