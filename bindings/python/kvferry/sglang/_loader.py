"""--load-format kvferry: SGLang's default loader, with a stream in place of its readers of safetensors files."""

import functools
import json
import logging
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadConfig, LoadFormat
from sglang.srt.hf_transformers.mistral_utils import is_mistral_native_checkpoint
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.model_loader import loader, weight_utils

from .._plugins.load_settings import read_load_settings
from .._plugins.loading import Weights, read_weights
from .._plugins.sglang_entry import LOAD_FORMAT
from .._plugins.takeover import is_unused, prefixes_of, reading_in_place_of
from ._server import option

logger = logging.getLogger("kvferry")

_READERS = ["buffered_multi_thread_safetensors_weights_iterator", "safetensors_weights_iterator"]


def is_ours(load_format: object) -> bool:
    return load_format is KvferryLoader or (isinstance(load_format, str) and load_format.lower() == LOAD_FORMAT)


def own_format(model: str, revision: str | None) -> str:
    """The format that SGLang settles on for a checkpoint, when it is given none."""
    return "mistral" if is_mistral_native_checkpoint(model, revision) else "auto"


class KvferryLoader(loader.DefaultModelLoader):
    """Reads a model's safetensors files through a stream. Pass it as `load_format`, or pass the name "kvferry"."""

    def __init__(self, load_config: LoadConfig) -> None:
        self._settings = read_load_settings(load_config.model_loader_extra_config or _settings_of_the_start())
        self._absent_layers: tuple[str, ...] = ()
        # In place, because SGLang later gives the same object to its default loader, to read adapters and embeddings.
        load_config.load_format, load_config.model_loader_extra_config = LoadFormat.AUTO, {}
        super().__init__(load_config)

    def model_quant_config(self, model_config: Any) -> Any:
        return loader.get_model_loader(self.load_config, model_config).model_quant_config(model_config)

    def load_model(self, *, model_config: Any, device_config: Any) -> Any:
        own = loader.get_model_loader(self.load_config, model_config)
        is_quantized_by_modelopt = type(own) is loader.ModelOptModelLoader and model_config._is_already_quantized()
        if type(own) is loader.DefaultModelLoader or is_quantized_by_modelopt:
            return super().load_model(model_config=model_config, device_config=device_config)
        logger.warning("kvferry: SGLang's %s reads the model, since it quantizes it first", type(own).__name__)
        return own.load_model(model_config=model_config, device_config=device_config)

    def _get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Any:
        self._absent_layers = prefixes_of(model, PPMissingLayer)
        return super()._get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: Any, **options: Any) -> Any:
        self.load_config.load_format = LoadFormat(own_format(source.model_or_path, source.revision))
        read = functools.partial(self._read, source)
        with reading_in_place_of(loader, _READERS, read, model=source.model_or_path, logger=logger):
            return super()._get_weights_iterator(source, **options)

    def _read(self, source: Any, files: list[str], *, drop_cache_after_load: bool, **_read_ahead: Any) -> Weights:
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        return read_weights(
            files,
            self._settings,
            logger,
            is_unused=functools.partial(is_unused, source, self._absent_layers),
            after_file=weight_utils._drop_file_cache_after_load if drop_cache_after_load else None,
            show_progress=is_first,
        )


def _settings_of_the_start() -> object:
    """SGLang passes none to the loader of an update from disk."""
    given = option("model_loader_extra_config") if is_ours(option("load_format")) else None
    return (json.loads(given) if isinstance(given, str) and given else given) or {}
