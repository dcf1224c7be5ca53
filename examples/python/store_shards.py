"""Two ranks put their heads of a real model's KV cache into a store, and are killed. A new process goes on from it.

With no arguments it runs all three processes. `save FOLDER RANK` and `resume FOLDER` run one.
"""

import hashlib
import signal
import subprocess
import sys
import tempfile
from typing import Any

import kvferry as kf
import torch
import transformers
from model import NAME, best_device, forward, load_model, prompt_ids

BLOCK_TOKENS = 16
NEW_TOKENS = 12
# The model has three KV heads, so the ranks get unequal shares.
HEADS_OF_RANK = [range(0, 2), range(2, 3)]
MEMORY_BYTES, DISK_BYTES = 64 << 20, 256 << 20


def prefix_keys(tokens: list[int]) -> list[bytes]:
    """One key for each whole block: a hash of every token up to its end."""
    ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    return [hashlib.sha256(repr(tokens[:end]).encode()).digest() for end in ends]


def save(store: kf.Store, identity: str, model: Any, past: Any, keys: list[bytes], heads: range) -> None:
    # A real rank would compute only its own heads. This one has a view of them in each layer's K and V.
    views = [
        [each[0, heads.start : heads.stop].unflatten(1, (-1, BLOCK_TOKENS)) for each in (layer.keys, layer.values)]
        for layer in past.layers
    ]
    shard = kf.wrap(views, "layer kv head block token dim")
    kv = store.bind(shard, identity=identity, heads=heads, total_heads=model.config.num_key_value_heads)
    kv.put(keys, range(len(keys))).wait()
    store.flush()


def restore(store: kf.Store, identity: str, model: Any, keys: list[bytes]) -> Any:
    # This process has every head, in one tensor of pages with K and V interleaved.
    config = model.config
    size = (16, config.num_hidden_layers, BLOCK_TOKENS, config.num_key_value_heads, 2, config.head_dim)
    pages = torch.zeros(size, dtype=model.dtype, device=model.device)
    kv = store.bind(kf.wrap(pages, "block layer token head kv dim"), identity=identity)
    with kv.hold(keys) as held:
        assert held.count == len(keys), f"the store has only {held.count} of {len(keys)} blocks"
        blocks = [15 - 2 * index for index in range(held.count)]
        kv.get(keys, blocks).wait()
    print(f"{store.stats()['disk_hits']} of {len(keys)} blocks came from the disk")
    past = transformers.DynamicCache(config=config)
    for index, (layer_keys, layer_values) in enumerate(pages[blocks].permute(1, 4, 3, 0, 2, 5).flatten(3, 4)):
        past.update(layer_keys[None], layer_values[None], index)
    return past


def serve(folder: str, rank: int | None) -> None:
    """Gets the cache of the prompt's whole blocks, by a prefill or from the store, and prints what follows them."""
    torch.set_grad_enabled(False)
    device = best_device()
    model, tokenizer = load_model(device)
    prompt = prompt_ids(tokenizer, device)
    identity = f"{NAME} {'trained' if tokenizer else 'seeded'}"
    keys = prefix_keys(prompt[0, :-1].tolist())
    cached = len(keys) * BLOCK_TOKENS
    with kf.open_store(folder, MEMORY_BYTES, DISK_BYTES) as store:
        if rank is None:
            past = restore(store, identity, model, keys)
        else:
            _, past = forward(model, prompt[:, :cached])
            save(store, identity, model, past, keys, HEADS_OF_RANK[rank])
        step, tokens, digest = prompt[:, cached:], [], hashlib.sha256()
        for _ in range(NEW_TOKENS):
            logits = forward(model, step, past)[0]
            digest.update(logits.float().cpu().numpy().tobytes())
            step = logits.argmax().view(1, 1)
            tokens.append(int(step))
        text = tokenizer.decode(tokens) if tokenizer else tokens
        print(f"after {cached} cached tokens: {text!r}, with logits {digest.hexdigest()[:16]}", flush=True)
        if rank is not None:
            # A rank keeps the store open until it is killed, or its input ends.
            sys.stdin.read()


def launch(*arguments: str) -> "subprocess.Popen[str]":
    command = [sys.executable, __file__, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def result_of(process: "subprocess.Popen[str]", name: str) -> str:
    """Shows what a process prints, up to the line with its logits."""
    print(f"-- {name}")
    for line in process.stdout:
        print(line, end="")
        if line.startswith("after "):
            return line
    sys.exit(f"{name} failed")


def run_all(folder: str) -> None:
    with launch("save", folder, "0") as first, launch("save", folder, "1") as second:
        saved = [result_of(first, "rank 0"), result_of(second, "rank 1")]
        for rank in (first, second):
            rank.send_signal(signal.SIGKILL)
            assert rank.wait() == -signal.SIGKILL, "a rank ended before it was killed"
    with launch("resume", folder) as process:
        resumed = result_of(process, "a new process, after kill -9 of both")
    assert process.returncode == 0, "the new process failed to close the store"
    assert saved == [resumed, resumed], "the restored cache gave other logits"
    print("the new process gives the same logits and tokens")


match sys.argv[1:]:
    case []:
        with tempfile.TemporaryDirectory() as temporary:
            run_all(temporary)
    case ["save", store_folder, "0" | "1" as rank_number]:
        serve(store_folder, int(rank_number))
    case ["resume", store_folder]:
        serve(store_folder, None)
    case _:
        sys.exit(__doc__)
