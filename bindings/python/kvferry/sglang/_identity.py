"""Derives the identity of a server's cache: its weights' contents, and every option that changes what they compute."""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import sglang

from .._plugins.weights import UnknownWeights, find_checkpoint, process_start_time, weights_identity
from ._loader import is_ours, own_format
from ._server import option

# In doubt an option is listed, since that costs only a miss. Those that divide the cache among ranks, size it or lay it
# out in host memory are not.
OPTIONS = (
    # The model
    "context_length",
    "dllm_algorithm",
    "dllm_algorithm_config",
    "dtype",
    "forward_hooks",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "is_embedding",
    "json_model_override_args",
    "load_format",
    "model_config_parser",
    "model_impl",
    "model_loader_extra_config",
    "training_free_loop",
    "trust_remote_code",
    # Quantization and precision
    "enable_deterministic_inference",
    "enable_quant_communications",
    "enable_tf32_matmul",
    "enable_w4a4_mxfp4_megamoe",
    "flashinfer_mxfp4_moe_precision",
    "kt_max_deferred_experts_per_token",
    "kt_method",
    "kt_num_gpu_experts",
    "modelopt_quant",
    "quantization",
    "quantize_and_serve",
    "rl_on_policy_target",
    "rl_quant_profile",
    # The cache's format, and the kernels that write it
    "attention_backend",
    "c128_page_size",
    "cp_kv_layout",
    "cp_strategy",
    "decode_attention_backend",
    "device",
    "disable_hybrid_swa_memory",
    "dsa_decode_backend",
    "dsa_prefill_backend",
    "dsv4_attn_backend",
    "enable_cp_decode_attn_tp",
    "enable_cp_tp_group_sharing",
    "enable_decoder_swa_bounded_replay",
    "enable_deepseek_v4_fp4_indexer",
    "enable_dsa_cache_layer_split",
    "enable_dsa_fp4_indexer",
    "enable_encoder_swa_bounded_replay",
    "enable_flashindexer",
    "enable_fp4_indexer",
    "enable_int8_mamba_checkpoint",
    "enable_mis",
    "indexer_kv_cache_dtype",
    "kv_cache_dtype",
    "linear_attn_backend",
    "linear_attn_decode_backend",
    "linear_attn_prefill_backend",
    "mamba_backend",
    "mamba_ssm_dtype",
    "page_size",
    "prefill_attention_backend",
    "prefill_kv_cache_dequant_dtype",
    "qsa_indexer_dtype",
    # Images and adapters
    "enable_multimodal",
    "enable_precise_embedding_interpolation",
    "experts_shared_outer_loras",
    "lora_target_modules",
    "mm_process_config",
    # A draft model, whose cache is stored beside the target's
    "enable_multi_layer_eagle",
    "speculative_algorithm",
    "speculative_draft_attention_backend",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_model_quantization",
    "speculative_draft_sink_size",
    "speculative_draft_window_size",
)

# Options that name a file or a folder whose contents count.
PATH_OPTIONS = (
    "decrypted_config_file",
    "decrypted_draft_config_file",
    "kt_weight_path",
    "modelopt_checkpoint_restore_path",
    "quantization_param_path",
    "uno_lora_path",
)

# SGLang has hundreds of variables, so these go by the words in their names.
_VARIABLES = re.compile(
    r"SGLANG_.*(DSA|DSV4|EXTERNAL_M|FP4|FP8|INDEXER|INT4|INT8|KV|MAMBA|MLA|PP_LAYER_PARTITION|QUANT|ROPE).*"
)

# The loaders that read the checkpoint's files, and nothing else.
_FILE_LOADERS = (
    "auto",
    "bitsandbytes",
    "fastsafetensors",
    "gguf",
    "instanttensor",
    "layered",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
    "sharded_state",
)


def derive_identity(store_folder: str) -> str:
    """A hash that is the same for any server whose cache is interchangeable with this one's.

    Raises:
        UnknownWeights: There is no telling which weights the server has.
    """
    facts = {
        "version": sglang.__version__,
        "options": _options(),
        "variables": {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)},
        "files": {
            name: weights_identity(location, store_folder, loaded_since=process_start_time())
            for name, location in _locations().items()
        },
        "config": _config_beside_downloads(),
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _options() -> dict[str, Any]:
    options = {name: _plain(option(name)) for name in OPTIONS}
    # Whatever its settings, kvferry's loader gives the weights that SGLang's default does.
    if is_ours(options["load_format"]):
        options["load_format"] = own_format(option("model_path"), option("revision"))
        options["model_loader_extra_config"] = "{}"
    return options


def _plain(value: Any) -> Any:
    """The order of a set differs between processes."""
    return sorted(value) if isinstance(value, set | frozenset) else value


def _locations() -> dict[str, str]:
    """All the files and folders that the server has loaded."""
    if option("weight_cache_mode") != "off":
        raise UnknownWeights("--weight-cache-mode takes them from another process")
    locations = {name: option(name) for name in PATH_OPTIONS if option(name)}
    locations["model"] = _checkpoint(option("model_path"), option("revision"), option("load_format"))
    if draft := option("speculative_draft_model_path"):
        loader = option("speculative_draft_load_format") or option("load_format")
        locations["draft"] = _checkpoint(draft, option("speculative_draft_model_revision"), loader)
    # A page's hash covers its adapter's id. That is random for one loaded later, but for these it is made from the
    # name and the path alone.
    for adapter in option("lora_paths") or ():
        locations[f"adapter {adapter.lora_name}"] = _checkpoint(adapter.lora_path, None, "auto")
    return locations


def _checkpoint(model: str, revision: str | None, loader: str) -> str:
    if loader not in _FILE_LOADERS and not is_ours(loader):
        raise UnknownWeights(f"the load format {loader!r} does not take them from a checkpoint's files")
    with contextlib.suppress(UnknownWeights):
        return find_checkpoint(model, revision=revision, download_dir=option("download_dir"))
    # SGLang downloads nothing to --download-dir that the hub's default cache has already.
    return find_checkpoint(model, revision=revision, download_dir=None)


def _config_beside_downloads() -> str | None:
    """With --download-dir, the weights go there, but the configuration is read from the hub's default cache."""
    if option("download_dir") is None or os.path.exists(option("model_path")):
        return None
    folder = find_checkpoint(option("model_path"), revision=option("revision"), download_dir=None)
    try:
        return hashlib.sha256(Path(folder, "config.json").read_bytes()).hexdigest()
    except OSError as error:
        raise UnknownWeights(f"the model's configuration cannot be read: {error}") from error
