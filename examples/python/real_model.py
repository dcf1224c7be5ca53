"""Offloads a real model's KV cache into universal blocks, wipes it, restores it, and goes on generating."""

from collections.abc import Callable
from typing import Any

import kvferry as kf
import torch
from model import best_device, forward, load_model, prompt_ids, wrap_cache

BLOCK_TOKENS = 16
NEW_TOKENS = 12

device = best_device()
model, tokenizer = load_model(device)
prompt = prompt_ids(tokenizer, device)


def generate(disturb: Callable[[Any], None]) -> tuple[torch.Tensor, list[int]]:
    """Prefills all but the prompt's last token, lets `disturb` at the cache, and then decodes greedily."""
    _, past = forward(model, prompt[:, :-1])
    disturb(past)
    token, logits = prompt[:, -1:], []
    for _ in range(NEW_TOKENS):
        logits.append(forward(model, token, past)[0])
        token = logits[-1].argmax().view(1, 1)
    return torch.stack(logits), [int(step.argmax()) for step in logits]


def wipe(past: Any) -> None:
    for layer in past.layers:
        layer.keys.zero_()
        layer.values.zero_()


def offload_wipe_and_restore(past: Any) -> None:
    engine = wrap_cache(past)
    tokens = range(engine.geometry.tokens)
    tier = "pinned" if device == "cuda" else "system"
    pool = kf.allocate("universal", like=engine, tokens=BLOCK_TOKENS, blocks=64, tier=tier)
    # Any free blocks will do. The token range says that the last one is only partly filled.
    blocks = [63 - 3 * index for index in range(len(tokens[::BLOCK_TOKENS]))]
    kf.copy(engine, pool, [0], blocks, dst_tokens=tokens).wait()
    wipe(past)
    kf.copy(pool, engine, blocks, [0], src_tokens=tokens).wait()
    print(f"{len(tokens)} tokens went through blocks {blocks} of {pool}")


logits, tokens = generate(lambda past: None)
restored_logits, restored_tokens = generate(offload_wipe_and_restore)
wiped_logits, wiped_tokens = generate(wipe)
for name, each in (("undisturbed", tokens), ("restored", restored_tokens), ("not restored", wiped_tokens)):
    print(f"{name:>12}: {tokenizer.decode(each) if tokenizer else each!r}")
assert torch.equal(restored_logits, logits) and restored_tokens == tokens, "the restored cache gave other logits"
assert not torch.equal(wiped_logits, logits), "wiping the cache changed nothing"
print("the restored cache gives the same logits and tokens, and the wiped one does not")
