"""A store in one process."""

import array
import asyncio
import gc
import os
import threading
import warnings
import weakref

import kvferry as kf
import numpy as np
import pytest
from support import AXES, SHAPE, contents, eventually, numbered, stored

MIB = 1 << 20
KEYS = [b"k" * length for length in (1, 2, 32, 64)]
BLOCK_BYTES = numbered()[0].nbytes


@pytest.fixture
def store(tmp_path):
    with kf.open_store(tmp_path, 16 * MIB, 32 * MIB) as store:
        yield store


@pytest.fixture
def engine():
    return numbered()


@pytest.fixture
def kv(store, engine):
    """A binding that has the engine's first blocks under KEYS."""
    binding = store.bind(kf.wrap(engine, AXES), identity="model")
    binding.put(KEYS, range(4)).wait()
    return binding


def bind_zeros(store, shape=SHAPE, **options):
    zeros = np.zeros(shape, np.int32)
    return zeros, store.bind(kf.wrap(zeros, AXES), identity="model", **options)


def failures(transfer):
    with pytest.raises(kf.Error):
        transfer.wait()
    return transfer.statuses()


def open_alone(folder, *budgets):
    """Opens a store with new budgets, which would warn if anything still had it open."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return kf.open_store(folder, *budgets)


@pytest.mark.parametrize("codec", ["lossless", "none"])
@pytest.mark.parametrize("memory_bytes", [0, 16 * MIB])
def test_blocks_come_back_in_another_layout_after_a_reopening(tmp_path, tier, codec, memory_bytes):
    with kf.open_store(tmp_path, memory_bytes, 32 * MIB, codec=codec) as store:
        kv = store.bind(stored(numbered(), tier, "nhd"), identity="model")
        assert kv.put(KEYS, [5, 1, 2, 0]).wait().statuses() == [None] * 4
    with kf.open_store(tmp_path) as store:
        assert store.stats()["memory_budget_bytes"] == memory_bytes
        target = stored(np.zeros(SHAPE, np.int32), tier, "hnd")
        kv = store.bind(target, identity="model")
        for blocks in ([0, 1, 2, 3], [4, 3, 5, 0]):
            kv.get(KEYS, blocks).wait()
            assert (contents(target)[blocks] == numbered()[[5, 1, 2, 0]]).all()


@pytest.mark.parametrize(("codec", "packs"), [({}, True), ({"codec": "none"}, False)])
def test_the_codec_is_lossless_unless_another_is_named(tmp_path, codec, packs):
    values = np.random.default_rng(0).normal(size=(1, 4, 2, 16, 8, 128)).astype(np.float32)
    bfloats = (values.view(np.uint32) >> 16).astype(np.uint16)
    with kf.open_store(tmp_path, 16 * MIB, **codec) as store:
        assert store.stats()["packing_ratio"] == 1
        store.bind(kf.wrap(bfloats, AXES, dtype="BF16"), identity="model").put([b"a"], [0]).wait()
        assert (store.stats()["packing_ratio"] > 1.2) == packs


def test_a_miss_fails_its_own_position(store, kv, engine):
    keys = [KEYS[2], b"absent", KEYS[0]]
    assert (kv.match(keys), kv.contains(keys)) == (1, [True, False, True])
    zeros, other = bind_zeros(store)
    assert failures(other.get(keys, [0, 1, 2])) == [None, kf.NotFoundError, None]
    assert (zeros[[0, 2]] == engine[[2, 0]]).all() and not zeros[1].any()
    assert failures(other.prefetch(keys)) == [None, kf.NotFoundError, None]


def test_calls_with_no_keys_do_nothing(kv):
    assert (kv.match([]), kv.contains([]), kv.hold([]).held) == (0, [], [])
    for transfer in (kv.put([], []), kv.get([], np.zeros(0, np.int32)), kv.prefetch([])):
        assert transfer.wait().statuses() == []
    kv.remove([])
    assert kv.match(KEYS) == 4


def test_keys_are_any_bytes_in_any_iterable(kv):
    words = array.array("I", KEYS[2])
    assert kv.match([bytearray(KEYS[0]), memoryview(b"kxkx")[::2], words, np.frombuffer(KEYS[3], np.uint64)]) == 4
    assert kv.match(key for key in KEYS) == kv.match(tuple(KEYS)) == kv.match(dict.fromkeys(KEYS)) == 4
    assert kv.contains(np.full((2, 32), ord("k"), np.uint8)) == [True, True]
    kv.put(iter([b"\0", b"\0\0"]), iter([0, 1])).wait()
    assert kv.contains([b"\0", b"\0\0", b"\0\0\0", b"k\0"]) == [True, True, False, False]


@pytest.mark.parametrize(
    ("keys", "mention"),
    [
        (b"key", r"keys is b'key', of type bytes; pass a list"),
        (bytearray(b"key"), "pass a list"),
        ("key", "keys is 'key', of type str"),
        (7, "keys is 7, of type int"),
        ([b"k", "key"], r"keys\[1\] is 'key', of type str; .* encode"),
        ([b"k", 7], r"keys\[1\] is 7, of type int"),
        ([None], r"keys\[0\] is None"),
        (np.arange(2), r"keys\[0\] is .* of type int64"),
        (np.array(["a"]), r"keys\[0\] is .* encode"),
    ],
)
def test_what_is_no_list_of_bytes_is_a_type_error(kv, keys, mention):
    for method in (kv.match, kv.contains, kv.hold, kv.remove, kv.prefetch, lambda keys: kv.put(keys, [0])):
        with pytest.raises(TypeError, match=mention) as caught:
            method(keys)
        assert isinstance(caught.value, kf.InvalidArgumentError)


def test_only_a_removal_takes_a_set(kv):
    with pytest.raises(TypeError, match="order"):
        kv.match(set(KEYS))
    kv.remove({KEYS[1], b"absent"})
    assert kv.contains(KEYS) == [True, False, True, True]


@pytest.mark.parametrize(
    "blocks",
    [
        [4, 2],
        (4, 2),
        range(4, 0, -2),
        np.array([4, 2]),
        np.array([4, 2], np.int32),
        np.array([4, 2], np.uint8),
        np.array([4, 9, 2])[::2],
    ],
)
def test_blocks_are_ids_of_any_kind(store, kv, engine, blocks):
    zeros, other = bind_zeros(store)
    other.get(KEYS[:2], blocks).wait()
    assert (zeros[[4, 2]] == engine[:2]).all()


@pytest.mark.parametrize(
    ("keys", "blocks", "options", "mention"),
    [
        ([b"a", b""], [0, 1], {}, r"keys\[1\] has 0 bytes"),
        ([b"a" * 257], [0], {}, r"keys\[0\] has 257 bytes"),
        ([b"a"], [0, 1], {}, "2 ids for 1 keys"),
        ([b"a", b"b"], [0], {}, "1 ids for 2 keys"),
        ([b"a"], [6], {}, r"blocks\[0\] is 6"),
        ([b"a"], np.zeros(1), {}, "dtype F64"),
        ([b"a"], [0], {"cast": True}, "no option 'cast'"),
        ([b"a"], [0], {"context": "cpu"}, "pass it to bind"),
        ([b"a"], [6], {"label": "request 7"}, "request 7"),
    ],
)
def test_a_bad_call_is_refused(kv, keys, blocks, options, mention):
    for method in (kv.put, kv.get):
        with pytest.raises(kf.InvalidArgumentError, match=mention):
            method(keys, blocks, **options)
    assert kv.contains([b"a"]) == [False]


def test_shards_make_a_key_together_and_any_other_shard_reads_it(store, engine):
    scheduler = store.bind(kf.wrap(engine, AXES).layout, identity="model")
    for layers in (range(2), range(2, 3)):
        for heads in (range(1), range(1, 2)):
            assert scheduler.match(KEYS) == 0
            part = kf.wrap(engine[:, layers.start : layers.stop, :, :, heads.start : heads.stop], AXES)
            rank = store.bind(part, identity="model", heads=heads, total_heads=2, layers=layers, total_layers=3)
            rank.put(KEYS, range(4)).wait()
    assert scheduler.match(KEYS) == 4 and scheduler.space == rank.space
    zeros, other = bind_zeros(store, (6, 2, 2, 4, 2, 8), layers=range(1, 3), total_layers=3, total_heads=2)
    other.get(KEYS, range(4)).wait()
    assert (zeros[:4] == engine[:4, 1:]).all()
    with pytest.raises(kf.InvalidArgumentError, match="only layouts"):
        scheduler.get(KEYS, range(4))


def test_several_caches_go_under_one_key_each_with_its_own_shard(store, engine):
    scales = numbered((6, 3, 1, 4, 1, 1), np.float32)
    for head in range(2):
        caches = {"values": kf.wrap(engine[..., head : head + 1, :], AXES), "scales": kf.wrap(scales, AXES)}
        shard = {"heads": {"values": range(head, head + 1)}, "total_heads": {"values": 2}}
        store.bind(caches, identity="model", **shard).put(KEYS, range(4)).wait()
    targets = {"scales": np.zeros_like(scales), "values": np.zeros_like(engine)}
    kv = store.bind({name: kf.wrap(each, AXES) for name, each in targets.items()}, identity="model")
    kv.get(KEYS[3:], [0]).wait()
    assert (targets["values"][0] == engine[3]).all() and (targets["scales"][0] == scales[3]).all()


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({"heads": range(2)}, "also pass total_heads"),
        ({"layers": range(3, 6)}, "also pass total_layers"),
        ({"total_heads": 8}, "the cache has 2, so say which with heads="),
        ({"heads": range(0, 4, 2), "total_heads": 8}, r"pass range\(start, stop\)"),
        ({"heads": [0, 1], "total_heads": 8}, r"pass range\(start, stop\)"),
        ({"heads": range(4), "total_heads": 8}, "has 4, but the cache has 2 heads"),
        ({"heads": range(7, 9), "total_heads": 8}, "but total_heads is 8"),
        ({"heads": range(2), "total_heads": 0}, "total_heads is 0"),
        ({"heads": {"typo": range(2)}}, "no cache has that name"),
        ({"identity": ""}, "identity is empty"),
        ({"identity": b"model"}, "pass a string"),
        ({"caches": numbered()}, "`wrap`"),
        ({"caches": {}}, "0 caches"),
        ({"context": 0}, "pass a Context"),
    ],
)
def test_a_bad_bind_is_refused(store, engine, options, mention):
    with pytest.raises(kf.InvalidArgumentError, match=mention):
        store.bind(**{"caches": kf.wrap(engine, AXES), "identity": "model"} | options)


def test_a_bad_open_is_refused(tmp_path):
    with pytest.raises(kf.MissingFileError):
        kf.open_store(tmp_path / "absent")
    for options in ({"memory_bytes": -1}, {"disk_bytes": 2**64 - 1}, {"memory_bytes": 1e9}, {"codec": "zip"}):
        with pytest.raises(kf.InvalidArgumentError, match=next(iter(options))):
            kf.open_store(tmp_path / "absent", **options)
    assert os.listdir(tmp_path) == []


def test_layers_are_stages(store, tier):
    source, target = stored(numbered(), tier), stored(np.zeros(SHAPE, np.int32), tier)
    saver, loader = (store.bind(cache, identity="model") for cache in (source, target))
    put = saver.put(KEYS, range(4), by_layer=True, held=True)
    get = loader.get(KEYS, range(4), by_layer=True, after=put, priority=1)
    for layer in range(3):
        assert loader.match(KEYS) == 0 and not get.poll()
        put.ready(layer)
    for layer in range(3):
        get.wait_stream(stage=layer)
    get.wait()
    assert (contents(target)[:4] == numbered()[:4]).all()


def test_leaving_a_held_put_cancels_it(kv):
    with pytest.raises(kf.CancelledError), kv.put([b"new"], [0], by_layer=True, held=True) as put:
        put.ready(0)
        put.ready(1)
    assert kv.match([b"new"]) == 0


def test_a_transfer_can_be_awaited(kv, engine):
    async def restore():
        return await kv.get(KEYS[:1], [5], nonblocking=True)

    assert asyncio.run(restore()).info().arrived_bytes == BLOCK_BYTES
    assert (engine[5] == engine[0]).all()


@pytest.mark.gpu
def test_a_cache_on_a_gpu_takes_that_gpus_context(tmp_path):
    cache = stored(numbered(), "device")
    with kf.Context(0) as of_store, kf.Context(0) as of_binding:
        cases = [(None, None, kf.default_context(0)), (of_store, None, of_store), (of_store, of_binding, of_binding)]
        for number, (opening, binding, expected) in enumerate(cases):
            with kf.open_store(tmp_path, 16 * MIB, context=opening) as store:
                before = expected.counter("transfers")
                kv = store.bind(cache, identity="model", context=binding)
                kv.put([bytes([number])], [0], stream=kf.STREAM_LEGACY, context=binding).wait()
                assert expected.counter("transfers") > before


def test_a_hold_keeps_keys_from_eviction_until_it_is_closed(tmp_path):
    with kf.open_store(tmp_path, 16 * MIB, codec="none") as store:
        kv = store.bind(kf.allocate("universal", dtype="U8", blocks=1, dim=MIB), identity="model")

        def churn(tag):
            for number in range(64):
                kv.put([b"%s %d" % (tag, number)], [0]).wait()

        kv.put(KEYS[:2], [0, 0]).wait()
        with kv.hold([*KEYS[:3], KEYS[0]]) as held:
            assert (held.count, held.held) == (2, [True, True, False, False])
            churn(b"first")
            assert kv.match(KEYS) == held.count_in_memory() == 2
        churn(b"second")
        assert kv.match(KEYS) == 0


def test_with_no_prefix_keys_after_a_miss_are_held(store, kv):
    held = bind_zeros(store, prefix=False)[1].hold([KEYS[0], b"absent", KEYS[2]])
    assert (held.count, held.held) == (1, [True, False, True])


def test_a_prefetch_brings_keys_into_memory(tmp_path, store, kv, engine):
    store.close()
    with kf.open_store(tmp_path) as store:
        scheduler = store.bind(kf.wrap(engine, AXES).layout, identity="model")
        held = scheduler.hold(KEYS, in_memory=True)
        assert (held.count, held.count_in_memory()) == (4, 0)
        scheduler.prefetch(KEYS[:3], label="early").wait()
        assert held.count_in_memory() == 3
        with pytest.raises(kf.InvalidArgumentError, match="no option 'stream'"):
            scheduler.prefetch(KEYS, stream=1)


def test_the_feed_lists_changes_from_a_cursor(kv):
    feed = kv.feed()
    assert sorted(feed.events) == [("stored", key) for key in KEYS] and not feed.has_dropped
    kv.remove(KEYS[3:])
    kv.clear()
    later = kv.feed(feed.cursor)
    assert later.events == [("evicted", KEYS[3]), ("cleared", b"")]
    assert kv.feed(later.cursor) == ([], later.cursor, False)
    assert kv.feed(1).has_dropped


def test_the_feed_gives_more_than_one_batch(tmp_path):
    keys = [number.to_bytes(4, "little") for number in range(1500)]
    with kf.open_store(tmp_path, 256 * MIB) as store:
        kv = store.bind(kf.allocate("universal", dtype="U8", dim=64), identity="model")
        kv.put(keys, [0] * len(keys)).wait()
        assert sorted(event.key for event in kv.feed().events) == sorted(keys)


def test_spaces_are_listed_and_cleared_apart(store, kv, engine):
    other = store.bind(kf.wrap(engine, AXES), identity="módel")
    assert other.match(KEYS) == 0
    other.put(KEYS[:1], [0]).wait()
    found = [(space.id, space.identity, space.keys, space.block_bytes) for space in store.spaces()]
    assert found == [(other.space, "módel", 1, BLOCK_BYTES), (kv.space, "model", 4, BLOCK_BYTES)]
    store.clear(other.space)
    assert (kv.match(KEYS), other.match(KEYS)) == (4, 0)
    store.clear()
    assert (kv.match(KEYS), store.spaces()) == (0, [])


def test_figures_come_as_a_dict_and_as_text(store, kv):
    failures(kv.get([KEYS[0], b"absent"], [4, 5]))
    expected = {"keys": 4, "raw_bytes": 4 * BLOCK_BYTES, "memory_hits": 1, "misses": 1, "disk_budget_bytes": 32 * MIB}
    assert store.stats().items() >= expected.items()
    assert {"kvferry_store_keys 4", "kvferry_store_misses_total 1"} <= set(store.prometheus_text().splitlines())


def test_verify_finds_damage_and_repairs_it(tmp_path, engine):
    with kf.open_store(tmp_path, 0, 32 * MIB, codec="none") as store:
        kv = store.bind(kf.wrap(engine, AXES), identity="model")
        kv.put(KEYS, range(4)).wait()
        store.flush()
        assert store.verify() == kf.Verification(4, 4 * BLOCK_BYTES, 0, 0)
        row = engine[2, 0, 0, 0, 0].tobytes()
        [path] = [path for path in tmp_path.iterdir() if row in path.read_bytes()]
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(row))
            file.write(bytes(len(row)))
        assert store.verify().damaged_parts == 1 and kv.match(KEYS) == 4
        assert store.verify(repair=True).damaged_parts == 1
        assert kv.contains(KEYS) == [True, True, False, True]


def test_budgets_that_do_not_apply_are_a_warning(tmp_path, store):
    with pytest.warns(RuntimeWarning, match="their budgets stand") as caught:
        kf.open_store(tmp_path, 64 * MIB).close()
    assert [each.filename for each in caught] == [__file__]


def test_closing_ends_bindings_and_holds_and_leaves_the_store(tmp_path, store, kv):
    held = kv.hold(KEYS)
    transfers = [kv.put([b"new"], [0]).wait(), kv.get(KEYS[:1], [5]).wait(), kv.prefetch(KEYS).wait()]
    store.close()
    store.close()
    for method in (store.flush, store.stats, held.count_in_memory, kv.feed, lambda: kv.put(KEYS, range(4))):
        with pytest.raises(kf.InvalidArgumentError, match="is closed"):
            method()
    with open_alone(tmp_path, 32 * MIB, 64 * MIB) as again:
        assert again.stats().items() >= {"memory_budget_bytes": 32 * MIB, "keys": 5}.items()
    assert all(transfer.poll() for transfer in transfers)


def test_a_put_in_flight_outlives_the_close(tmp_path, store, kv):
    put = kv.put([b"late"], [5], held=True)
    store.close()
    put.ready(0)
    put.wait()
    with open_alone(tmp_path, 32 * MIB) as again:
        zeros, kv = bind_zeros(again)
        kv.get([b"late"], [0]).wait()
    assert (zeros[0] == numbered()[5]).all()


def test_bindings_and_holds_keep_what_they_need_alive(tmp_path):
    engine = numbered()
    array_alive = weakref.ref(engine)
    with kf.wrap(engine, AXES) as cache:
        kv = kf.open_store(tmp_path, 16 * MIB).bind(cache, identity="model")
    del engine
    gc.collect()
    kv.put(KEYS, range(4)).wait()
    held = kv.hold(KEYS)
    del kv
    assert held.count_in_memory() == 4 and array_alive() is not None
    del held
    eventually(lambda: array_alive() is None)
    with open_alone(tmp_path, 32 * MIB) as again:
        assert again.stats()["keys"] == 0


def test_an_array_that_has_moved_is_refused(store):
    memory = bytearray(numbered().tobytes())
    kv = store.bind(kf.wrap(np.ndarray(SHAPE, np.int32, memory), AXES), identity="model")
    memory.clear()
    with pytest.raises(kf.InvalidArgumentError, match="has moved"):
        kv.put(KEYS, range(4))


def test_a_close_on_another_thread_only_makes_calls_raise(store, kv):
    rounds, endings = [], []

    def work(block):
        try:
            while True:
                with kv.hold(KEYS):
                    kv.get(KEYS[:1], [block]).wait()
                rounds.append(block)
        except Exception as ending:
            endings.append(str(ending))

    threads = [threading.Thread(target=work, args=(block,)) for block in (4, 5)]
    for thread in threads:
        thread.start()
    eventually(lambda: len(rounds) > 50)
    store.close()
    for thread in threads:
        thread.join()
    assert [ending.endswith("is closed") for ending in endings] == [True, True]
