"""Keeps a real model's BF16 cache in a packed pool that is 1.4 times smaller, and gets the same logits from it."""

import kvferry as kf
import torch
from model import best_device, forward, load_model, prompt_ids, wrap_cache

BLOCK_TOKENS = 16
BLOCKS = 8

device = best_device()
model, tokenizer = load_model(device)
model = model.to(torch.bfloat16)
# A packed pool is written in whole blocks, so the prompt fills some, and has one token more to go on with.
prompt = prompt_ids(tokenizer, device).repeat(1, BLOCKS)[:, : BLOCKS * BLOCK_TOKENS + 1]
expected, _ = forward(model, prompt[:, -1:], forward(model, prompt[:, :-1])[1])

_, past = forward(model, prompt[:, :-1])
engine, blocks = wrap_cache(past), range(BLOCKS)
raw_bytes = engine.stored_bytes([0])[0]
pool = kf.allocate(
    "universal",
    like=engine,
    tokens=BLOCK_TOKENS,
    blocks=BLOCKS,
    tier="pinned" if device == "cuda" else "system",
    codec="lossless",
    budget_bytes=int(raw_bytes / 1.4),
)
kf.copy(engine, pool, [0], blocks).wait()
print(f"{raw_bytes} bytes of cache take {sum(pool.stored_bytes(blocks))} in {pool}")

kf.fill(engine, [0], "random").wait()
kf.copy(pool, engine, blocks, [0]).wait()
logits, _ = forward(model, prompt[:, -1:], past)
assert logits.dtype == torch.bfloat16
assert torch.equal(logits.view(torch.int16), expected.view(torch.int16)), "the restored cache gave other logits"
print("the restored cache gives the same logits, bit for bit")
