"""Computes real models' KV caches, and writes a sample for the benchmarks or prints how well they pack.

The prose is the Apache licence, and the code is kvferry's own. Everything runs on the CPU.
"""

import argparse
import json
from pathlib import Path

import kvferry as kf
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TEXTS = {"prose": ROOT / "LICENSE", "code": ROOT / "src/transfer/machine.rs"}
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2)
TOKENS = 1024
BLOCK_TOKENS = 16
# A sample has this many of each layer, kv and head at a time, as a block of the reference cache does.
SHEET_VALUES = 2048
SAMPLE_SHEETS = 907


def cache_of(name: str, text: Path, dtype: torch.dtype) -> torch.Tensor:
    """The cache as [layer, kv, head, token, dim]. FP8 is a BF16 model's, with engines' default scale of 1."""
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16 if dtype.itemsize == 1 else dtype)
    # PyTorch's CPU takes many minutes over 16-bit weights that lie as GPT-2's do.
    for module in model.modules():
        if isinstance(module, transformers.Conv1D):
            module.weight.data = module.weight.data.T.contiguous().T
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(" ".join(text.read_text().split()), truncation=True, max_length=TOKENS, return_tensors="pt")
    with torch.no_grad():
        layers = model(ids.input_ids, use_cache=True).past_key_values.layers
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers]).to(dtype)


def size_ratio(cache: torch.Tensor) -> float:
    engine = kf.wrap(cache.unflatten(3, (-1, BLOCK_TOKENS)), "layer kv head block token dim")
    pool, blocks = kf.allocate("universal", like=engine, codec="lossless"), range(engine.geometry.blocks)
    kf.copy(engine, pool, blocks, blocks).wait()
    return int(cache.nbytes) / sum(pool.stored_bytes(blocks))


def write_sample(path: Path) -> None:
    """Sheets drawn evenly from the first model's caches of both texts."""
    caches = [cache_of(MODELS[0], text, torch.bfloat16) for text in TEXTS.values()]
    sheets = torch.cat(caches).reshape(-1, SHEET_VALUES)
    drawn = torch.randperm(len(sheets), generator=torch.Generator().manual_seed(0))[:SAMPLE_SHEETS]
    path.write_bytes(sheets[drawn].view(torch.uint8).numpy().tobytes())


def print_ratios() -> None:
    for name in MODELS:
        for dtype in DTYPES:
            ratios = {kind: round(size_ratio(cache_of(name, text, dtype)), 3) for kind, text in TEXTS.items()}
            print(json.dumps({"model": name, "dtype": str(dtype).removeprefix("torch."), **ratios}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=Path, help="write a file for `kvferry bench --sample`, and print nothing")
    sample = parser.parse_args().sample
    transformers.logging.disable_progress_bar()
    if sample is None:
        print_ratios()
    else:
        write_sample(sample)


if __name__ == "__main__":
    main()
