"""A cache that was saved under one parallelism or layout hits under another."""

import pytest
import torch
from rig.checks import HIT, PROMPT, assert_right, save, shut_down
from rig.models import prompt
from rig.setups import PIPELINE, SPLIT_BLOCKS, TENSOR, plain, setups

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


def layout(name):
    return {"VLLM_KV_CACHE_LAYOUT": name}


def both_ways(first, second):
    """A new prompt, the engine that saves it and the one that loads it, for each direction."""
    return [(prompt(0), first, second), (prompt(1), second, first)]


def under(label, options, *names):
    return {f"{name}_{label}": (name, options) for name in names}


@setups(
    under("tensor", TENSOR, "llama") | under("pipeline", PIPELINE, "mamba"),
    exhaustive=under("tensor", TENSOR, "sliding", "mamba", "mla") | under("pipeline", PIPELINE, "llama", "sliding"),
)
def test_a_parallel_engine_hits_after_a_restart(start, store, model, name, options):
    first = start(model(name), **options)
    local_hit = save(first)
    shut_down(first, store)
    assert start(model(name), **options).generate(PROMPT) == local_hit


@setups(
    under("tensor", TENSOR, "llama", "one_kv_head", "sliding", "mamba", "mla") | under("pipeline", PIPELINE, "llama"),
    exhaustive={
        **under("tensor", TENSOR, "mamba_only", "shared_layers", "two_head_sizes"),
        **under("pipeline", PIPELINE, "sliding", "mamba", "mla"),
        **under("both", TENSOR | PIPELINE, "llama"),
        **under("transposed", {"environment": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}}, "mamba"),
    },
)
def test_a_single_engine_shares_blocks_with_one_that_is_cut_otherwise(start, model, name, options):
    other, single = start(model(name), dtype="float32", **options), start(model(name), dtype="float32")
    for tokens, saver, loader in both_ways(other, single):
        save(saver, tokens)
        answer = loader.generate(tokens)
        assert answer.cached == HIT
        assert_right(model(name), tokens, answer)


@pytest.mark.parametrize("dtype", ["auto", "fp8", "fp8_per_token_head"])
def test_bf16_and_fp8_blocks_cross_tensor_parallel_sizes(start, model, dtype):
    engines = [start(model("llama"), kv_cache_dtype=dtype, **options) for options in (TENSOR, {})]
    for tokens, saver, loader in both_ways(*engines):
        expected = save(saver, tokens, max_tokens=1)
        answer = loader.generate(tokens, max_tokens=1)
        assert answer.cached == HIT
        # The ranks round their sums differently. Heads in the wrong order would be off by far more.
        torch.testing.assert_close(torch.tensor(answer.logprobs), torch.tensor(expected.logprobs), atol=0.4, rtol=0)


@pytest.mark.parametrize("name", ["one_kv_head", "mla"])
def test_what_both_ranks_have_is_stored_once(start, store, model, name):
    store.settings["codec"] = "none"
    save(start(model(name)), prompt(0))
    from_one_rank = store.stats()["stored_bytes"]
    save(start(model(name), **TENSOR), prompt(1))
    assert store.stats()["stored_bytes"] == 2 * from_one_rank


def test_each_layout_hits_in_the_blocks_of_every_other(start, model):
    engines = [start(model("llama"), layout(name)) for name in LAYOUTS]
    assert len({str(engine.on_workers("cache_strides")) for engine in engines}) == len(LAYOUTS)
    for seed, saver in enumerate(engines):
        local_hit = save(saver, prompt(seed))
        for loader in engines:
            assert loader.generate(prompt(seed)) == local_hit


@setups(plain("mamba"), exhaustive=plain("sliding", "mla"))
def test_other_models_cross_layouts_too(start, model, name, options):
    engines = [start(model(name), layout(each), **options) for each in ("LBNHC", "BLHNC")]
    for tokens, saver, loader in both_ways(*engines):
        local_hit = save(saver, tokens)
        assert loader.generate(tokens) == local_hit


@pytest.mark.exhaustive
def test_split_blocks_and_whole_ones_hit_in_each_other(start, model):
    split, whole = start(model("llama"), **SPLIT_BLOCKS), start(model("llama"), block_size=32)
    assert split.on_workers("cache_strides") != whole.on_workers("cache_strides")
    for tokens, saver, loader in both_ways(split, whole):
        local_hit = save(saver, tokens)
        assert loader.generate(tokens) == local_hit
