"""Answers stay right, and nothing stays held, when requests are crowded, preempted, aborted or interrupted."""

import random

import pytest
from rig.checks import assert_all_right
from rig.models import prompt
from rig.setups import PIPELINE, SPLIT_BLOCKS, TENSOR, setups


@pytest.fixture
def small_store(store):
    store.settings.update(memory="4MiB", disk=0)
    return store


def generate_and_check(engine, folder, prompts, max_tokens):
    answers = engine.generate_all(prompts, max_tokens)
    assert_all_right(folder, prompts, answers)
    return answers


@setups(
    {"llama": ("llama", {"num_gpu_blocks_override": 20}), "mamba": ("mamba", {"num_gpu_blocks_override": 20})},
    exhaustive={
        "sliding": ("sliding", {"num_gpu_blocks_override": 36}),
        "tensor": ("llama", {"num_gpu_blocks_override": 20, **TENSOR}),
        "pipeline": ("llama", {"num_gpu_blocks_override": 20, **PIPELINE}),
    },
)
def test_preempted_requests_store_nothing_wrong(start, small_store, model, name, options):
    engine = start(model(name), dtype="float32", max_model_len=192, **options)
    prompts = [prompt(seed, 40) for seed in range(4)]
    answers = generate_and_check(engine, model(name), prompts, max_tokens=120)
    assert engine.ask("counter", "vllm:num_preemptions") > 0
    for tokens, answer in zip(prompts, answers, strict=True):
        engine.forget()
        (again,) = generate_and_check(engine, model(name), [tokens + answer.tokens], max_tokens=1)
        assert again.cached > 0
    engine.forget()
    assert small_store.held_keys() == 0


@setups(
    {"llama": ("llama", {}), "sliding": ("sliding", {})},
    exhaustive={"mamba": ("mamba", {}), "tensor": ("llama", TENSOR), "pipeline": ("mamba", PIPELINE)},
)
def test_aborted_requests_store_nothing_wrong(start, small_store, model, name, options):
    """Each round's prompts take the blocks that the last round's were being saved from, or loaded into."""
    engine = start(model(name), dtype="float32", num_gpu_blocks_override=48, max_model_len=192, **options)
    prompts = [prompt(seed) for seed in range(12)]
    for steps in 3, 0, 1:
        for first in range(0, len(prompts), 3):
            engine.enqueue(prompts[first : first + 3], max_tokens=80, steps=steps)
            engine.ask("abort")
    answers = generate_and_check(engine, model(name), prompts, max_tokens=1)
    assert any(answer.cached for answer in answers)
    engine.forget()
    assert small_store.held_keys() == 0


def preempt_all(engine):
    engine.call("reset_prefix_cache", reset_running_requests=True)


def preempt_all_and_reset_the_store(engine):
    engine.call("reset_prefix_cache", reset_running_requests=True, reset_connector=True)


def sleep_and_wake(engine):
    engine.call("sleep", mode="keep", reset_connector=False)
    engine.call("wake_up")


@pytest.mark.parametrize("interrupt", [preempt_all, preempt_all_and_reset_the_store, sleep_and_wake])
@setups({"llama": ("llama", {})}, exhaustive={"mamba": ("mamba", {}), "tensor": ("sliding", TENSOR)})
def test_requests_that_are_interrupted_amid_loads_and_saves_are_right(
    start, small_store, model, name, options, interrupt
):
    engine = start(model(name), dtype="float32", enable_sleep_mode=True, max_num_seqs=3, **options)
    for steps in range(4):
        prompts = [prompt(seed) for seed in range(2 * steps, 2 * steps + 6)]
        engine.enqueue(prompts, max_tokens=8, steps=steps)
        interrupt(engine)
        assert_all_right(model(name), prompts, engine.answers())
        engine.forget()
    assert small_store.held_keys() == 0


@pytest.mark.parametrize("mode", ["abort", "wait"])
@setups({"llama": ("llama", {})}, exhaustive={"tensor": ("mamba", TENSOR)})
def test_no_load_or_save_touches_a_sleeping_cache(start, small_store, model, name, options, mode):
    """The test platform unmaps the cache, so that a copy would end the engine."""
    engine = start(model(name), dtype="float32", enable_sleep_mode=True, max_num_seqs=3, **options)
    for steps in range(4):
        prompts = [prompt(seed) for seed in range(2 * steps, 2 * steps + 6)]
        engine.enqueue(prompts, max_tokens=8, steps=steps)
        engine.call("sleep", mode=mode, reset_connector=False)
        engine.call("wake_up")
        engine.ask("abort")
        generate_and_check(engine, model(name), prompts, max_tokens=1)
        engine.forget()
    assert small_store.held_keys() == 0


@pytest.mark.parametrize("disk", [0, "2MiB"])
@setups(
    {"llama": ("llama", {}), "mamba": ("mamba", {})},
    exhaustive={
        "sliding": ("sliding", {}),
        "sliding_in_chunks": ("sliding", {"max_num_batched_tokens": 48}),
        "two_head_sizes": ("two_head_sizes", {}),
        "finer_hashes": ("mamba", {"block_size": 32, "prefix_match_unit": 16}),
        "split_blocks": ("llama", SPLIT_BLOCKS),
        "tensor": ("mamba", TENSOR),
        "pipeline": ("sliding", PIPELINE),
    },
)
def test_32_requests_at_once_are_right_while_the_store_evicts(start, store, model, name, options, disk):
    """Each prompt continues an earlier one, or branches off it."""
    store.settings.update(memory="2MiB", disk=disk)
    engine = start(model(name), dtype="float32", max_num_seqs=32, num_gpu_blocks_override=96, **options)
    chance = random.Random(0)
    earlier = [prompt(seed, 80) for seed in range(8)]
    for _ in range(4):
        stems = [chance.choice(earlier)[: chance.randrange(40, 200)] for _ in range(32)]
        prompts = [stem + prompt(chance.random(), chance.randrange(1, 60)) for stem in stems]
        generate_and_check(engine, model(name), prompts, max_tokens=3)
        earlier = prompts[-16:]
    stats = store.stats()
    assert stats["evictions"] > 0 and stats["memory_hits"] > 0
