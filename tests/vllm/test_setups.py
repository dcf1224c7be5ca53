"""Ways to run an engine that the connector must work with, or must refuse."""

import os
import subprocess
import sys

import pytest
from rig.checks import HIT, PROMPT, assert_kept_apart, save
from rig.models import prompt

IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def test_importing_kvferry_and_its_entry_point_imports_no_engine():
    program = "import sys, kvferry, kvferry.vllm; print(sorted({'vllm', 'sglang', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", program], env=os.environ, text=True) == "[]\n"


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_an_engine_that_steps_only_for_requests_still_saves_and_resets(start, model, name):
    """Trainers run vLLM so. Nothing finishes a save for it between two calls."""
    engine = start(model(name), IN_PROCESS)
    engine.generate(PROMPT, max_tokens=1)
    assert engine.call("reset_prefix_cache") is True
    engine.on_workers("wipe_cache")
    hit = engine.generate(PROMPT)
    assert hit.cached > 0 and engine.generate(PROMPT) == hit


def test_weights_that_change_just_after_a_reset_keep_one_new_identity(start, model):
    engine = start(model("llama"))
    old = save(engine)
    engine.on_workers("scale_weight", "model.layers.1.self_attn.qkv_proj.weight", 2.0)
    assert_kept_apart(old, engine)
    assert engine.log().count("kvferry: this is now") == 1


def test_a_save_that_waited_for_its_check_is_dropped_if_the_weights_changed(start, store, model):
    engine = start(model("llama"), IN_PROCESS, async_scheduling=False)
    engine.generate(prompt(1))
    engine.enqueue([PROMPT], max_tokens=40, steps=8)
    engine.on_workers("scale_weight", "model.layers.1.self_attn.qkv_proj.weight", 2.0)
    (mixed,) = engine.answers()
    engine.forget()
    assert start(model("llama")).generate(PROMPT + mixed.tokens).cached == HIT


@pytest.mark.parametrize("mishap", ["vanished_block", "reset"])
def test_a_prompt_that_nearly_fills_the_engines_cache_ends_after_a_lost_load(start, model, mishap):
    engine, long_prompt = start(model("llama"), IN_PROCESS, num_gpu_blocks_override=34), prompt(0, 400)
    local_hit = save(engine, long_prompt)
    if mishap == "vanished_block":
        engine.on_workers("remove_a_key_before_next_load")
    engine.enqueue([long_prompt], steps=1)
    if mishap == "reset":
        assert engine.call("reset_prefix_cache")
    (answer,) = engine.answers()
    assert (answer.cached, answer.tokens[0]) == (0, local_hit.tokens[0])


def test_an_answer_is_evicted_before_its_prompt(start, store, model):
    store.settings.update(memory="16MiB", disk=0)
    engine = start(model("llama"))
    answer = engine.generate(prompt(0, 200), max_tokens=200)
    engine.forget()
    left = store.evict_down_to(14)
    assert engine.generate(prompt(0, 200) + answer.tokens).cached == left * 16 > 0


def test_a_queue_of_hits_that_is_larger_than_the_memory_tier_all_come_from_the_disk(start, store, model):
    store.settings.update(memory="2MiB")
    engine, prompts = start(model("llama")), [prompt(seed) for seed in range(60)]
    engine.generate_all(prompts, max_tokens=1)
    engine.forget()
    assert [answer.cached for answer in engine.generate_all(prompts, max_tokens=1)] == [HIT] * len(prompts)
    assert engine.ask("counter", "vllm:kvferry_disk_hit_tokens") > 0


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [
        ("mamba", {"enable_prefix_caching": False}, "pass --enable-prefix-caching"),
        ("llama", {"enable_prefix_caching": False, "enable_chunked_prefill": False}, "pass --enable-prefix-caching"),
    ],
    ids=["states", "prefill_that_may_not_be_causal"],
)
def test_a_set_up_in_which_a_hit_could_be_wrong_is_refused(start, model, name, options, remedy):
    assert remedy in start(model(name), **options).failure_to_start()
