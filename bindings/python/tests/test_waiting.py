"""Waits, threads, signals, asyncio, fork, exit, and how long arrays live. A held stage stands for a slow transfer."""

import asyncio
import gc
import os
import select
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import kvferry as kf
import numpy as np
import pytest
from kvferry._library import lib
from support import AXES, SHAPE, contents, eventually, numbered, run_script, stored


def held(tier="system"):
    target = stored(np.zeros(SHAPE, np.int32), tier)
    return kf.copy(stored(numbered(), tier), target, [0], [1], held=True), target


def test_a_timeout_is_not_an_end(tier):
    transfer, target = held(tier)
    for timeout in (0, 0.12):
        with pytest.raises(kf.TimeoutError):
            transfer.wait(timeout)
    assert not transfer.poll() and "in flight" in repr(transfer)
    transfer.ready(0)
    assert transfer.wait(float("inf")).poll()
    np.testing.assert_array_equal(contents(target)[1], numbered()[0])


def test_stages_go_one_by_one(tier):
    source, target = stored(numbered(), tier), stored(np.zeros(SHAPE, np.int32), tier)
    layers = [range(layer, layer + 1) for layer in range(3)]
    copies = [kf.Copy(source, target, [0], [0], src_layers=each, dst_layers=each, stage=each[0]) for each in layers]
    transfer = kf.submit(copies, held=True)
    transfer.ready(0)
    transfer.wait_stream(stage=0)
    assert contents(target)[0].any(axis=(1, 2, 3, 4)).tolist() == [True, False, False]
    transfer.wait(stage=0).cancel()
    with pytest.raises(kf.CancelledError):
        transfer.wait()
    assert [transfer.statuses(copy) for copy in range(3)] == [[None], [kf.CancelledError], [kf.CancelledError]]
    assert isinstance(transfer.reason(0, copy=2), kf.CancelledError)


def test_a_load_by_layer_counts_stages_from_its_first_layer(tier):
    source, target = stored(numbered(), tier), stored(np.zeros(SHAPE, np.int32), tier, "layer_separate")
    transfer = kf.copy(source, target, [4], [1], src_layers=range(1, 3), dst_layers=range(2), by_layer=True, stage=5)
    for stage in 5, 6:
        transfer.wait_stream(stage=stage)
        np.testing.assert_array_equal(contents(target)[1, stage - 5], numbered()[4, stage - 4])
    for stage in 4, 7:
        with pytest.raises(kf.InvalidArgumentError, match=f"stage.* {stage}"):
            transfer.wait(stage=stage)
    assert transfer.wait().statuses() == [None]


@pytest.mark.parametrize("as_object", [False, True])
def test_a_save_by_layer_moves_only_the_layers_that_are_let_go(tier, as_object):
    source, target = stored(numbered(), tier, "layer_separate"), stored(np.zeros(SHAPE, np.int32), tier)
    if as_object:
        transfer = kf.submit([kf.Copy(source, target, [2], [0], by_layer=True)], held=True)
    else:
        transfer = kf.copy(source, target, [2], [0], by_layer=True, held=True)
    # The last layer is still held when the `with` ends, so it must cancel and not wait for ever.
    with pytest.raises(kf.CancelledError), transfer:
        transfer.ready(0)
        transfer.ready(1)
        transfer.wait(stage=0).wait(stage=1)
    np.testing.assert_array_equal(contents(target)[0, :2], numbered()[2, :2])
    assert not contents(target)[0, 2].any()


@pytest.mark.gpu
def test_by_layer_runs_beside_the_stream_by_default():
    source, target = stored(numbered(), "system"), stored(np.zeros(SHAPE, np.int32), "device")
    # On the stream itself, a copy from pageable memory would have to wait.
    with pytest.raises(kf.BusyError):
        kf.copy(source, target, [0], [1], by_layer=True, nonblocking=True, order="on")
    kf.copy(source, target, [0], [1], by_layer=True, nonblocking=True).wait()
    kf.submit([kf.Copy(source, target, [1], [2], by_layer=True)], nonblocking=True).wait()
    np.testing.assert_array_equal(contents(target)[1:3], numbered()[:2])


def test_letting_a_stage_go_costs_no_more_in_a_transfer_of_many():
    def lines_run_by_ready(count):
        src, dst = (kf.wrap(np.zeros((count, 8), np.uint8), "block dim") for _ in range(2))
        transfer = kf.submit([kf.Copy(src, dst, [at], [at], stage=at) for at in range(count)], held=True)
        transfer.ready(0)
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        gc.collect()
        sys.settrace(trace)
        transfer.ready(1)
        sys.settrace(None)
        return len(events)

    assert lines_run_by_ready(1000) <= lines_run_by_ready(10) + 100


def test_calls_release_the_gil():
    # Transfer.wait returns to Python now and then, which would hide a GIL that was kept.
    transfer, _ = held()
    threading.Timer(0.05, transfer.ready, [0]).start()
    assert lib.kvf_transfer_wait(transfer._raw, 20 * 10**9, None) == 0


@pytest.mark.parametrize("wait", [kf.Transfer.wait, lambda _: kf.default_context().drain()], ids=["wait", "drain"])
def test_ctrl_c_interrupts_a_wait(wait):
    transfer, _ = held()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            wait(transfer)
    finally:
        signal.signal(signal.SIGINT, previous)
    transfer.ready(0)
    assert transfer.wait().poll()


def test_asyncio(tier):
    async def main():
        (first, target), (second, _) = held(tier), held(tier)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(first, 0.01)
        asyncio.get_running_loop().call_later(0.01, first.ready, 0)
        asyncio.get_running_loop().call_later(0.02, second.cancel)
        results = await asyncio.gather(first, second, return_exceptions=True)
        assert results[0] is first and isinstance(results[1], kf.CancelledError)
        np.testing.assert_array_equal(contents(target)[1], numbered()[0])
        assert await first is first

    asyncio.run(main())


def test_an_event_fd_becomes_readable_at_the_end():
    transfer, _ = held()
    with open(transfer.event_fd(), "rb", buffering=0) as event:
        assert select.select([event], [], [], 0)[0] == []
        transfer.ready(0)
        assert select.select([event], [], [], 20)[0] == [event] and transfer.poll()


def test_leaving_a_with_waits_or_cancels():
    transfer, target = held()
    with transfer:
        transfer.ready(0)
    assert transfer.closed and contents(target).any()
    transfer, target = held()
    with pytest.raises(ZeroDivisionError), transfer:
        raise ZeroDivisionError
    kf.default_context().drain(20)
    assert not contents(target).any()


def test_an_array_lives_as_long_as_its_cache():
    array = numbered()
    cache, alive = kf.wrap(array, AXES), weakref.ref(array.base)
    del array
    gc.collect()
    np.testing.assert_array_equal(contents(cache), numbered())
    assert alive() is not None
    cache.close()
    eventually(lambda: alive() is None)


def test_an_array_outlives_a_closed_cache_that_is_in_use():
    array, target = numbered(), np.zeros(SHAPE, np.int32)
    with kf.wrap(array, AXES) as cache:
        transfer = kf.copy(cache, kf.wrap(target, AXES), [0], [0], held=True)
    alive = weakref.ref(array.base)
    del array
    gc.collect()
    assert alive() is not None
    transfer.ready(0)
    transfer.wait().close()
    np.testing.assert_array_equal(target[0], numbered()[0])
    eventually(lambda: alive() is None)


def test_a_refused_array_is_not_kept():
    array = np.zeros(8)
    alive = weakref.ref(array)
    with pytest.raises(kf.Error):
        kf.wrap(array, "dim", tier="device", context=kf.Context())
    del array
    gc.collect()
    assert alive() is None


def test_closing_beside_other_threads():
    def use(caches):
        for cache in caches:
            try:
                assert kf.checksum(cache) == expected
            except kf.InvalidArgumentError as error:
                assert "closed" in str(error)
            cache.close()

    expected = kf.checksum(kf.wrap(numbered(), AXES))
    caches = [kf.wrap(numbered(), AXES) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, [caches] * 4))


PRELUDE = """
import os, sys, threading
import kvferry as kf
source = kf.wrap(memoryview(bytearray(64 << 20)).cast("B", (64, 1 << 20)), "block dim")
target = kf.allocate("block dim", like=source, tier=os.environ["TIER"])
ids = range(64)
"""


@pytest.mark.parametrize(
    "ending",
    [
        "kept = [kf.copy(source, target, ids, ids, order='none') for _ in range(4)]",
        "kf.copy(source, target, ids, ids, order='none'); del source, target",
        "kept = kf.copy(source, target, ids, ids, held=True)",
        "kf.copy(source, target, ids, ids, context=kf.Context(target.device, log=lambda *_: 0, log_level='debug'))",
        "threading.Thread(target=kf.copy(source, target, ids, ids, held=True).wait, daemon=True).start(); "
        "threading.excepthook = lambda _: 0",
    ],
    ids=["kept", "dropped", "held", "logged", "awaited"],
)
@pytest.mark.parametrize("tier", ["system", pytest.param("device", marks=pytest.mark.gpu)])
def test_exit_with_transfers_in_flight(ending, tier):
    assert run_script(f"{PRELUDE}{ending}\nprint('end')", TIER=tier) == ["end"]


FORK = """
context = kf.Context(target.device)
flying = kf.copy(source, target, ids, ids, context=context, held=True)
kf.copy(source, target, ids, ids).wait()
if (child := os.fork()) == 0:
    again = lambda: kf.copy(source, target, [0], [0], context=context)
    for attempt in (flying.wait, flying.poll, context.drain, again):
        try:
            attempt()
        except kf.Error as error:
            print("fork" in str(error))
    print(kf.copy(source, source, [0], [1]).wait().poll())
    del flying, context, target
    sys.exit()
status = os.waitpid(child, 0)[1]
flying.ready(0)
print(status, flying.wait().poll())
"""


def test_fork(tier):
    assert run_script(PRELUDE + FORK, TIER=tier) == ["True"] * 5 + ["0", "True"]


def test_importing_needs_no_framework_and_starts_nothing():
    source = """
        import os, sys, kvferry
        print(len(os.listdir("/proc/self/task")), *({"numpy", "torch", "asyncio"} & set(sys.modules)))
    """
    assert run_script(source) == ["1"]
