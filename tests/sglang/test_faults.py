"""What the back end does when the store fails, stalls or is cleared."""

import logging
import threading
from unittest import mock

import faults
import host_pools
import kvferry as kf
import pytest
import torch
from host_pools import scramble, values_of
from real_controller import hashes
from sglang.srt.mem_cache.hicache_storage import PoolTransfer

KEYS, FROM, TO = hashes(4), [7, 2, 9, 3], [1, 8, 4, 5]


def restart(attach, rank, **options):
    """Leaves the pages on the disk alone."""
    rank.controller.detach_storage_backend()
    return attach(host_pools.attention, **options)[0]


@pytest.fixture
def saver(attach):
    (rank,) = attach(host_pools.attention)
    scramble(rank.main, 0)
    assert rank.save(KEYS, FROM) == 4
    return rank


def test_a_stalled_read_ends_by_the_deadline_and_never_writes_the_pages_later(attach, saver, caplog):
    rank = restart(attach, saver, settings={"timeout": 1})
    assert rank.save(hashes(2, "newer"), [10, 11]) == 2
    with faults.stalled("prefetch") as reads:
        assert [rank.load(KEYS, TO) for _ in range(3)] == [[False] * 4] * 3
        assert len(reads) == 1 and "the disk took more than 1 s" in caplog.text
        assert rank.load(hashes(2, "newer"), [12, 13]) == [True] * 2
    assert not values_of(rank.main, TO).any()
    assert rank.load(KEYS, TO) == [True] * 4
    assert torch.equal(values_of(rank.main, TO), values_of(saver.main, FROM))


def test_a_stalled_save_ends_by_the_deadline_and_never_stores_the_pages_next_bytes(attach):
    (rank,) = attach(host_pools.attention)
    with faults.stalled("put"), mock.patch("kvferry.sglang._moves._SAVE_SECONDS", 0.2):
        assert rank.save(KEYS, FROM) == 0
        scramble(rank.main, 1)
    assert rank.backend.batch_exists(KEYS) == 0
    assert rank.save(KEYS, FROM) == 4


def test_a_full_disk_leaves_the_memory_tier_and_the_threads_working(attach, store):
    (rank,) = attach(host_pools.attention)
    scramble(rank.main, 0)
    with faults.full_disk():
        for prompt in range(8):
            assert rank.save(hashes(32, prompt), range(32)) == 32
        with pytest.raises(kf.IoError):
            kf.open_store(store).close()
        assert rank.load(hashes(4, 7), range(28, 32)) == [True] * 4
    assert torch.equal(values_of(rank.main, range(28, 32)), values_of(rank.main, range(4)))
    assert rank.controller.dead_storage_workers() == []


def test_a_damaged_page_is_a_miss_and_is_then_saved_again(attach, saver, store):
    saver.controller.detach_storage_backend()
    faults.damage_blocks(store)
    (rank,) = attach(host_pools.attention)
    assert rank.backend.batch_exists(KEYS) == 4
    assert rank.load(KEYS, TO) == [False] * 4 and not values_of(rank.main, TO).any()
    scramble(rank.main, 0)
    assert rank.save(KEYS, FROM) == 4
    rank = restart(attach, rank)
    assert rank.load(KEYS, TO) == [True] * 4
    assert torch.equal(values_of(rank.main, TO), values_of(saver.main, FROM))


def test_pages_that_vanish_after_the_look_up_are_misses(saver, store):
    assert saver.backend.batch_exists(KEYS) == 4
    with kf.open_store(store) as other:
        other.clear()
    assert saver.load(KEYS, TO) == [False] * 4


def test_a_clear_takes_this_models_pages_under_any_sharding_and_no_other_models(attach, saver):
    apart = {"tp_size": 2, "places": [{"node_rank": 0}, {"node_rank": 1}]}
    others = [*attach(host_pools.attention, **apart), *attach(host_pools.attention, seed=1)]
    assert [rank.save(KEYS, FROM) for rank in others] == [4, 4, 4]
    assert saver.controller.clear_storage_backend()
    assert [rank.backend.batch_exists(KEYS) for rank in [saver, *others]] == [0, 0, 0, 4]
    for rank in others:
        rank.controller.detach_storage_backend()
    assert restart(attach, saver).backend.batch_exists(KEYS) == 0


@pytest.mark.parametrize("error", [kf.BusyError("the index is busy"), MemoryError("the index is busy")], ids=type)
def test_no_error_of_the_store_reaches_sglang(saver, monkeypatch, caplog, error):
    def fail(*_arguments, **_options):
        raise error

    for method in "match", "contains", "hold", "put":
        monkeypatch.setattr(kf.Binding, method, fail)
    backend = saver.backend
    assert backend.batch_exists(KEYS) == backend.batch_exists_v2(KEYS, [PoolTransfer("kv")]).kv_hit_pages == 0
    assert backend.batch_set_v1(KEYS, saver.slots(FROM)) == saver.load(KEYS, TO) == [False] * 4
    transfers = [saver.transfer("kv", KEYS, TO)]
    assert backend.batch_set_v2(transfers) == backend.batch_get_v2(transfers) == {"kv": [False] * 4}
    assert caplog.text.count("failed: the index is busy") == 6


@pytest.mark.parametrize("spoil", [lambda slots: slots + 1, lambda slots: slots[:-1], lambda slots: slots + 2**20])
def test_slots_that_are_not_pages_of_the_pool_move_nothing(saver, caplog, spoil):
    before = saver.main.kv_buffer.clone().view(torch.int16)
    assert saver.backend.batch_get_v1(KEYS, spoil(saver.slots(TO))) == [False] * 4
    assert torch.equal(saver.main.kv_buffer.view(torch.int16), before)
    assert [record.levelno for record in caplog.records if record.name == "kvferry"] == [logging.WARNING]


def test_a_batch_larger_than_the_memory_tier_is_saved_and_loaded(attach):
    options = {"page_size": 64, "settings": {"memory": "1MiB", "timeout": 60}}
    (saver,) = attach(host_pools.attention, **options)
    scramble(saver.main, 0)
    assert values_of(saver.main, range(32)).nbytes == 2 << 20
    assert saver.save(hashes(32), range(32)) == 32
    rank = restart(attach, saver, **options)
    assert rank.load(hashes(32), range(32)) == [True] * 32
    assert torch.equal(values_of(rank.main, range(32)), values_of(saver.main, range(32)))


def test_a_prefix_that_was_saved_in_pieces_loses_its_tail_first(attach):
    (rank,) = attach(host_pools.attention, settings={"memory": "2MiB", "disk": 0, "codec": "none"})
    keys = hashes(32)
    for start in range(0, 32, 4):
        rank.save(keys[start : start + 4], range(4), earlier=keys[:start])
    for other in range(200):
        rank.save(hashes(1, other), [0])
        present = [rank.backend.exists(key) for key in keys]
        assert present == sorted(present, reverse=True)
    assert not present[-1]


def test_saves_and_loads_under_eviction_give_no_wrong_page_and_leak_no_hold(attach, store):
    (rank,) = attach(host_pools.attention, settings={"memory": "1MiB", "disk": "2MiB"})
    scramble(rank.main, 0)
    rounds, hits = 300, 0

    def save():
        for prompt in range(rounds):
            rank.save(hashes(4, prompt), range(prompt % 20, prompt % 20 + 4))

    saving = threading.Thread(target=save)
    saving.start()
    while saving.is_alive() or not hits:
        for prompt in range(rounds):
            count = sum(rank.load(hashes(4, prompt), range(28, 32)))
            expected = values_of(rank.main, range(prompt % 20, prompt % 20 + 4))
            assert torch.equal(values_of(rank.main, range(28, 32))[:count], expected[:count])
            hits += count
    for prompt in range(rounds, 4 * rounds):
        rank.save(hashes(4, prompt), range(4))
    assert not any(rank.backend.exists(key) for prompt in range(rounds) for key in hashes(4, prompt))
