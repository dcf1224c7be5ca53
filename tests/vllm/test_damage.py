"""A request whose block is lost after its look-up is recomputed and right, and hits the next time."""

from rig.checks import PROMPT, assert_right, save, shut_down
from rig.setups import PIPELINE, TENSOR, setups

each_setup = setups(
    {"llama": ("llama", {}), "mamba": ("mamba", {})},
    exhaustive={"sliding": ("sliding", {}), "tensor": ("llama", TENSOR), "pipeline": ("sliding", PIPELINE)},
)


def assert_recomputes_and_heals(engine, folder, whole_hit):
    assert_right(folder, PROMPT, engine.generate(PROMPT))
    engine.forget()
    healed = engine.generate(PROMPT)
    assert healed.cached == whole_hit
    assert_right(folder, PROMPT, healed)


@each_setup
def test_a_block_that_is_damaged_on_disk(start, store, model, name, options):
    first = start(model(name), dtype="float32", **options)
    local_hit = save(first, max_tokens=1)
    shut_down(first, store)
    store.damage()
    assert_recomputes_and_heals(start(model(name), dtype="float32", **options), model(name), local_hit.cached)
    assert store.stats()["damaged_keys"] == 1


@each_setup
def test_a_block_that_vanishes_just_before_its_load(start, store, model, name, options):
    engine = start(model(name), dtype="float32", **options)
    local_hit = save(engine)
    engine.on_workers("remove_a_key_before_next_load")
    assert_recomputes_and_heals(engine, model(name), local_hit.cached)
    assert store.stats()["misses"] > 0
    assert 'set kv_load_failure_policy to "recompute"' in engine.log()
