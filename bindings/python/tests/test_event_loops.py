"""Completion queues, `await`, and transfers that start after others. A held stage stands for a slow transfer."""

import asyncio
import gc
import os
import select
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import kvferry as kf
import numpy as np
import pytest
from support import SHAPE, contents, eventually, numbered, run_script, stored


def held(tier="system", **options):
    target = stored(np.zeros(SHAPE, np.int32), tier)
    return kf.copy(stored(numbered(), tier), target, [0], [1], held=True, **options), target


def eventfds():
    names = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum("eventfd" in name for name in names)


def test_a_queue_gives_tokens_and_statuses_in_batches(tier):
    transfer, target = held(tier, by_layer=True)
    with kf.CompletionQueue() as queue:
        for stage, token in (0, 10), (2, 12), (None, 2**64 - 1):
            queue.watch(transfer, token, stage=stage)
        assert queue.reap(0) == queue.reap(0.06) == select.select([queue], [], [], 0)[0] == []
        threading.Timer(0.01, transfer.ready, [0]).start()
        assert queue.reap() == [(10, None)]
        np.testing.assert_array_equal(contents(target)[1, 0], numbered()[0, 0])
        transfer.cancel()
        with pytest.raises(kf.CancelledError):
            transfer.wait()
        assert select.select([queue], [], [], 0)[0] == [queue]
        assert queue.reap(0, capacity=1) == [(12, kf.CancelledError)]
        assert queue.reap(0) == [kf.Completion(token=2**64 - 1, status=kf.CancelledError)]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda queue, transfer: queue.watch(transfer, -1), "token is -1"),
        (lambda queue, transfer: queue.watch(transfer, 0, stage=1), "stage"),
        (lambda queue, _: queue.watch(queue, 0), "pass a Transfer"),
        (lambda queue, _: queue.reap(0, capacity=0), "capacity is 0"),
        (lambda queue, _: queue.reap(-1), "timeout is -1"),
        (lambda queue, _: queue.close() or queue.fileno(), "closed"),
        (lambda _, transfer: asyncio.run(transfer.wait_async(stage=1)), "stage"),
        (lambda queue, _: held(after=queue), "after is of type CompletionQueue"),
        (lambda _, transfer: transfer.close() or held(after=transfer), "after is closed"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(kf.InvalidArgumentError, match=words):
        call(kf.CompletionQueue(), held()[0])


def test_stages_can_be_awaited(tier):
    async def main():
        transfer, target = held(tier, by_layer=True)
        stages = [asyncio.create_task(transfer.wait_async(stage=stage)) for stage in range(3)]
        asyncio.get_running_loop().call_later(0.01, transfer.ready, 0)
        assert await stages[0] is transfer and not stages[1].done()
        np.testing.assert_array_equal(contents(target)[1, 0], numbered()[0, 0])
        transfer.cancel()
        failures = await asyncio.gather(*stages[1:], return_exceptions=True)
        assert [type(each) for each in failures] == [kf.CancelledError] * 2

    asyncio.run(main())


def test_a_loop_takes_one_descriptor_for_all_its_awaits_and_gives_it_back():
    source, target = stored(numbered(), "system"), stored(np.zeros(SHAPE, np.int32), "system")

    async def main():
        transfers = [kf.copy(source, target, [0], [1], held=True) for _ in range(800)]
        tasks = [asyncio.ensure_future(each.wait_async()) for each in transfers for _ in range(2)]
        await asyncio.sleep(0)
        assert eventfds() == before + 1
        for transfer in transfers:
            transfer.ready(0)
            transfer.wait()
        assert (await asyncio.gather(*tasks))[::2] == transfers

    gc.collect()
    before = eventfds()
    asyncio.run(main())
    assert eventfds() == before


def test_cancelled_awaits_leave_nothing_and_do_not_disturb_the_others():
    async def give_up(transfer, times):
        for _ in range(times):
            task = asyncio.create_task(transfer.wait_async())
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])

    async def main():
        transfer, _ = held()
        patient = asyncio.create_task(transfer.wait_async())
        await give_up(transfer, 10)
        tracemalloc.start()
        await give_up(transfer, 2000)
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert kept < 20_000
        # This one is cancelled when its completion is already waiting for the loop.
        late = asyncio.create_task(transfer.wait_async())
        await asyncio.sleep(0)
        transfer.ready(0)
        transfer.wait()
        asyncio.get_running_loop().call_soon(late.cancel)
        assert await patient is transfer and late.cancelled()

    asyncio.run(main())


def test_a_loop_may_close_under_an_await():
    transfer, _ = held()
    gc.collect()
    before, loop = eventfds(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(transfer.wait_async())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    transfer.ready(0)
    assert asyncio.run(transfer.wait_async()) is transfer and not task.done()
    del task, loop
    gc.collect()
    assert eventfds() == before


def test_loops_on_several_threads_await_one_transfer(tier):
    transfer, _ = held(tier)
    waiting = []

    async def main():
        asyncio.get_running_loop().call_soon(waiting.append, True)
        return await transfer

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(asyncio.run, main()) for _ in range(3)]
        eventually(lambda: len(waiting) == 3)
        transfer.ready(0)
        assert [each.result(20) for each in results] == [transfer] * 3


AWAIT_ONE = """
import asyncio, os, resource, sys
import kvferry as kf
cache = kf.allocate("block dim", dtype="U8", blocks=2, dim=16)

async def await_one():
    transfer = kf.copy(cache, cache, [0], [1], held=True)
    asyncio.get_running_loop().call_later(0.01, transfer.ready, 0)
    print((await transfer).poll(), flush=True)
"""


def test_an_await_needs_no_descriptor_to_spare():
    source = """
import kvferry._awaiting
loop = asyncio.new_event_loop()
resource.setrlimit(resource.RLIMIT_NOFILE, (0, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
loop.run_until_complete(await_one())
"""
    assert run_script(AWAIT_ONE + source) == ["True"]


def test_a_forked_child_awaits_on_a_loop_of_its_own():
    source = """
loop, queue = asyncio.new_event_loop(), kf.CompletionQueue()
loop.run_until_complete(await_one())
if (child := os.fork()) == 0:
    asyncio.run(await_one())
    try:
        queue.reap(0)
    except kf.UnsupportedError as error:
        print("fork" in str(error), flush=True)
    os._exit(0)
print(os.waitpid(child, 0)[1])
loop.run_until_complete(await_one())
"""
    assert run_script(AWAIT_ONE + source) == ["True"] * 3 + ["0", "True"]


def test_a_chain_ends_on_the_disk(tier, tmp_path):
    engine, pool = stored(numbered(), tier), stored(np.zeros(SHAPE, np.int32), "system")

    async def main(disk):
        offload = kf.copy(engine, pool, [4], [0], held=True)
        spill = kf.copy(pool, disk, [0], [2], after=offload)
        flush = disk.start_flush(after=spill)
        with pytest.raises(kf.BusyError):
            spill.info()
        asyncio.get_running_loop().call_later(0.01, offload.ready, 0)
        await flush
        assert (spill.info().arrived_bytes, flush.info().arrived_bytes) == (numbered()[4].nbytes, 0)
        assert spill.info().queued_seconds > offload.info().running_seconds > 0
        # With device memory too, a follower runs beside the stream by default.
        await kf.copy(disk, engine, [2], [5], after=flush)

    with kf.create_file(tmp_path / "blocks", like=engine) as disk:
        asyncio.run(main(disk))
    np.testing.assert_array_equal(contents(engine)[5], numbered()[4])


def test_leaving_a_files_with_cancels_the_held_transfer_that_a_write_follows(tmp_path):
    offload, pool = held()
    with pytest.raises(ZeroDivisionError), kf.create_file(tmp_path / "blocks", like=pool) as disk:
        kf.copy(pool, disk, [2], [0], after=kf.copy(pool, pool, [1], [2], after=offload))
        raise ZeroDivisionError
    with pytest.raises(kf.CancelledError):
        offload.wait()
    with kf.open_file(tmp_path / "blocks") as disk:
        assert disk.entries(range(1))[0].state == "empty"
