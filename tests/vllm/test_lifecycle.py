"""Resets, sleep, and settings that must stop the start."""

import kvferry as kf
import pytest
from rig.checks import HIT, PROMPT, assert_right, save, shut_down
from rig.models import prompt
from rig.process import wait_until
from rig.setups import TENSOR, plain, setups


def reset(engine):
    wait_until(lambda: engine.call("reset_prefix_cache", reset_connector=True), "the reset succeeds")


@setups(plain("sliding"), exhaustive={"tensor": ("mamba", TENSOR)})
def test_nothing_from_before_a_reset_is_served_now_or_after_a_restart(start, store, model, name, options):
    engine = start(model(name), **options)
    save(engine, prompt(0))
    save(engine, prompt(1))
    store.flush()
    engine.generate(prompt(2), max_tokens=1)  # Its save may be under way still.
    reset(engine)
    newer = save(engine, prompt(0))
    shut_down(engine, store)
    restarted = start(model(name), **options)
    assert restarted.generate(prompt(0)) == newer
    assert [restarted.generate(prompt(seed)).cached for seed in (1, 2)] == [0, 0]


def test_a_reset_outlives_a_kill_right_after_it(start, store, model):
    engine = start(model("llama"))
    save(engine)
    store.flush()
    reset(engine)
    engine.kill()
    assert start(model("llama")).generate(PROMPT).cached == 0


def test_a_reset_as_an_engines_first_call_takes_what_an_earlier_engine_saved(start, store, model):
    first = start(model("llama"))
    save(first)
    shut_down(first, store)
    second = start(model("llama"))
    reset(second)
    assert second.generate(PROMPT).cached == 0


def test_a_reset_leaves_another_models_blocks(start, model):
    engine, other = start(model("llama")), start(model("sliding"))
    local_hit = save(other)
    save(engine)
    reset(engine)
    assert other.generate(PROMPT) == local_hit


def test_what_was_computed_just_before_a_sleep_hits_on_waking(start, model):
    engine = start(model("llama"), enable_sleep_mode=True, dtype="float32")
    engine.generate(PROMPT, max_tokens=1)
    engine.call("sleep", reset_connector=False)
    engine.call("wake_up")
    answer = engine.generate(PROMPT)
    assert answer.cached == HIT
    assert_right(model("llama"), PROMPT, answer)


def test_a_sleep_that_resets_the_connector_empties_the_store_and_saving_goes_on(start, model):
    engine = start(model("llama"), enable_sleep_mode=True)
    save(engine)
    engine.call("sleep", reset_connector=True)
    engine.call("wake_up")
    local_hit = save(engine)
    assert engine.generate(PROMPT) == local_hit


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memroy": "1GiB"}, 'did you mean "memory"'),
        ({"disk": "lots"}, "\"disk\" is 'lots'; write a size such as"),
    ],
    ids=["misspelt_key", "bad_size"],
)
def test_a_bad_setting_stops_the_start_and_names_the_remedy(start, store, model, settings, message):
    store.settings.update(settings)
    assert message in start(model("llama")).failure_to_start()


def test_a_folder_that_cannot_be_made_stops_the_start(start, store, model):
    store.path.write_text("a file")
    assert "name a new or empty folder" in start(model("llama")).failure_to_start()


def test_an_unknown_version_of_vllm_is_refused(store, monkeypatch):
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    monkeypatch.setattr("vllm.__version__", "0.26.1")
    with pytest.raises(kf.UnsupportedError, match=r"version '0\.26\.1'.*install vLLM 0\.35\.x"):
        KVConnectorFactory.get_connector_class(KVTransferConfig(**store.transfer_config()))
