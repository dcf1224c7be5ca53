"""Packed pools. NumPy's indexing is the oracle."""

import kvferry as kf
import numpy as np
import pytest
from support import AXES, contents, run_script

SHAPE = (6, 3, 2, 16, 2, 128)
BLOCK_BYTES = 2 * int(np.prod(SHAPE[1:]))
ALL = range(SHAPE[0])


def normal(seed):
    """The bits of BF16 values."""
    return (np.random.default_rng(seed).standard_normal(SHAPE, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def engine_of(bits, tier):
    source = kf.wrap(bits, AXES, dtype="BF16")
    engine = kf.allocate("layer_separate", like=source, tier=tier)
    kf.copy(source, engine, ALL, ALL).wait()
    return engine


def pool_for(engine, allocate=kf.allocate, **options):
    tier = "pinned" if engine.tier == "device" else "system"
    return allocate("universal", like=engine, tier=tier, codec="lossless", **options)


def test_every_bit_comes_back_from_less_room(tier):
    bits = normal(0)
    bits[5] = np.arange(BLOCK_BYTES // 2).reshape(SHAPE[1:]) * 40503
    engine = engine_of(bits, tier)
    pool = pool_for(engine, blocks=8)
    assert (pool.codec, engine.codec) == ("lossless", "none")
    assert "packed" in repr(pool)

    kf.copy(engine, pool, [5, 0, 2], [1, 7, 3]).wait()
    expected = np.zeros((8, *SHAPE[1:]), np.uint16)
    expected[[1, 7, 3]] = bits[[5, 0, 2]]
    np.testing.assert_array_equal(contents(pool, np.uint16), expected)
    incompressible, *usual = pool.stored_bytes([1, 7, 3])
    assert BLOCK_BYTES <= incompressible <= 1.03 * BLOCK_BYTES
    assert all(type(room) is int and room < BLOCK_BYTES / 1.42 for room in usual)
    assert engine.stored_bytes(np.array([2])) == [BLOCK_BYTES]


def test_a_shard_loads_by_layer(tier):
    bits = normal(1)
    engine = engine_of(bits, tier)
    pool, rank = pool_for(engine), kf.allocate("hnd", like=engine, heads=1, tier=tier)
    kf.copy(engine, pool, ALL, ALL).wait()
    load = kf.copy(pool, rank, ALL, ALL, src_heads=range(1, 2), by_layer=True)
    load.wait(stage=0)
    load.wait()
    np.testing.assert_array_equal(contents(rank, np.uint16), bits[:, :, :, :, 1:])


@pytest.mark.parametrize("allocate", [kf.allocate, kf.allocate_shared])
def test_a_budget_holds_more_blocks_and_one_that_does_not_fit_fails_alone(tier, allocate):
    bits = normal(2)
    engine = engine_of(bits, tier)
    pool = pool_for(engine, allocate, budget_bytes=int(bits.nbytes / 1.42))
    kf.copy(engine, pool, ALL, ALL).wait()
    kf.fill(engine, [0], "random").wait()
    save = kf.copy(engine, pool, [0, 1], [4, 5])
    with pytest.raises(kf.NoRoomError, match="block 4"):
        save.wait()
    assert save.statuses() == [kf.NoRoomError, None]
    np.testing.assert_array_equal(contents(pool, np.uint16), bits[[0, 1, 2, 3, 4, 1]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"codec": "zstd"}, "lossless"),
        ({"codec": "lossless", "budget_bytes": 0}, "budget_bytes is 0"),
        ({"codec": "lossless", "budget_bytes": "1GiB"}, "budget_bytes"),
        ({"codec": "lossless", "budget_bytes": BLOCK_BYTES * 3}, "holds 4 at most"),
        ({"budget_bytes": 1 << 30}, "only a pool with a codec"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises((kf.InvalidArgumentError, TypeError), match=words):
        kf.allocate("universal", like=engine_of(normal(3), "system"), **options)


def test_a_packed_pool_is_no_array():
    pool = pool_for(engine_of(normal(4), "system"))
    with pytest.raises(kf.UnsupportedError, match="no addresses"):
        pool.locate(0)


def test_a_forked_child_reads_a_pool_with_a_budget_but_does_not_write_it():
    printed = run_script("""
        import os
        import kvferry as kf

        pool = kf.allocate_shared(
            "universal", dtype="BF16", blocks=4, layers=1, kv=1, tokens=16, heads=1, dim=128,
            codec="lossless", budget_bytes=13000,
        )
        kf.fill(pool, [1], "random").wait()
        if os.fork() == 0:
            context = kf.Context(device=None)
            kf.verify(pool, [1], "random", context=context)
            try:
                kf.fill(pool, [2], "random", context=context)
            except kf.UnsupportedError as error:
                print("fork" in str(error), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert printed == ["True"]
