"""Tiny models with seeded weights, saved as real checkpoints."""

import random

import torch
import transformers

VOCABULARY = 256
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
WINDOW = 40
SLIDING = {"head_dim": 32, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}

# Each model's type in `transformers`, and how its configuration differs from SHAPE.
MODELS = {
    "llama": ("llama", {}),
    "one_kv_head": ("llama", {"num_key_value_heads": 1}),
    "sliding": ("gemma3_text", {**SLIDING, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}),
    "shared_layers": (
        "gemma3n_text",
        {
            **SLIDING,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 16,
            "laurel_rank": 8,
            "activation_sparsity_pattern": [0.0] * 4,
            "tie_word_embeddings": True,
        },
    ),
    "mamba": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "attention_multiplier": 0.2,
            "mamba_expand": 1,
            "mamba_n_heads": 4,
            "mamba_n_groups": 2,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
        },
    ),
    "mla": (
        "deepseek_v2",
        {
            "num_key_value_heads": 4,
            "first_k_dense_replace": 4,
            "num_experts_per_tok": 1,
            "q_lora_rank": None,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
        },
    ),
}


def prompt(seed, length=100):
    return random.Random(seed).choices(range(3, VOCABULARY - 1), k=length)


def randomize(model):
    """Unlike the usual small weights, these let every layer and every earlier token move the output."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        elif name.endswith("A_log"):
            weight.data.fill_(-5)  # So that a Mamba state still remembers the prompt's start.


def save(name, folder, seed=0):
    model_type, differences = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **{**SHAPE, **differences})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    randomize(model)
    model.save_pretrained(folder)
    return folder
