"""vLLM's own CUDA platform, with its real kernels and its allocator. `vllm-bundle/run tests` runs these."""

import pytest
from rig import checkpoints
from rig.checks import PROMPT, assert_kept_apart, save, shut_down, streamed
from rig.environment import ON_GPU
from rig.models import prompt

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and KVFERRY_REQUIRE_GPU=1")

# Mamba's pages make blocks larger.
LONG_PROMPT = prompt(0, 400)
CACHES = {
    "llama": ("llama", {}),
    "fp8": ("llama", {"kv_cache_dtype": "fp8"}),
    "fp8_with_inline_scales": ("llama", {"kv_cache_dtype": "fp8_per_token_head", "attention_backend": "TRITON_ATTN"}),
    "sliding": ("sliding", {}),
    "two_head_sizes": ("two_head_sizes", {"attention_backend": "TRITON_ATTN"}),
    "mla": ("mla_with_real_heads", {}),
    "mamba": ("mamba", {}),
    "delta_net": ("delta_net", {"additional_config": {"gdn_prefill_backend": "triton"}}),
}


@pytest.mark.parametrize(("name", "options"), CACHES.values(), ids=CACHES)
def test_a_hit_equals_a_local_hit_before_and_after_a_restart(start, store, model, name, options):
    first = start(model(name), **options)
    local_hit = save(first, LONG_PROMPT)
    assert first.generate(LONG_PROMPT) == local_hit
    shut_down(first, store)
    second = start(model(name), **options)
    assert second.generate(LONG_PROMPT) == local_hit
    assert second.ask("counter", "vllm:kvferry_disk_hit_tokens") == local_hit.cached


def test_a_draft_models_blocks_are_saved_too(start, model):
    speculation = {"method": "draft_model", "model": str(model("one_kv_head")), "num_speculative_tokens": 3}
    engine = start(model("llama"), speculative_config=speculation)
    local_hit = save(engine, max_tokens=24)
    assert engine.generate(PROMPT, max_tokens=24) == local_hit


def test_another_layout_and_back_end_hit(start, model):
    first = start(model("llama"), {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}, attention_backend="FLASH_ATTN")
    second = start(model("llama"), {"VLLM_KV_CACHE_LAYOUT": "LBNHC"}, attention_backend="TRITON_ATTN")
    local_hit, hit = save(first), second.generate(PROMPT)
    assert hit.cached == local_hit.cached
    assert hit.logprobs[0] == pytest.approx(local_hit.logprobs[0], abs=0.1)


@pytest.mark.parametrize("is_extensible", [True, False])
def test_the_store_hits_after_sleep(start, model, is_extensible):
    """The extensible cache is vLLM's default: it reserves addresses, and maps memory to them after the warm-up."""
    size = {"kv_cache_memory_bytes": None} if is_extensible else {}
    engine = start(model("llama"), enable_sleep_mode=True, enable_extensible_kv_cache=is_extensible, **size)
    local_hit = save(engine)
    assert engine.generate(PROMPT) == local_hit
    for seed in 1, 2:
        engine.generate(prompt(seed))
        engine.call("sleep", reset_connector=False)
        engine.call("wake_up")
        assert engine.generate(PROMPT) == local_hit
        assert engine.generate(prompt(seed)).cached == local_hit.cached


def test_a_write_into_a_weight_misses_and_a_vanished_block_heals(start, model):
    engine = start(model("llama"))
    old = save(engine)
    engine.on_workers("scale_weight", "model.layers.1.self_attn.qkv_proj.weight", 2.0)
    assert_kept_apart(old, engine)

    local_hit = save(engine, prompt(1))
    engine.on_workers("remove_a_key_before_next_load")
    assert engine.generate(prompt(1)).cached < local_hit.cached
    engine.forget()
    assert engine.generate(prompt(1)).cached == local_hit.cached


@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp8_by_rows"])
def test_our_loader_gives_the_weights_of_the_default_one(compare_loaders, copy_of, kind):
    """The bundle lacks the kernels that repack GPTQ and AWQ weights, so those are compared only on the CPU."""
    folder = copy_of("llama")
    ours = compare_loaders(folder if kind == "bf16" else checkpoints.quantize(folder, kind))
    assert "bytes to cuda\n" in ours.log()


def test_our_loader_streams_a_draft_model_too(compare_loaders, model):
    speculation = {"method": "draft_model", "model": str(model("one_kv_head")), "num_speculative_tokens": 3}
    ours = compare_loaders(model("llama"), speculative_config=speculation)
    assert len(streamed(ours)) == 2
    assert any(name.startswith("draft.") for name in ours.on_workers("weight_digests")[0])
