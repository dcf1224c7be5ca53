"""Ways to run an engine that the connector must work with, or must refuse."""

import os
import subprocess
import sys

import pytest
from rig.checks import PROMPT, assert_kept_apart, save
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
    assert start(model("llama")).generate(PROMPT + mixed.tokens).cached == 96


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
