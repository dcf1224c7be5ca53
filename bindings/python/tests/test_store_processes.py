"""A store among processes: shared, inherited by a fork, and left at exit."""

import textwrap

import kvferry as kf
import numpy as np
import pytest
from support import AXES, SHAPE, numbered, run_script

KEYS = [b"a", b"b"]
PRELUDE = f"""
import os, kvferry as kf, numpy as np
KEYS, AXES, folder = {KEYS}, {AXES!r}, os.environ["FOLDER"]
engine = np.arange(1, {np.prod(SHAPE)} + 1, dtype=np.int32).reshape({SHAPE})
store = kf.open_store(folder, 16 << 20, 32 << 20)
"""


def run(source, folder):
    return run_script(PRELUDE + textwrap.dedent(source), FOLDER=str(folder))


def restored(store):
    zeros = np.zeros(SHAPE, np.int32)
    store.bind(kf.wrap(zeros, AXES), identity="model").get(KEYS, [0, 1]).wait()
    return zeros[:2]


def test_two_processes_share_the_memory_tier(tmp_path):
    with kf.open_store(tmp_path, 16 << 20, 0) as store:
        kv = store.bind(kf.wrap(numbered()[..., :1, :], AXES), identity="model", heads=range(1), total_heads=2)
        kv.put(KEYS, [3, 4]).wait()
        source = """
            kv = store.bind(kf.wrap(engine[..., 1:, :], AXES), identity="model", heads=range(1, 2), total_heads=2)
            print(kv.match(KEYS))
            kv.put(KEYS, [3, 4]).wait()
            print(kv.match(KEYS), store.stats()["disk_budget_bytes"])
        """
        assert run(source, tmp_path) == ["0", "2", "0"]
        assert sorted(kv.feed().events) == [("stored", key) for key in KEYS]
        assert (restored(store) == numbered()[3:5]).all()


@pytest.mark.parametrize("ending", ["put.wait()", "del store", "del store, kv, put", "store.close()"])
def test_a_store_is_flushed_at_exit(tmp_path, ending):
    source = f"""
        kv = store.bind(kf.wrap(engine, AXES), identity="model")
        put = kv.put(KEYS, [3, 4])
        {ending}
    """
    run(source, tmp_path)
    with kf.open_store(tmp_path) as store:
        assert (restored(store) == numbered()[3:5]).all()


def test_a_forked_child_must_open_the_store_itself(tmp_path):
    source = """
        import sys
        cache = kf.wrap(engine, AXES)
        kv = store.bind(cache, identity="model")
        kv.put(KEYS[:1], [3]).wait()
        held = kv.hold(KEYS)
        if (child := os.fork()) == 0:
            calls = [store.flush, store.stats, store.spaces, store.verify, store.clear, held.count_in_memory, kv.feed]
            calls += [lambda: kv.match(KEYS), lambda: kv.put(KEYS, [0, 1]), lambda: kv.get(KEYS, [0, 1])]
            calls += [lambda: kv.hold(KEYS), lambda: kv.prefetch(KEYS), lambda: store.bind(cache, identity="model")]
            for call in calls:
                try:
                    print("allowed", call())
                except kf.UnsupportedError:
                    pass
            store.close()
            kf.open_store(folder).bind(cache, identity="model").put(KEYS, [3, 4]).wait()
            sys.exit()
        print(os.waitpid(child, 0)[1], kv.match(KEYS), held.count_in_memory())
    """
    assert run(source, tmp_path) == ["0", "2", "1"]
    with kf.open_store(tmp_path) as store:
        assert (restored(store) == numbered()[3:5]).all()


def test_a_close_whose_flush_fails_raises_and_still_leaves(tmp_path):
    source = """
        import resource, warnings
        kv = store.bind(kf.wrap(engine, AXES), identity="model")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        kv.put(KEYS, [3, 4]).wait()
        try:
            store.close()
        except kf.IoError:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            warnings.simplefilter("error")
            print(store.closed, kv.closed, kf.open_store(folder, 32 << 20).stats()["memory_budget_bytes"] >> 20)
    """
    assert run(source, tmp_path) == ["True", "True", "32"]
