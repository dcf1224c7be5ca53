"""Onboards a KV cache layer by layer while the model's forward pass already runs, and prints the time saved."""

import statistics
import time

import kvferry as kf
import torch
from model import best_device, forward, load_model, wrap_cache

BLOCK_TOKENS = 16

device = best_device()
batch, length, rounds = (16, 2048, 7) if device == "cuda" else (1, 256, 3)
model, _ = load_model(device)
torch.manual_seed(1)
prompts = torch.randint(model.config.vocab_size, (batch, length + 1), device=device)

# Prefill, and offload the result.
_, past = forward(model, prompts[:, :-1])
engine, prefilled = wrap_cache(past), [(layer.keys, layer.values) for layer in past.layers]
sequences, blocks = range(batch), range(batch * length // BLOCK_TOKENS)
tier = "pinned" if device == "cuda" else "system"
pool = kf.allocate("layer block kv head token dim", like=engine, tokens=BLOCK_TOKENS, blocks=len(blocks), tier=tier)
kf.copy(engine, pool, sequences, blocks).wait()

onboard = kf.Copy(pool, engine, blocks, sequences, by_layer=True)
arriving: kf.Transfer | None = None


def wait_for_layer(attention: torch.nn.Module, _arguments: object) -> None:
    if arriving is not None:
        arriving.wait_stream(stage=attention.layer_idx)


for decoder in model.model.layers:
    decoder.self_attn.register_forward_pre_hook(wait_for_layer)


def synchronize() -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def step(way: str) -> tuple[torch.Tensor, float]:
    """Decodes one token, from a cache that is "resident", or is wiped and onboarded "first" or "overlapped"."""
    global arriving
    for layer, (keys, values) in zip(past.layers, prefilled, strict=True):
        layer.keys, layer.values = (keys, values) if way == "resident" else (keys.zero_(), values.zero_())
    synchronize()
    started = time.perf_counter()
    transfer = kf.submit([] if way == "resident" else [onboard])
    arriving = transfer if way == "overlapped" else None
    if way == "first":
        transfer.wait()
    logits, _ = forward(model, prompts[:, -1:], past)
    synchronize()
    seconds = time.perf_counter() - started
    transfer.wait()
    return logits, seconds


expected, _ = step("resident")
assert all(torch.equal(step("resident")[0], expected) for _ in range(2)), "the model does not repeat its own logits"
times: dict[str, list[float]] = {"resident": [], "first": [], "overlapped": []}
for _ in range(rounds):
    for way, taken in times.items():
        logits, seconds = step(way)
        assert torch.equal(logits, expected), f"the logits differ when the cache is {way}"
        taken.append(1000 * seconds)

resident, first, overlapped = map(statistics.median, times.values())
megabytes = len(blocks) * pool.layout.block_bytes / 1e6
print(f"{megabytes:.0f} MB in {len(prefilled)} layers; the logits are the same each way")
print(f"forward pass alone      {resident:7.1f} ms")
print(f"onboard, then forward   {first:7.1f} ms")
print(f"layer by layer          {overlapped:7.1f} ms")
print(f"time saved              {first - overlapped:7.1f} ms")
if device == "cpu":
    print("with no GPU, the copy and the model share the same cores, so there is little to save")
