"""Saves a real model's KV cache in a block file and exits. A new process restores it into another layout and goes on.

With no arguments it runs both processes. `save FILE` and `resume FILE` run one.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import kvferry as kf
import torch
import transformers
from model import NAME, best_device, forward, load_model, prompt_ids, wrap_cache

BLOCK_TOKENS = 16
NEW_TOKENS = 12


def prefix_tags(tokens: list[int]) -> list[int]:
    """One tag for each whole block: a hash of every token up to its end."""
    ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    return [int.from_bytes(hashlib.sha256(repr(tokens[:end]).encode()).digest()[:8], "little") for end in ends]


def save(path: str, identity: str, past: Any, tags: list[int]) -> None:
    engine = wrap_cache(past)
    with kf.create_file(path, like=engine, tokens=BLOCK_TOKENS, blocks=16, identity=identity) as disk:
        # Any free blocks will do, since the tags say which is which.
        kf.copy(engine, disk, [0], [15 - 2 * index for index in range(len(tags))], dst_tags=tags).wait()


def restore(path: str, identity: str, model: Any, tags: list[int]) -> Any:
    with kf.open_file(path, identity=identity, read_only=True) as disk:
        blocks = {entry.tag: entry.block for entry in disk.entries() if entry.state == "complete"}
        # This process keeps one tensor with K and V interleaved. The first had one for each layer's K and V.
        shape = disk.geometry
        size = (shape.layers, len(tags) * BLOCK_TOKENS, shape.heads, shape.kv, shape.dim)
        rows = torch.zeros(size, dtype=model.dtype, device=model.device)
        engine = kf.wrap(rows, "layer token head kv dim")
        kf.copy(disk, engine, [blocks[tag] for tag in tags], [0], src_tags=tags).wait()
    past = transformers.DynamicCache(config=model.config)
    for index, (keys, values) in enumerate(rows.permute(0, 3, 2, 1, 4)):
        past.update(keys[None], values[None], index)
    return past


def serve(role: str, path: str) -> None:
    """Gets the cache of the prompt's whole blocks, by a prefill or from the file, and prints what follows them."""
    torch.set_grad_enabled(False)
    device = best_device()
    model, tokenizer = load_model(device)
    prompt = prompt_ids(tokenizer, device)
    identity = f"{NAME} {'trained' if tokenizer else 'seeded'}"
    tags = prefix_tags(prompt[0, :-1].tolist())
    cached = len(tags) * BLOCK_TOKENS
    if role == "save":
        _, past = forward(model, prompt[:, :cached])
        save(path, identity, past, tags)
    else:
        past = restore(path, identity, model, tags)
    step, tokens, digest = prompt[:, cached:], [], hashlib.sha256()
    for _ in range(NEW_TOKENS):
        logits = forward(model, step, past)[0]
        digest.update(logits.float().cpu().numpy().tobytes())
        step = logits.argmax().view(1, 1)
        tokens.append(int(step))
    text = tokenizer.decode(tokens) if tokenizer else tokens
    print(f"after {cached} cached tokens: {text!r}, with logits {digest.hexdigest()[:16]}")


def last_line(role: str, path: Path) -> str:
    output = subprocess.run(
        [sys.executable, __file__, role, path], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    print(f"-- {role}\n{output}", end="")
    return output.splitlines()[-1]


if len(sys.argv) == 1:
    with tempfile.TemporaryDirectory() as folder:
        saved, resumed = (last_line(role, Path(folder, "cache.kvf")) for role in ("save", "resume"))
    assert resumed == saved, "the restored cache gave other logits"
    print("the new process gives the same logits and tokens")
elif len(sys.argv) == 3 and sys.argv[1] in ("save", "resume"):
    serve(sys.argv[1], sys.argv[2])
else:
    sys.exit(__doc__)
