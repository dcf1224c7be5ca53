"""Prefills a real model in one process, while two others each fetch half of its KV heads into a paged layout.

The halves are then joined again, and must give the same next tokens. It needs no GPU:

    pip install torch transformers && pip install --no-deps nixl-cu12
    python disaggregated.py
"""

import argparse
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import kvferry as kf

TRANSFORMERS = "layer kv block head token dim"
PAGE_TOKENS = 16
RANKS = 2
PATIENCE = 120


def heads_of(rank: int, heads: int) -> range:
    return range(rank * heads // RANKS, (rank + 1) * heads // RANKS)


def pages_for(tokens: int) -> list[int]:
    """Any ids would do: a paged cache hands them out in no order."""
    return list(range(-(-tokens // PAGE_TOKENS), 0, -1))


def shard(rank: int, device: str, channel: Connection) -> None:
    """One tensor-parallel rank: fetches its heads, and then serves them in turn."""
    with kf.Agent(device) as agent:
        prefill = kf.import_cache(channel.recv_bytes(), agent=agent)
        geometry = prefill.layout.geometry
        heads, pages = heads_of(rank, geometry.heads), pages_for(geometry.tokens)
        paged = kf.allocate("universal", like=prefill, blocks=len(pages) + 1, tokens=PAGE_TOKENS, heads=len(heads))
        transfer = kf.copy(prefill, paged, [0], pages, src_heads=heads, dst_tokens=range(geometry.tokens))
        kf.notify(prefill, f"rank {rank} has heads {heads.start} to {heads.stop - 1}".encode(), after=transfer)
        transfer.wait()
        channel.send_bytes(kf.export_cache(paged, agent=agent).data)
        channel.recv_bytes()


def next_tokens(model: Any, kv: Any, token: Any, count: int) -> list[int]:
    """Decodes greedily from `token`, after the tokens whose keys and values are in `kv`."""
    from model import forward
    from transformers import DynamicCache

    past, tokens = DynamicCache(), []
    for layer, (keys, values) in enumerate(kv):
        past.update(keys.clone(), values.clone(), layer)
    for _ in range(count):
        token = forward(model, token, past)[0].argmax(-1, keepdim=True)
        tokens.append(int(token))
    return tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal model with two or more KV heads")
    parser.add_argument("--device", default="lo", help="the network device")
    arguments = parser.parse_args()

    # NIXL must be loaded before conda's PyTorch. The ranks, which import this file again, need no PyTorch at all.
    agent = kf.Agent(arguments.device)
    import torch
    from model import PROMPT, forward
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    _, past = forward(model, prompt[:, :-1])
    kv = [[layer.keys, layer.values] for layer in past.layers]
    joined = [[torch.zeros_like(tensor) for tensor in pair] for pair in kv]
    _, heads, tokens, _ = kv[0][0].shape

    spawn, channels, processes = multiprocessing.get_context("spawn"), [], []
    with agent:
        descriptor = kf.export_cache(kf.wrap(kv, TRANSFORMERS), agent=agent).data
        for rank in range(RANKS):
            ours, theirs = spawn.Pipe()
            processes.append(spawn.Process(target=shard, args=(rank, arguments.device, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
            ours.send_bytes(descriptor)
            channels.append(ours)
        halves = [kf.import_cache(channel.recv_bytes(), agent=agent) for channel in channels]
        for _ in halves:
            print(agent.receive(timeout=PATIENCE).message.decode())

        whole = kf.wrap(joined, TRANSFORMERS)
        kf.submit(
            kf.Copy(half, whole, pages_for(tokens), [0], src_tokens=range(tokens), dst_heads=heads_of(rank, heads))
            for rank, half in enumerate(halves)
        ).wait()
    for channel, process in zip(channels, processes, strict=True):
        channel.send_bytes(b"done")
        process.join()

    expected, found = (next_tokens(model, cache, prompt[:, -1:], 12) for cache in (kv, joined))
    print(f"from the prefill: {tokenizer.decode(expected)!r}")
    print(f"from both halves: {tokenizer.decode(found)!r}")
    same_bytes = all(torch.equal(torch.stack(a), torch.stack(b)) for a, b in zip(kv, joined, strict=True))
    print(f"same keys and values: {same_bytes}; same next tokens: {found == expected}")
    return 0 if same_bytes and found == expected else 1


if __name__ == "__main__":
    sys.exit(main())
