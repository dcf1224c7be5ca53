"""Blocks are served only to the weights that computed them."""

import os
import shutil

import pytest
from rig import models
from rig.checks import PROMPT, assert_kept_apart, assert_right, save, shut_down
from safetensors.torch import load_file, save_file

# vLLM's name for a weight that every later layer's cache depends on. With two ranks, each has half of it.
WEIGHT = "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return models.save("llama", tmp_path / "model")


@pytest.fixture
def other_folder(tmp_path):
    return models.save("llama", tmp_path / "other", seed=1)


def replace_all(folder):
    models.save("llama", folder, seed=1)


def change_one_value(folder):
    """In the same inode, with the same size and the same modification time."""
    path = folder / "model.safetensors"
    before = path.stat()
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    weights[WEIGHT][77, 77] += 4
    save_file(weights, folder / "changed", {"format": "pt"})
    path.write_bytes((folder / "changed").read_bytes())
    (folder / "changed").unlink()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_ino, path.stat().st_size) == (before.st_ino, before.st_size)
    models.settled(folder)


@pytest.mark.parametrize("change", [replace_all, change_one_value])
def test_other_weights_at_the_same_path_miss(start, store, folder, change):
    first = start(folder)
    old = save(first)
    shut_down(first, store)
    change(folder)
    assert_kept_apart(old, start(folder))


def test_the_same_weights_at_another_path_hit(start, folder, tmp_path):
    local_hit = save(start(folder))
    copy = models.settled(shutil.copytree(folder, tmp_path / "copy"))
    assert start(copy, served_model_name="another name").generate(PROMPT) == local_hit


def test_dummy_weights_share_with_nobody(start, folder):
    real, first, second = start(folder), start(folder, load_format="dummy"), start(folder, load_format="dummy")
    real_hit = save(real)
    assert_kept_apart(real_hit, first)
    assert second.generate(PROMPT).cached == 0
    assert real.generate(PROMPT) == real_hit


def reload_from_another_path(engine, folder, other_folder):
    engine.on_workers("reload_weights", weights_path=str(other_folder))


def reload_from_the_same_path(engine, folder, other_folder):
    original = (folder / "model.safetensors").rename(folder.parent / "original")
    shutil.copy(other_folder / "model.safetensors", folder)
    engine.on_workers("reload_weights")
    original.replace(folder / "model.safetensors")
    models.settled(folder)


def use_the_update_api(engine, folder, other_folder):
    engine.call("start_weight_update")
    engine.call("update_weights", {"update_info": {"path": str(other_folder / "model.safetensors")}})
    engine.call("finish_weight_update")


def change_in_place(engine, folder, other_folder):
    engine.on_workers("scale_weight", WEIGHT, 2.0)


def change_one_value_in_place(engine, folder, other_folder):
    engine.on_workers("add_to_one_value", WEIGHT, 4.0)


def change_in_place_on_one_rank(engine, folder, other_folder):
    engine.on_workers("scale_weight", WEIGHT, 2.0, rank=1)


@pytest.mark.parametrize(
    ("update", "ranks"),
    [
        (reload_from_another_path, 1),
        pytest.param(reload_from_another_path, 2, marks=pytest.mark.exhaustive),
        (reload_from_the_same_path, 1),
        (use_the_update_api, 1),
        (change_in_place, 1),
        (change_one_value_in_place, 1),
        (change_in_place_on_one_rank, 2),
    ],
)
def test_a_live_update_misses_and_spoils_nothing_for_the_old_weights(start, folder, other_folder, update, ranks):
    engine = start(folder, tensor_parallel_size=ranks, weight_transfer_config={"backend": "file"})
    old = save(engine)
    update(engine, folder, other_folder)
    engine.forget()
    assert_kept_apart(old, engine)

    save(engine, models.prompt(1))
    replica = start(folder, tensor_parallel_size=ranks)
    assert replica.generate(models.prompt(1)).cached == 0
    assert replica.generate(PROMPT) == old


def test_an_update_misses_even_where_nobody_resets_the_prefix_cache(start, folder, other_folder):
    engine = start(folder)
    save(engine)
    reload_from_another_path(engine, folder, other_folder)
    assert engine.generate(PROMPT).cached == 0


def test_what_the_old_weights_left_in_the_engines_cache_is_not_saved_for_the_new(start, folder, other_folder):
    engine, updated = start(folder), start(other_folder, kv_transfer_config=None)
    engine.generate(PROMPT)
    reload_from_another_path(engine, folder, other_folder)
    assert engine.generate(PROMPT + models.prompt(1)).cached > 0, "vLLM itself serves the stale blocks"
    engine.forget()
    assert engine.generate(PROMPT) == updated.generate(PROMPT)


@pytest.mark.parametrize("update", [reload_from_another_path, change_in_place])
def test_an_update_amid_requests_spoils_nothing_for_the_old_weights(start, folder, other_folder, update):
    engine, replica = start(folder, dtype="float32", max_num_seqs=2), start(folder, dtype="float32")
    prompts = [models.prompt(seed) for seed in range(6)]
    engine.enqueue(prompts, max_tokens=40, steps=2)
    update(engine, folder, other_folder)
    answers = engine.answers()
    engine.forget()
    for tokens, answer in zip(prompts, answers, strict=True):
        assert_right(folder, tokens + answer.tokens, replica.generate(tokens + answer.tokens))


def test_an_update_during_a_sleep_misses(start, folder, other_folder):
    """These are a trainer's steps, but for the reset that it should not have turned off."""
    engine = start(folder, enable_sleep_mode=True)
    old = save(engine)
    engine.call("sleep", level=2, reset_connector=False)
    engine.call("wake_up", ["weights"])
    reload_from_another_path(engine, folder, other_folder)
    engine.call("wake_up", ["kv_cache"])
    assert_kept_apart(old, engine)
