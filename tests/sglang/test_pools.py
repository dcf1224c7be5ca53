"""Each kind of host pool, saved by some ranks and loaded by others."""

import contextlib
import dataclasses
import functools
import itertools

import host_pools
import kvferry as kf
import pytest
import torch
from host_pools import LAYERS, bytes_of, scramble, values_of
from kvferry.sglang import _server
from real_controller import Rank, acting_as, hashes, resolve, world
from real_server import backend_settings
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_parallel, get_server_args, reset_context
from tiny_models import STATE_OPTIONS

KEYS, FROM, TO = hashes(3), [7, 2, 9], [1, 8, 4]
LAYOUTS = ["layer_first", "page_first", "page_first_direct", "page_head"]
TRAILING = PoolHitPolicy.TRAILING_PAGES


def layout(name):
    return {"hicache_mem_layout": name, "hicache_io_backend": "direct" if name == "page_first_direct" else "kernel"}


def save_all(ranks, pool="kv", seeds=None):
    """Ranks with the same seed have the same bytes."""
    for rank, seed in zip(ranks, seeds or itertools.count(), strict=False):
        scramble(rank.pools[pool], seed)
        others = [] if pool == "kv" else [rank.transfer(pool, KEYS, FROM)]
        assert rank.save(KEYS, FROM, *others) == len(KEYS)


def load_all(ranks, pool="kv"):
    for rank in ranks:
        assert rank.load(KEYS, TO, pool) == [True] * len(KEYS)


def from_factory(config, pool):
    backend = StorageBackendFactory.create_backend("dynamic", config, pool)
    backend.register_mem_pool_host(pool)
    return backend


def spaces(store):
    with kf.open_store(store) as opened:
        return opened.spaces()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("saved", LAYOUTS)
def test_any_layout_loads_what_any_other_saved(attach, saved, dtype):
    pools = functools.partial(host_pools.attention, dtype=dtype)
    (saver,) = attach(pools, **layout(saved))
    save_all([saver])
    for name in LAYOUTS:
        (loader,) = attach(pools, **layout(name))
        assert loader.main.layout == name and loader.backend.batch_exists([*KEYS, "0" * 64]) == 3
        load_all([loader])
        assert torch.equal(values_of(loader.main, TO), values_of(saver.main, FROM))
        assert not values_of(loader.main, set(range(loader.main.page_num)) - set(TO)).any()


def test_the_unified_layout_loads_through_the_factory(attach, monkeypatch):
    (saver,) = attach(host_pools.attention)
    save_all([saver])
    pool = host_pools.unified_attention()
    monkeypatch.setattr("kvferry.sglang._identity.process_start_time", lambda: float(2**33))
    with get_parallel().override(world_group=world()):
        backend = from_factory(saver.controller.storage_config, pool)
    assert backend.batch_get_v1(KEYS, saver.slots(TO)) == [True] * 3
    assert torch.equal(values_of(pool, TO), values_of(saver.main, FROM))
    backend.close()


@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("pools", [host_pools.attention, host_pools.latent])
def test_without_a_server_a_pool_gets_only_its_own_pages(process_group, checkpoint, store, caplog, pools, has_options):
    with acting_as(resolve(checkpoint())):
        rank, other = Rank(pools()), Rank(pools())
    if not has_options:
        reset_context()

    def build(pool, name=None, tp_rank=1):
        flags, settings = (pools is host_pools.latent, False, True), backend_settings(store)
        config = HiCacheStorageConfig(tp_rank, 2, 0, 1, 0, 1, *flags, name, extra_config=settings)
        return contextlib.closing(from_factory(config, pool))

    scramble(rank.main, 0)
    with build(rank.main) as backend:
        assert backend.batch_set_v1(KEYS, rank.slots(FROM)) == [True] * 3
    with build(rank.main) as backend:
        assert backend.batch_get_v1(KEYS, rank.slots(TO)) == [True] * 3
    assert torch.equal(values_of(rank.main, TO), values_of(rank.main, FROM))
    assert "only this host pool will hit" in caplog.text
    for stranger in build(other.main), build(rank.main, name="other"), build(rank.main, tp_rank=0):
        with stranger as backend:
            assert backend.batch_exists(KEYS) == 0


def test_a_pinned_pool_needs_no_gpu(attach, monkeypatch):
    def pinned():
        pools = host_pools.attention()
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr("kvferry._memory.current_device", lambda: pytest.fail("a GPU was asked for"))
        return pools

    (rank,) = attach(pinned)
    save_all([rank])
    load_all([rank])


@pytest.mark.parametrize("v_head_dim", [None, 16])
@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (4, 1), (1, 2), (2, 2)])
def test_ranks_and_stages_make_up_the_whole_cache(attach, store, monkeypatch, tp, pp, v_head_dim):
    monkeypatch.setattr(_server, "_pads_heads", lambda _: False)
    pools = functools.partial(host_pools.attention, v_head_dim=v_head_dim)
    (whole,), savers = attach(pools), attach(pools, tp_size=tp, pp_size=pp, **layout("page_first_direct"))
    stage_layers, rank_heads = LAYERS // pp, max(1, 2 // tp)
    firsts = [(index // tp * stage_layers, index % tp * 2 // tp) for index in range(tp * pp)]
    # The last rank that has to save.
    last = firsts.index(firsts[-1])
    save_all(savers[:last], seeds=[10 * layer + head for layer, head in firsts])
    assert whole.backend.batch_exists(KEYS) == 0
    save_all(savers, seeds=[10 * layer + head for layer, head in firsts])

    loaders = attach(pools, tp_size=tp, pp_size=pp)
    load_all([whole, *loaders])
    for saver, loader, (layer, head) in zip(savers, loaders, firsts, strict=True):
        share = values_of(whole.main, TO)[:, layer : layer + stage_layers, :, head : head + rank_heads]
        assert torch.equal(share, values_of(saver.main, FROM)) and torch.equal(share, values_of(loader.main, TO))
    (space,) = spaces(store)
    assert space.block_bytes == values_of(whole.main, [0]).nbytes


@pytest.mark.parametrize("saved", LAYOUTS[:3])
def test_mla_and_its_indexer_are_stored_once(attach, store, saved):
    options = {"kind": "mla", "page_size": 64}
    savers = attach(host_pools.latent_with_indexer, tp_size=2, **options, **layout(saved))
    (loader,) = attach(host_pools.latent_with_indexer, **options)
    sidecar = PoolTransfer("indexer", indices_from_pool="kv")
    for pool in savers[0].pools.values():
        scramble(pool, 0)
    assert savers[1].save(KEYS, FROM, dataclasses.replace(sidecar)) == 3 and not spaces(store)
    assert savers[0].save(KEYS[:2], FROM[:2], dataclasses.replace(sidecar)) == 2
    assert savers[0].save(KEYS, FROM) == 3
    assert loader.backend.batch_exists_v2(KEYS, [sidecar]).kv_hit_pages == 2

    load_all([loader, savers[1]])
    assert loader.load(KEYS, TO, "indexer") == [True, True, False]
    assert torch.equal(values_of(loader.main, TO), values_of(savers[0].main, FROM))
    assert torch.equal(bytes_of(loader.pools["indexer"], TO[:2]), bytes_of(savers[0].pools["indexer"], FROM[:2]))


@pytest.mark.parametrize(
    ("kind", "widths", "channel_axis"),
    [("mamba", (256, 32, 32), 0), ("gated_deltanet", (64, 64, 256), 0), ("kda", (256, 256, 256), 1)],
)
def test_each_run_of_a_states_channels_is_divided_on_its_own(attach, kind, widths, channel_axis):
    def pools():
        shape = mambaish_config(model_config_of(get_server_args())).mamba2_cache_params.shape
        return host_pools.attention_with_state(shape.temporal, shape.conv[0])

    savers, (whole,) = attach(pools, kind, tp_size=2, **STATE_OPTIONS), attach(pools, kind, **STATE_OPTIONS)
    save_all(savers, "mamba")
    load_all([whole], "mamba")

    halves, loaded = [rank.pools["mamba"] for rank in savers], whole.pools["mamba"]
    recurrent = torch.cat([half.temporal_buffer[FROM] for half in halves], dim=3)
    assert torch.equal(loaded.temporal_buffer[TO].view(torch.int32), recurrent.view(torch.int32))
    runs = [half.conv_buffer[0][FROM].split([each // 2 for each in widths], dim=3 + channel_axis) for half in halves]
    conv = torch.cat([run for pair in zip(*runs, strict=True) for run in pair], dim=3 + channel_axis)
    assert torch.equal(loaded.conv_buffer[0][TO].view(torch.int16), conv.view(torch.int16))


def state_with_more():
    ranks = get_parallel().attn_tp_size
    return host_pools.attention_with_state((8 // ranks, 32, 16), (320 // ranks, 3), extra=[(5,)])


def draft():
    return host_pools.attention() | {"draft": host_pools.attention()["kv"]}


@pytest.mark.parametrize(
    ("pools", "pool", "options"),
    [
        (state_with_more, "mamba", {"kind": "mamba", **STATE_OPTIONS}),
        (draft, "draft", {}),
        (functools.partial(host_pools.attention, total_heads=8), "kv", {}),
        (functools.partial(host_pools.attention, kv_cache_layout="hnd"), "kv", {}),
    ],
    ids=["side states", "a draft model", "heads unlike the configuration's", "a device pool with heads first"],
)
def test_an_unknown_structure_hits_only_under_its_own_sharding(attach, pools, pool, options):
    savers = attach(pools, tp_size=2, **options)
    save_all(savers, pool)
    loaders = attach(pools, tp_size=2, **options)
    load_all(loaders, pool)
    for saver, loader in zip(savers, loaders, strict=True):
        assert torch.equal(bytes_of(loader.pools[pool], TO), bytes_of(saver.pools[pool], FROM))
    for other in attach(pools, **options):
        assert other.load(KEYS, TO, pool) == [False] * 3


@pytest.mark.parametrize("name", LAYOUTS[:3])
def test_opaque_pools_beside_an_empty_main_pool_decide_the_hit(attach, name):
    pools, pool = functools.partial(host_pools.compressed, name), "deepseek_v4_c4"
    savers, (loader,) = attach(pools, "mla", tp_size=2), attach(pools, "mla")
    save_all(savers, pool, seeds=[0, 0])
    more = hashes(5)
    assert loader.backend.batch_exists(more) == 0
    assert loader.backend.batch_exists_v2(more, [PoolTransfer(pool, indices_from_pool="kv")]).kv_hit_pages == 3
    load_all([loader], pool)
    assert torch.equal(bytes_of(loader.pools[pool], TO), bytes_of(savers[0].pools[pool], FROM))


@pytest.mark.parametrize(
    "places",
    [
        [{"attn_tp_rank": 0, "attn_tp_size": 1, "attn_cp_rank": rank, "attn_cp_size": 2} for rank in range(2)],
        [{"node_rank": rank} for rank in range(2)],
    ],
    ids=["context parallelism", "two machines"],
)
def test_ranks_that_cannot_share_keys_each_get_their_own_bytes_back(attach, places):
    savers = attach(host_pools.attention, tp_size=2, places=places)
    save_all(savers[:1])
    assert [rank.backend.batch_exists(KEYS) for rank in savers] == [3, 0]
    save_all(savers)
    load_all(savers)
    for rank in savers:
        assert torch.equal(values_of(rank.main, TO), values_of(rank.main, FROM))
    assert attach(host_pools.attention)[0].backend.batch_exists(KEYS) == 0


def test_a_prefix_is_restorable_only_where_its_whole_window_is_stored(attach):
    (rank,) = attach(lambda: host_pools.attention() | {"swa": host_pools.attention()["kv"]}, "window")
    keys, windows = hashes(10), [0, 2, 3, 4, 6, 8, 9]
    rank.save(keys[:9], range(9), rank.transfer("swa", [keys[at] for at in windows], windows, TRAILING))
    found = rank.backend.batch_exists_v2(keys, [PoolTransfer("swa", keys=["", ""], hit_policy=TRAILING)])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (5, [1, 4, 5])
    assert found.extra_pool_hit_pages == {"kv": 9, "swa": 5}

    groups = PoolTransfer("swa", hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=3)
    found = rank.backend.batch_exists_v2(keys, [groups])
    assert (found.kv_hit_pages, found.extra_pool_hit_pages["swa"]) == (9, 3)
