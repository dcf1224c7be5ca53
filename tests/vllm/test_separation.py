"""The same tokens share no blocks where a setting of the engine, or something else in the request, differs."""

import pytest
from PIL import Image
from rig import models
from rig.checks import PROMPT, assert_kept_apart, save, shut_down

ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}
# A model, and two sets of options for it.
DIFFERENCES = {
    "rope_scaling": ("llama", {}, {"hf_overrides": ROPE}),
    "norm_epsilon": ("llama", {}, {"hf_overrides": {"rms_norm_eps": 0.1}}),
    "window": ("sliding", {}, {"hf_overrides": {"sliding_window": 36}}),
    "quantization": ("llama", {}, {"quantization": "fp8_per_tensor"}),
    "dtype": ("llama", {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8", "dtype": "float16"}),
    "kv_dtype": ("llama", {}, {"kv_cache_dtype": "fp8"}),
    "mamba_state_dtype": ("mamba", {"block_size": 32}, {"block_size": 32, "mamba_ssm_cache_dtype": "float32"}),
}


@pytest.mark.parametrize(("name", "options", "other_options"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_another_setting_misses(start, model, name, options, other_options):
    first, second = start(model(name), **options), start(model(name), **other_options)
    local_hit = save(first)
    assert_kept_apart(local_hit, second)
    assert first.generate(PROMPT) == local_hit


def test_another_kv_scale_misses(start, tmp_path):
    folders = [models.save_with_kv_scale(tmp_path / str(scale), scale) for scale in (0.02, 0.03)]
    first, second = (start(folder, kv_cache_dtype="fp8") for folder in folders)
    assert_kept_apart(save(first), second)


def test_settings_that_leave_the_cache_alone_hit(start, model):
    others = {"max_num_seqs": 3, "max_model_len": 256, "kv_cache_memory_bytes": 4 << 20, "seed": 7}
    first, second = start(model("llama")), start(model("llama"), async_scheduling=False, **others)
    local_hit = save(first)
    assert second.generate(PROMPT) == local_hit


def test_another_salt_misses(start, model):
    engine = start(model("llama"))
    salts = [{}, {"cache_salt": "one"}, {"cache_salt": "two"}]
    local_hits = [save(engine, **salt) for salt in salts]
    assert [engine.generate(PROMPT, **salt) for salt in salts] == local_hits


def test_another_image_misses(start, store, tmp_path):
    folder = models.save_vision_model(tmp_path / "model")
    tokens = [models.IMAGE_TOKEN, *PROMPT]
    red, blue = ({"image": Image.new("RGB", (32, 32), color)} for color in ("red", "blue"))
    first = start(folder, skip_tokenizer_init=False)
    local_hit = save(first, tokens, multi_modal_data=red)
    shut_down(first, store)
    second = start(folder, skip_tokenizer_init=False)
    assert_kept_apart(local_hit, second, tokens, multi_modal_data=blue)
    assert second.generate(tokens, multi_modal_data=red) == local_hit


def test_an_engine_that_does_not_hash_images_is_refused(start, tmp_path):
    """With its caches off, vLLM names an image after its request, and those names repeat after a restart."""
    folder = models.save_vision_model(tmp_path / "model")
    engine = start(folder, skip_tokenizer_init=False, enable_prefix_caching=False, mm_processor_cache_gb=0)
    assert "pass --enable-prefix-caching" in engine.failure_to_start()


def test_another_lora_misses(start, store, model, tmp_path):
    one, two = ((f"lora {n}", n, str(models.save_adapter(tmp_path / str(n), n))) for n in (1, 2))
    first = start(model("llama"), enable_lora=True)
    base_hit = save(first)
    lora_hit = save(first, lora=one)
    assert lora_hit != base_hit
    assert_kept_apart(lora_hit, first, lora=two)
    first.forget()
    shut_down(first, store)
    second = start(model("llama"), enable_lora=True)
    assert second.generate(PROMPT, lora=one) == lora_hit
    assert second.generate(PROMPT) == base_hit


def test_another_adapter_at_the_same_path_misses_after_a_restart(start, store, model, tmp_path):
    lora = ("lora", 1, str(models.save_adapter(tmp_path / "adapter", seed=1)))
    first = start(model("llama"), enable_lora=True)
    old = save(first, lora=lora)
    shut_down(first, store)
    models.save_adapter(tmp_path / "adapter", seed=2)
    assert_kept_apart(old, start(model("llama"), enable_lora=True), lora=lora)


@pytest.mark.parametrize("reload", [(2, False), (1, True)], ids=["under_a_new_number", "in_place"])
def test_another_adapter_at_the_same_path_misses_in_a_running_engine(start, model, tmp_path, reload):
    path = str(models.save_adapter(tmp_path / "adapter", seed=1))
    engine = start(model("llama"), enable_lora=True)
    old = save(engine, lora=("lora", 1, path))
    models.save_adapter(tmp_path / "adapter", seed=2)
    number, in_place = reload
    new = engine.generate(PROMPT, lora=("lora", number, path), load_inplace=in_place)
    assert new.cached == 0 and new.logprobs != old.logprobs


def test_an_adapter_that_changed_after_it_was_loaded_saves_nothing_for_the_new_one(start, model, tmp_path):
    lora = ("lora", 1, str(models.save_adapter(tmp_path / "adapter", seed=1)))
    stale = start(model("llama"), enable_lora=True)
    stale.generate(models.prompt(1), lora=lora)
    models.save_adapter(tmp_path / "adapter", seed=2)
    old = save(stale, lora=lora)
    assert_kept_apart(old, start(model("llama"), enable_lora=True), lora=lora)
