"""Each layout of docs/engines.md converts to and from every other of the same geometry.

NumPy is the oracle. It lays a sequence of tokens out as each engine stores it, and the whole of the destination's
memory is compared, so a stray write shows too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import kvferry as kf
import numpy as np
import pytest
from placed import Placed

pytestmark = pytest.mark.filterwarnings("error")

LAYERS, SLOTS, HEADS, DIM = 3, 128, 6, 32
MOVED = 64


@dataclass(frozen=True)
class Engine:
    """`store` turns [layer, kv, slot, head, dim] into the engine's memory. `describe` turns that into the arguments of
    `wrap`: once for a cache with K and V, or twice, for K and then for V."""

    tokens: int
    store: Callable
    describe: Callable


def ordered(truth, order, tokens):
    """Dense memory with axes from L(ayer), K(v), B(lock), N (token), H(ead) and D(im). Without N, B counts tokens."""
    paged = truth.reshape(*truth.shape[:2], -1, tokens, *truth.shape[3:])
    missing = [axis for axis in "LKBNHD" if axis not in order]
    assert all(paged.shape["LKBNHD".index(axis)] == 1 for axis in missing)
    return np.einsum(f"LKBNHD->{order}", paged).astype(truth.dtype, order="C")


def listed(array, levels):
    return [listed(part, levels - 1) for part in array] if levels else array


def plain(order, axes, tokens=16, shown=None, kernel_tokens=None):
    """Memory in `order`, which the engine hands over as views in the order `shown`, perhaps with split blocks."""
    shown = shown or order
    levels = len(axes.partition("/")[0].split()) if "/" in axes else 0

    def describe(memory):
        view = memory.transpose([order.index(axis) for axis in shown])
        if kernel_tokens:
            at = shown.index("B")
            view = view.reshape(*view.shape[:at], SLOTS // tokens, -1, *view.shape[at + 1 :])
        return [(listed(view, levels), axes)]

    return Engine(tokens, lambda truth: ordered(truth, order, kernel_tokens or tokens), describe)


def vllm(order, tokens=16, kernel_tokens=16):
    return plain(order + "KD", "layer / block token head token kv dim", tokens, "LBHNKD", kernel_tokens)


def packed(offsets, parts, tokens):
    """A head's K and then its V in each block. `offsets` places (token, dim) inside each, as the kernels do."""

    def store(truth):
        rows = ordered(truth, "LBHKND", tokens)
        memory = np.zeros((*rows.shape[:4], tokens * DIM), truth.dtype)
        for kv, offset in enumerate(offsets):
            memory[:, :, :, kv][..., offset(*np.indices((tokens, DIM)))] = rows[:, :, :, kv]
        return memory

    def describe(memory):
        return [
            (list(memory[:, :, :, kv].reshape(*memory.shape[:3], *shape)), f"layer / block head {axes}")
            for kv, (shape, axes) in enumerate(parts)
        ]

    return Engine(tokens, store, describe)


def page_unified(groups):
    def store(truth):
        shards = np.split(truth, groups, axis=3)
        return np.stack([ordered(shard, "BLKNHD", 16) for shard in shards], axis=1)

    return Engine(16, store, lambda memory: [(memory, "block head layer kv token head dim")])


KEYS_AND_VALUES = {
    "NHD stack": plain("BLKNHD", "block layer kv / token head dim"),
    "HND stack": plain("BLKHND", "block layer kv / head token dim"),
    "operational": plain("BLKNHD", "block layer kv token head dim", 8),
    "universal": plain("BHLKND", "block head layer kv token dim", 32),
    "vLLM 0.22 NHD": plain("LKBNHD", "layer / kv block token token head dim", 16, "LKBNHD", 16),
    "vLLM 0.22 HND, split": plain("LKBHND", "layer / kv block token token head dim", 32, "LKBNHD", 16),
    "vLLM 0.25 NHD, split": plain("LBKNHD", "layer / block token kv token head dim", 32, "LBKNHD", 16),
    "vLLM 0.25 HND": plain("LBKHND", "layer / block token kv token head dim", 16, "LBKNHD", 16),
    **{f"vLLM {order}C": vllm(order) for order in ("LBHN", "LBNH", "LHBN", "BLHN", "BLNH", "BHLN")},
    "vLLM LBHNC, split": vllm("LBHN", 64, 16),
    "vLLM LBNHC, split": vllm("LBNH", 32, 16),
    "vLLM CPU": packed(
        [lambda token, dim: dim * 16 + token, lambda token, dim: token * DIM + dim],
        [((DIM, 16), "dim token"), ((16, DIM), "token dim")],
        tokens=16,
    ),
    "vLLM CPU, AMX": packed(
        [
            lambda token, dim: token // 16 * 16 * DIM + dim // 2 * 32 + token % 16 * 2 + dim % 2,
            lambda token, dim: dim // 16 * 16 * 32 + token // 2 * 32 + dim % 16 * 2 + token % 2,
        ],
        [((2, DIM // 2, 16, 2), "token dim token dim"), ((DIM // 16, 16, 16, 2), "dim token dim token")],
        tokens=32,
    ),
    "SGLang device": plain("KLBHD", "kv layer / block head dim", 1),
    "SGLang device, HND": plain("KLBHND", "kv layer / block head token dim"),
    "SGLang layer_first": plain("KLBHD", "kv layer block head dim", 1),
    "SGLang page_first": plain("KBLHD", "kv block layer head dim", 1),
    "SGLang page_first_direct": plain("KBLNHD", "kv block layer token head dim"),
    "SGLang page_head": plain("KBHNLD", "kv block head token layer dim"),
    "SGLang page_unified, 2 groups": page_unified(2),
    "SGLang page_unified, 3 groups": page_unified(3),
    "TensorRT-LLM": plain("BLKHND", "block layer kv head token dim", 32),
    "LMCache": plain("BKLNHD", "block / kv layer token head dim", 64),
    "LMCache beside vLLM 0.26": plain("BLNHKD", "block / layer token head kv dim", 64),
    "transformers": plain("LKBHND", "layer kv / block head token dim", 64),
    "paged attention": packed(
        [lambda token, dim: dim // 8 * 16 * 8 + token * 8 + dim % 8, lambda token, dim: dim * 16 + token],
        [((DIM // 8, 16, 8), "dim token dim"), ((DIM, 16), "dim token")],
        tokens=16,
    ),
}

LATENTS = {
    "vLLM 0.28": plain("LBND", "layer / block token dim", 64),
    "vLLM LBHNC": plain("LBHND", "layer / block head token dim", 32),
    "vLLM BLHNC": plain("BLHND", "layer / block head token dim", 64, "LBHND"),
    "SGLang device": plain("LBHD", "layer / block head dim", 1),
    "SGLang page_unified": plain("BLND", "block layer token dim"),
    "LMCache": plain("BLND", "block / layer token dim", 64),
}


def pick(rng, tokens):
    """Blocks in a random order that hold MOVED tokens, and the slots that they spell."""
    blocks = rng.permutation(SLOTS // tokens)[: MOVED // tokens]
    return blocks, (blocks[:, None] * tokens + np.arange(tokens)).ravel()


def copies_between(sources, targets, src_blocks, dst_blocks, **options):
    """One copy, or one for K and one for V where either side keeps them apart."""
    if len(sources) == len(targets) == 1:
        return [kf.Copy(sources[0], targets[0], src_blocks, dst_blocks, **options)]
    copies = []
    for kv in (0, 1):
        src, src_kv = (sources[kv], None) if len(sources) == 2 else (sources[0], range(kv, kv + 1))
        dst, dst_kv = (targets[kv], None) if len(targets) == 2 else (targets[0], range(kv, kv + 1))
        copies.append(kf.Copy(src, dst, src_blocks, dst_blocks, src_kv=src_kv, dst_kv=dst_kv, **options))
    return copies


def check_conversions(engines, name, shape, tier):
    """Copies from one engine to each. The simulated GPU is slow, so off the host it takes every eighth, in turn."""
    names = list(engines)
    seed = names.index(name)
    rng = np.random.default_rng(seed)
    truth, background = rng.integers(0, 1 << 16, (2, *shape), np.uint16)
    source = Placed(engines[name].store(truth), tier)
    sources = [source.wrap(*part) for part in engines[name].describe(source.array)]
    for other in names if tier == "system" else (names * 2)[seed + 1 : seed + 1 + len(names) : 8]:
        engine = engines[other]
        target = Placed(engine.store(background), tier)
        targets = [target.wrap(*part) for part in engine.describe(target.array)]
        (src_blocks, src_slots), (dst_blocks, dst_slots) = pick(rng, engines[name].tokens), pick(rng, engine.tokens)
        expected = background.copy()

        kf.submit(copies_between(sources, targets, src_blocks, dst_blocks)).wait()
        expected[:, :, dst_slots] = truth[:, :, src_slots]
        assert np.array_equal(target.read(), engine.store(expected)), f"whole blocks to {other}, seed {seed}"

        # As into a sliding layer, a range starts and ends inside blocks, and lands at another offset.
        ranges = {"src_tokens": range(21, 58), "dst_tokens": range(2, 39)}
        kf.submit(copies_between(sources, targets, src_blocks, dst_blocks, **ranges)).wait()
        expected[:, :, dst_slots[2:39]] = truth[:, :, src_slots[21:58]]
        assert np.array_equal(target.read(), engine.store(expected)), f"a token range to {other}, seed {seed}"


@pytest.mark.parametrize("name", KEYS_AND_VALUES)
def test_keys_and_values_convert_to_every_other_layout(name, tier):
    check_conversions(KEYS_AND_VALUES, name, (LAYERS, 2, SLOTS, HEADS, DIM), tier)


@pytest.mark.parametrize("name", LATENTS)
def test_latents_convert_to_every_other_layout(name, tier):
    check_conversions(LATENTS, name, (LAYERS, 1, SLOTS, 1, 576), tier)
