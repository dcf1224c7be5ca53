"""A Llama-shaped checkpoint of seeded random bytes, which can be checked without reading it again."""

import json
import math
import os
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

HIDDEN, KV, MLP, VOCABULARY = 4096, 1024, 14336, 32000
SHARDS = 4
Shapes = dict[str, tuple[int, ...]]


def shapes(gigabytes: float) -> Shapes:
    """The tensors of a bf16 model, up to the one that brings it to this size."""
    layer: Shapes = {
        "input_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (KV, HIDDEN),
        "self_attn.v_proj": (KV, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (MLP, HIDDEN),
        "mlp.up_proj": (MLP, HIDDEN),
        "mlp.down_proj": (HIDDEN, MLP),
    }
    model: Shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN)}
    while size(model) < gigabytes * 1e9:
        number, part = divmod(len(model) - 1, len(layer))
        name, shape = list(layer.items())[part]
        model[f"model.layers.{number}.{name}.weight"] = shape
    return model


def size(model: Shapes) -> int:
    return sum(2 * math.prod(shape) for shape in model.values())


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def content(name: str, shape: tuple[int, ...], device: str) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.randint(256, (2 * math.prod(shape),), generator=generator, dtype=torch.uint8, device=device)


def header(model: Shapes) -> bytes:
    records, end = {}, 0
    for name, shape in model.items():
        start, end = end, end + 2 * math.prod(shape)
        records[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **records}).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write(folder: Path, model: Shapes, device: str | None) -> None:
    """Writes the shards and their index. With no device to generate the data, the files are sparse."""
    folder.mkdir(exist_ok=True)
    names, weight_map = list(model), {}
    count = min(SHARDS, len(names))
    for number in range(count):
        shard = f"model-{number + 1:05}-of-{count:05}.safetensors"
        part = {name: model[name] for name in names[number * len(names) // count : (number + 1) * len(names) // count]}
        weight_map.update(dict.fromkeys(part, shard))
        with (folder / shard).open("wb") as file:
            file.write(header(part))
            if device is None:
                file.truncate(file.tell() + size(part))
            else:
                for name, shape in part.items():
                    file.write(content(name, shape, device).cpu().numpy().data)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def wrong_bytes(tensors: Mapping[str, Any], model: Shapes, device: str, *, sparse: bool = False) -> int:
    wrong = 0
    for name, shape in model.items():
        tensor = torch.from_dlpack(tensors[name])
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, torch.bfloat16, torch.device(device)):
            raise ValueError(f"{name} arrived as {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}")
        expected = 0 if sparse else content(name, shape, device)
        wrong += int(torch.count_nonzero(tensor.flatten().view(torch.uint8) != expected))
    return wrong


def set_cached(folder: Path, cached: bool) -> None:
    """Puts the whole checkpoint in the page cache, or takes it out."""
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())
            if cached:
                with open(os.devnull, "wb") as sink:
                    while os.sendfile(sink.fileno(), file.fileno(), None, 1 << 30):
                        pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
