"""Seeded checkpoints that are small enough to serve on a CPU."""

import json
import random
import time

import safetensors.torch
import torch
import transformers

PAGE = 16
# Without a GPU, SGLang has only this way to cache a recurrent state.
STATE_OPTIONS = {"page_size": 1, "mamba_radix_cache_strategy": "no_buffer", "max_mamba_cache_size": 64}
_COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_KINDS = {
    "llama": {"model_type": "llama"},
    "window": {
        "model_type": "gemma3_text",
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 2 * PAGE,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    },
    "mla": {
        "model_type": "deepseek_v2",
        "num_key_value_heads": 4,
        "first_k_dense_replace": 4,
        "moe_layer_freq": 1,
        "num_experts_per_tok": 1,
        "q_lora_rank": None,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    },
    "mamba": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention", "mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "mamba_chunk_size": PAGE,
    },
}
# These are never served, so any weights do.
_CONFIGURATIONS = {
    "gated_deltanet": {
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "full_attention_interval": 2,
        "linear_num_key_heads": 4,
        "linear_key_head_dim": 16,
        "linear_num_value_heads": 8,
        "linear_value_head_dim": 32,
    },
    "kda": {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2, 4],
            "num_heads": 8,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
        },
    },
}


def tokens(seed, pages=6):
    """A prompt of whole pages, and three more tokens."""
    generator = random.Random(seed)
    return [generator.randrange(3, _COMMON["vocab_size"]) for _ in range(pages * PAGE + 3)]


def let_files_age():
    """Files that are about as new as a process count as changed while it loaded them."""
    time.sleep(0.1)


def write_checkpoint(folder, kind="llama", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        **_COMMON | _KINDS["llama" if kind in _CONFIGURATIONS else kind], initializer_range=0.08
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if kind in _CONFIGURATIONS:
        (folder / "config.json").write_text(json.dumps(_COMMON | _CONFIGURATIONS[kind]))
    let_files_age()
    return folder


def write_adapter(folder, seed):
    """A LoRA of the Llama's attention, in PEFT's format."""
    torch.manual_seed(seed)
    rank, hidden = 8, _COMMON["hidden_size"]
    widths = {"q_proj": hidden, "k_proj": hidden // 2, "v_proj": hidden // 2}
    weights = {}
    for layer in range(_COMMON["num_hidden_layers"]):
        for module, width in widths.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = torch.randn(rank, hidden).bfloat16() / 8
            weights[f"{name}.lora_B.weight"] = torch.randn(width, rank).bfloat16() / 8
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(widths)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    let_files_age()
    return folder
