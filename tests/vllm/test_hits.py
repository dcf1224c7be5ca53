"""A hit in the store is as good as a hit in the engine's own prefix cache, for each kind of cache."""

import pytest
from rig.checks import HIT, PROMPT, assert_right, save, shut_down
from rig.models import MODELS, prompt
from rig.process import wait_until
from rig.setups import PIPELINE, SPLIT_BLOCKS, TENSOR, plain, setups

FINER_HASHES = {"block_size": 32, "prefix_match_unit": 16}


@setups(
    {**plain(*MODELS), "fp8": ("llama", {"kv_cache_dtype": "fp8"}), "split_blocks": ("llama", SPLIT_BLOCKS)},
    exhaustive={
        "float16": ("llama", {"dtype": "float16"}),
        "fp8_with_inline_scales": ("llama", {"kv_cache_dtype": "fp8_per_token_head"}),
        "fp8_in_some_layers": ("llama", {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["1"]}),
        "default_block_size": ("llama", {"block_size": None}),
        "another_hash": ("llama", {"prefix_caching_hash_algo": "sha256_cbor"}),
        "synchronous_scheduling": ("llama", {"async_scheduling": False}),
        "chunked_prefill": ("llama", {"max_num_batched_tokens": 24}),
        "sliding_in_chunks": ("sliding", {"max_num_batched_tokens": 24}),
        "sliding_in_one_group": ("sliding", {"disable_hybrid_kv_cache_manager": True}),
        "shared_layers_with_fast_prefill": ("shared_layers", {"kv_sharing_fast_prefill": True}),
        "mamba_in_chunks": ("mamba", {"max_num_batched_tokens": 48}),
        "mamba_with_split_blocks": ("mamba", SPLIT_BLOCKS),
        "mamba_with_finer_hashes": ("mamba", FINER_HASHES),
        "mamba_without_checkpoints": ("mamba", {"environment": {"TORCH_PLATFORM_NO_CHECKPOINTS": "1"}}),
    },
)
def test_a_hit_equals_a_local_hit_before_and_after_a_restart(start, store, model, name, options):
    alone, first = start(model(name), **options, kv_transfer_config=None), start(model(name), **options)
    local_hit = save(alone)
    # Only once, since a second request could save what the first had missed.
    assert first.generate(PROMPT).cached == 0
    first.forget()
    assert first.generate(PROMPT) == local_hit
    shut_down(first, store)
    assert start(model(name), **options).generate(PROMPT) == local_hit


def test_one_spoiled_block_fails_that_comparison(start, model):
    engine = start(model("llama"))
    local_hit = save(engine)
    for block in range(HIT // 16):
        engine.on_workers("spoil_next_load", block)
        spoiled = engine.generate(PROMPT)
        assert spoiled.cached == local_hit.cached and spoiled != local_hit
        engine.forget()
    assert engine.generate(PROMPT) == local_hit


@setups(plain("llama", "mamba"), exhaustive={"tensor": ("sliding", TENSOR), "pipeline": ("mamba", PIPELINE)})
def test_an_engine_that_is_left_idle_finishes_its_saves(start, store, model, name, options):
    """The other tests' resets would hurry it."""
    idle, busy = start(model(name), **options), start(model(name), **options)
    save(busy, prompt(1), max_tokens=1)
    keys = store.stats()["keys"]
    idle.generate(PROMPT, max_tokens=1)
    wait_until(lambda: store.stats()["keys"] == 2 * keys, "the blocks are saved")
    assert busy.generate(PROMPT) == idle.generate(PROMPT)


@setups(plain("llama"), exhaustive=plain("sliding", "mamba", "mla"))
def test_a_conversation_hits_as_far_as_it_would_locally(start, model, name, options):
    """Each turn's prompt holds the last one and its answer, so the blocks that decoding filled count too."""
    alone = start(model(name), dtype="float32", kv_transfer_config=None, **options)
    engine = start(model(name), dtype="float32", **options)
    tokens = prompt(0, 40)
    for turn in range(1, 5):
        answer = engine.generate(tokens, max_tokens=40)
        assert answer.cached == alone.generate(tokens, max_tokens=40).cached
        assert_right(model(name), tokens, answer)
        engine.forget()
        tokens = tokens + answer.tokens + prompt(turn, 21)
    assert answer.cached > 0


@setups(plain("llama", "sliding", "mamba"), exhaustive={"finer_hashes": ("mamba", FINER_HASHES)})
def test_the_store_continues_a_shorter_local_hit(start, model, name, options):
    engine = start(model(name), dtype="float32", **options)
    tokens = prompt(0, 300)
    local_hit = save(engine, tokens)
    engine.generate(tokens[:85])
    answer = engine.generate(tokens)
    assert answer.cached == local_hit.cached
    assert_right(model(name), tokens, answer)


@setups(plain("llama"), exhaustive=plain("sliding", "mamba"))
def test_a_prompt_of_whole_blocks_hits_as_it_would_locally(start, model, name, options):
    engine = start(model(name), **options)
    local_hit = save(engine, prompt(0, 128))
    assert engine.generate(prompt(0, 128)) == local_hit


def test_a_prompt_that_branches_off_hits_up_to_there(start, model):
    engine = start(model("llama"), dtype="float32")
    save(engine)
    branch = PROMPT[:60] + prompt(1, 40)
    answer = engine.generate(branch)
    assert answer.cached == 48
    assert_right(model("llama"), branch, answer)


def test_the_store_hits_with_the_engines_own_prefix_cache_off(start, model):
    engine = start(model("llama"), dtype="float32", enable_prefix_caching=False)
    assert engine.generate(PROMPT).cached == 0
    engine.forget()
    answer = engine.generate(PROMPT)
    assert answer.cached == HIT
    assert_right(model("llama"), PROMPT, answer)


@pytest.mark.exhaustive
def test_a_producer_only_saves_and_a_consumer_only_loads(start, store, model):
    configs = [{**store.transfer_config(), "kv_role": role} for role in ("kv_producer", "kv_consumer")]
    producer, consumer = (start(model("llama"), kv_transfer_config=config) for config in configs)
    local_hit = save(producer)
    assert consumer.generate(PROMPT) == local_hit
    assert producer.generate(PROMPT).cached == 0
    save(consumer, prompt(1))
    assert consumer.generate(prompt(1)).cached == 0


@pytest.mark.exhaustive
def test_it_hits_under_multi_connector(start, store, model):
    settings = {"connectors": [store.transfer_config()]}
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    engine = start(model("sliding"), kv_transfer_config=config)
    local_hit = save(engine)
    assert engine.generate(PROMPT) == local_hit


@pytest.mark.exhaustive
@pytest.mark.parametrize(("codec", "least", "most"), [("lossless", 1.25, 2), ("none", 0.9, 1)])
@pytest.mark.parametrize("name", ["llama", "sliding", "mla"])
def test_a_bf16_cache_is_packed_unless_the_codec_is_off(start, store, model, name, codec, least, most):
    store.settings["codec"] = codec
    save(start(model(name)))
    stats = store.stats()
    assert least <= stats["raw_bytes"] / stats["stored_bytes"] <= most
