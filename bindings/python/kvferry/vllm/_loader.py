"""--load-format kvferry: vLLM's default loader, with a stream in place of its reader of safetensors files."""

import dataclasses
import functools
import os
import re
from typing import Any

import torch
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader import default_loader, weight_utils
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from .._plugins.load_settings import read_load_settings
from .._plugins.loading import Weights, read_weights
from .._plugins.takeover import is_unused, prefixes_of, reading_in_place_of
from ._engine import logger

_ENGINE_KEYS = ("enable_weights_track",)
# Options of vLLM's reader that a stream makes needless.
_READ_AHEAD_OPTIONS = {"safetensors_prefetch_num_threads", "safetensors_prefetch_block_size"}


class KvferryLoader(default_loader.DefaultModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        given = load_config.model_loader_extra_config
        self._settings = read_load_settings(given, engine_keys=_ENGINE_KEYS)
        self._given_config = load_config
        self._absent_layers: tuple[str, ...] = ()
        extra = {key: given[key] for key in _ENGINE_KEYS if key in given}
        super().__init__(dataclasses.replace(load_config, load_format="auto", model_loader_extra_config=extra))

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        # vLLM notes a checkpoint of torchao's in the configuration, where the loader of a reload must find it.
        self._given_config.safetensors_load_strategy = self.load_config.safetensors_load_strategy

    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> Any:
        from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

        self._absent_layers = prefixes_of(model, PPMissingLayer, StageMissingLayer)
        return super().get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: Any) -> Any:
        read = functools.partial(self._read, source)
        names = ["safetensors_weights_iterator"]
        with reading_in_place_of(default_loader, names, read, model=source.model_or_path, logger=logger):
            return super()._get_weights_iterator(source)

    def _read(self, source: Any, files: list[str], use_tqdm: bool, strategy: str | None, **options: Any) -> Weights:
        unknown = options.keys() - {"local_expert_ids", "shuffle_safetensors_files"} - _READ_AHEAD_OPTIONS
        if strategy == "torchao" or unknown:
            reason = f"kvferry does not know the options {sorted(unknown)}" if unknown else "its tensors are torchao's"
            logger.warning("kvferry: vLLM's own loader reads %r, since %s", source.model_or_path, reason)
            own: Weights = weight_utils.safetensors_weights_iterator(files, use_tqdm, strategy, **options)
            return own

        is_shuffled = options.get("shuffle_safetensors_files")
        return read_weights(
            weight_utils._shuffle_files(files) if is_shuffled else sorted(files, key=_by_numbers),
            self._settings,
            logger,
            is_skipped=lambda name: should_skip_weight(name, options.get("local_expert_ids")),
            is_unused=functools.partial(is_unused, source, self._absent_layers),
            show_progress=weight_utils.enable_tqdm(use_tqdm),
        )


def _by_numbers(path: str) -> list[int | str]:
    """vLLM's order of files, in which the last copy of a tensor wins: shard 9 comes before shard 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", os.path.basename(path))]
