"""Rewrites a saved model's folder into the other forms that checkpoints are published in."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file

from .models import settled

GROUP = 32
FP8 = torch.float8_e4m3fn


def take_weights(folder):
    """Removes the folder's one file of weights, and gives its tensors."""
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return weights


def save_shards(folder, shards, stem="model"):
    """Each shard is a dict of tensors. The index names the first copy of a tensor."""
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number}-of-{len(shards)}.safetensors"
        save_file(shard, folder / file)
        weight_map = dict.fromkeys(shard, file) | weight_map
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return settled(folder)


def split(weights, count):
    names = sorted(weights)
    edges = [len(names) * number // count for number in range(count + 1)]
    return [{name: weights[name] for name in names[start:end]} for start, end in itertools.pairwise(edges)]


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def random_scales(*shape):
    return (torch.rand(shape) / 100 + 0.001).bfloat16()


def as_fp8(weight):
    scale = weight.float().abs().max() / 448
    return {"weight": (weight / scale).to(FP8), "weight_scale": scale, "input_scale": scale * 30}


def as_fp8_by_rows(weight):
    scale = weight.float().abs().amax(dim=1, keepdim=True) / 448
    return {"weight": (weight / scale).to(FP8), "weight_scale": scale}


def as_gptq(weight):
    rows, columns = weight.shape
    return {
        "qweight": random_words(columns // 8, rows),
        "qzeros": torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": random_scales(columns // GROUP, rows),
        "g_idx": torch.arange(columns, dtype=torch.int32) // GROUP,
    }


def as_awq(weight):
    rows, columns = weight.shape
    return {
        "qweight": random_words(columns, rows // 8),
        "qzeros": random_words(columns // GROUP, rows // 8),
        "scales": random_scales(columns // GROUP, rows),
    }


_FLOAT8 = {"type": "float", "num_bits": 8}
_BY_ROWS = {
    "targets": ["Linear"],
    "weights": _FLOAT8 | {"strategy": "channel"},
    "input_activations": _FLOAT8 | {"strategy": "token", "dynamic": True},
}
_COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
# What becomes of a linear layer's weight, and the model's quantization_config.
QUANTIZATIONS = {
    "fp8": (as_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8_by_rows": (as_fp8_by_rows, _COMPRESSED | {"config_groups": {"group_0": _BY_ROWS}}),
    "gptq": (as_gptq, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}),
    "awq": (as_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}),
}


def quantize(folder, kind):
    """In three shards, so that some weight lies apart from its scale."""
    convert, quantization = QUANTIZATIONS[kind]
    weights = take_weights(folder)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        parts = convert(weights.pop(name))
        weights |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return save_shards(folder, split(weights, 3))
