"""Tiny models with seeded weights, saved as real checkpoints."""

import json
import random
import time

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 256
IMAGE_TOKEN = VOCABULARY - 1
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
    "sliding_only": ("mistral", {"head_dim": 32, "sliding_window": WINDOW}),
    "two_head_sizes": (
        "gemma4_text",
        {**SLIDING, "global_head_dim": 64, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True},
    ),
    "mamba_only": ("mamba2", {"expand": 1, "num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 8}),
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
# For the real kernels: the test platform has none for a delta net, and those for MLA take only these heads.
GPU_MODELS = {
    "mla_with_real_heads": ("deepseek_v2", {**MODELS["mla"][1], "qk_nope_head_dim": 128, "v_head_dim": 128}),
    "delta_net": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "head_dim": 128,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
        },
    ),
}


def prompt(seed, length=100):
    return random.Random(seed).choices(range(3, IMAGE_TOKEN), k=length)


def settled(folder):
    """File times are coarse, so kvferry distrusts a checkpoint that changed in the last 10 ms before a start."""
    time.sleep(0.05)
    return folder


def save_seeded(model_class, config, folder, seed):
    """Unlike the usual small weights, these let every layer and every earlier token move the output."""
    torch.manual_seed(seed)
    model = model_class.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        elif name.endswith("A_log"):
            weight.data.fill_(-5)  # So that a Mamba state still remembers the prompt's start.
    model.save_pretrained(folder)


def save(name, folder, seed=0):
    model_type, differences = (MODELS | GPU_MODELS)[name]
    config = transformers.AutoConfig.for_model(model_type, **{**SHAPE, **differences})
    save_seeded(transformers.AutoModelForCausalLM, config, folder, seed)
    return settled(folder)


def save_vision_model(folder):
    """A LLaVA, which takes 16 tokens for an image."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**SHAPE, architectures=["LlamaForCausalLM"]),
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=32, patch_size=8, hidden_act="gelu"),
        image_token_index=IMAGE_TOKEN,
    )
    save_seeded(transformers.AutoModelForImageTextToText, config, folder, seed=0)
    # vLLM expects the names of published checkpoints, which `transformers` no longer writes.
    weights = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): weights[name] for name in weights}
    save_file(renamed, folder / "model.safetensors")

    words = {f"w{token}": token for token in range(IMAGE_TOKEN)} | {"<image>": IMAGE_TOKEN}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0")),
        extra_special_tokens={"image_token": "<image>"},
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(images, tokenizer, **options).save_pretrained(folder)
    return settled(folder)


def save_adapter(folder, seed):
    """A LoRA of the Llama that changes every layer's values."""
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    weights = {}
    for layer in range(SHAPE["num_hidden_layers"]):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        weights[f"{name}.lora_A.weight"] = torch.randn(8, 128) / 8
        weights[f"{name}.lora_B.weight"] = torch.randn(64, 8) / 4
    save_file(weights, folder / "adapter_model.safetensors")
    return settled(folder)


def save_with_kv_scale(folder, scale):
    """The Llama as an FP8 checkpoint in which no layer is quantized, for the sake of its scales for the cache."""
    save("llama", folder)
    weights = load_file(folder / "model.safetensors")
    linear_layers = [name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")]
    for layer in range(SHAPE["num_hidden_layers"]):
        for side in "kv":
            weights[f"model.layers.{layer}.self_attn.{side}_scale"] = torch.tensor(scale)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "ignored_layers": linear_layers,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return settled(folder)
