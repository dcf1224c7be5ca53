"""The identity of an engine's blocks: its weights, and every option that changes what it computes from them."""

import hashlib
import json
import time
from typing import Any

import vllm
from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from .._plugins.weights import UnknownWeights, find_checkpoint, fresh_identity, weights_identity
from ._engine import logger

# By the attribute of vLLM's configuration that holds them.
_OPTIONS = {
    "cache_config": (
        "cache_dtype",
        "kv_cache_dtype_skip_layers",
        "kv_sharing_fast_prefill",
        "mamba_cache_dtype",
        "mamba_ssm_cache_dtype",
        "sliding_window",
        "swa_bounded_replay",
    ),
    "attention_config": ("indexer_kv_dtype", "use_non_causal"),
    "load_config": ("ignore_patterns",),
}
_MODEL_OPTIONS = (
    "code_revision",
    "convert_type",
    "disable_sliding_window",
    "dtype",
    "model_class_overrides",
    "model_impl",
    "quantization",
    "quantization_config",
)
_MEDIA_OPTIONS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_encoder_fp8_scale_path",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)
_LORA_OPTIONS = (
    "enable_embedding_modules",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
    "enable_tower_connector_lora",
    "lora_dtype",
    "target_modules",
)

# These read the same files of a checkpoint. The others in the second set read other files of it.
_SAFETENSORS_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "kvferry", "runai_streamer"}
_FILE_FORMATS = _SAFETENSORS_FORMATS | {"mistral", "pt", "runai_streamer_sharded", "sharded_state"}
# Where a configuration came from, which a copy of the checkpoint changes.
_ORIGINS = {"_commit_hash", "_name_or_path", "name_or_path", "transformers_version"}
# These kinds of RoPE choose their frequencies by the longest sequence that the engine takes.
_ROPES_BY_LENGTH = ("longrope", "su", "dynamic")
_VARIABLES = (
    "VLLM_BATCH_INVARIANT",
    "VLLM_FP8_MOE_REQUANT",
    "VLLM_FP8_MOE_REQUANT_ACT",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG",
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG",
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
)


def options_of(config: VllmConfig) -> str:
    """Take them from a worker: models change their configuration as they are built, in that process alone."""
    options: dict[str, Any] = {part: _pick(getattr(config, part), names) for part, names in _OPTIONS.items()}
    options["models"] = [_model_options(model, load) for model, load in _models_of(config)]
    options["vllm"] = [vllm.__version__, _pick(envs, _VARIABLES), config.additional_config]
    return _as_json(options)


def lora_options_of(config: VllmConfig) -> str:
    """They change only the blocks of requests that have an adapter."""
    return _as_json(_pick(config.lora_config, _LORA_OPTIONS))


def identity_of(config: VllmConfig, options: str, store_folder: str) -> str:
    # vLLM names a configuration by the nanosecond at which it was made, which is before any weights are read. Under
    # data parallelism, a rank may follow.
    loaded_since = int(config.instance_id.partition("_")[0]) / 1e9
    began = time.monotonic()
    try:
        weights = [_weights_of(model, load, store_folder, loaded_since) for model, load in _models_of(config)]
    except UnknownWeights as reason:
        logger.warning("kvferry: no other engine, and no restart, will hit this one's blocks: %s", reason)
        return new_identity(config)
    logger.info("kvferry: identified the weights in %.1f s", time.monotonic() - began)
    return _named(config, hashlib.sha256(_as_json([weights, options]).encode()).hexdigest())


def new_identity(config: VllmConfig) -> str:
    """One that no stored block has."""
    return _named(config, fresh_identity())


def _named(config: VllmConfig, digest: str) -> str:
    return f"vLLM {digest[:32]} {config.model_config.architecture}"


def _models_of(config: VllmConfig) -> list[tuple[ModelConfig, LoadConfig]]:
    """A draft model's layers are in the cache too."""
    models, speculation = [(config.model_config, config.load_config)], config.speculative_config
    if speculation is not None and speculation.draft_model_config not in (None, config.model_config):
        models.append((speculation.draft_model_config, speculation.draft_load_config or config.load_config))
    return models


def _weights_of(model: ModelConfig, load: LoadConfig, store_folder: str, loaded_since: float) -> str:
    if load.load_format not in _FILE_FORMATS:
        raise UnknownWeights(f"--load-format {load.load_format!r} does not say which files hold the weights")
    revision = getattr(model.revision, "resolved", model.revision)
    location = find_checkpoint(model.model_weights or model.model, revision=revision, download_dir=load.download_dir)
    return weights_identity(location, store_folder, loaded_since=loaded_since)


def _model_options(model: ModelConfig, load: LoadConfig) -> dict[str, Any]:
    options = _pick(model, _MODEL_OPTIONS) | _pick(model.multimodal_config, _MEDIA_OPTIONS)
    options["hf_config"] = _without_origins(model.hf_config.to_dict())
    if _has_rope_by_length(options["hf_config"]):
        options["max_model_len"] = model.max_model_len
    if load.load_format not in _SAFETENSORS_FORMATS:
        options["load"] = [load.load_format, load.model_loader_extra_config]
    return options


def _has_rope_by_length(value: Any, is_rope: bool = False) -> bool:
    """RoPE's parameters may lie in a part's configuration, and be given for each kind of layer."""
    if not isinstance(value, dict):
        return is_rope and value in _ROPES_BY_LENGTH
    return any(_has_rope_by_length(each, is_rope or "rope" in key) for key, each in value.items())


def _pick(part: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {} if part is None else {name: getattr(part, name) for name in names}


def _without_origins(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _without_origins(each) for key, each in value.items() if key not in _ORIGINS}


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=repr)
