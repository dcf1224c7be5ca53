"""What the package keeps alive, for how long, and at what cost. Also callbacks at the interpreter's exit."""

import gc
import mmap
import sys
import threading
import weakref

import kvferry as kf
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import AXES, SHAPE, eventually, numbered, run_script

BUSY_AT_EXIT = """
import os, sys, threading, time
import kvferry as kf

called = threading.Event()

def callback(*_):
    called.set()
    time.sleep(float(os.environ["SLEEP"]))

def load():
    while True:
        kf.load(os.environ["CHECKPOINT"], progress=callback)

def copy():
    context = kf.Context(log=callback, log_level="debug")
    cache = kf.allocate("block dim", dtype="U8", blocks=2, dim=1 << 20)
    while True:
        kf.copy(cache, cache, [0], [1], context=context).wait()

class Lingers:
    # Keeps the dying interpreter alive until the callback has woken up in it.
    def __del__(self, sleep=time.sleep, seconds=float(os.environ["SLEEP"]) + 0.05):
        sleep(seconds)

sys.lingers = Lingers()
threading.Thread(target=globals()[os.environ["WORK"]], daemon=True).start()
called.wait()
print("end")
"""


@pytest.fixture
def checkpoint(tmp_path):
    save_file({"ones": np.ones(1 << 20, np.uint8)}, tmp_path / "ones.safetensors")
    return tmp_path / "ones.safetensors"


@pytest.mark.parametrize("sleep", ["0", "0.02", "1.5"], ids=["quick", "slow", "past-the-grace"])
@pytest.mark.parametrize("work", ["load", "copy"])
def test_exit_while_a_daemon_thread_calls_back(checkpoint, work, sleep):
    assert run_script(BUSY_AT_EXIT, WORK=work, SLEEP=sleep, CHECKPOINT=str(checkpoint)) == ["end"]


def test_the_exit_still_logs_the_transfers_that_it_cancels():
    source = """
        import kvferry as kf
        context = kf.Context(log=lambda _, line: print("cancelled" in line), log_level="debug")
        cache = kf.allocate("block dim", dtype="U8", blocks=2, dim=64)
        kept = kf.copy(cache, cache, [0], [1], context=context, held=True)
    """
    assert run_script(source)[-1] == "True"


def test_every_exit_handler_still_gets_its_callbacks():
    source = """
        import atexit

        @atexit.register
        def last():
            levels, cache = set(), kf.allocate("block dim", dtype="U8", blocks=2, dim=1 << 20)
            kf.fill(cache, context=kf.Context(log=lambda level, _: levels.add(level), log_level="debug")).wait()
            print(*levels)

        import kvferry as kf
    """
    assert run_script(source) == ["debug"]


def test_nothing_polls_for_what_outlives_its_handle(checkpoint):
    source = """
        import os, time, weakref
        import kvferry as kf, numpy as np

        def wakeups():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            lines = [line for each in others for line in open(f"/proc/self/task/{each}/status")]
            return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt_switches"))

        array = np.zeros((2, 64), np.uint8)
        alive = weakref.ref(array)
        with kf.Context() as context, kf.wrap(array, "block dim") as cache:
            transfer = kf.copy(cache, cache, [0], [1], context=context, held=True)
        capsule = kf.load(os.environ["CHECKPOINT"])["ones"].__dlpack__()
        del array
        for _ in range(20):
            before = wakeups()
            time.sleep(0.25)
            if wakeups() == before:
                print("idle", alive() is not None)
                break
        transfer.ready(0)
        while alive() is not None:
            time.sleep(0.01)
    """
    assert run_script(source, CHECKPOINT=str(checkpoint), OPENBLAS_NUM_THREADS="1") == ["idle", "True"]


def test_many_arrays_that_end_at_once_are_all_let_go():
    source, arrays = kf.wrap(numbered(), AXES), [np.zeros(SHAPE, np.int32) for _ in range(sys.getrecursionlimit())]
    # Each owner holds a handle of its own, whose finalizer ends a loan too.
    layout, size = source.layout, arrays[0].nbytes
    targets = [kf.Cache.borrow(layout, [each.ctypes.data], size, owner=kf.Buffer.wrap(each)) for each in arrays]
    transfer = kf.submit([kf.Copy(source, each, [0], [0]) for each in targets], held=True)
    alive = [weakref.ref(each) for each in arrays]
    for target in targets:
        target.close()
    del arrays
    assert all(each() is not None for each in alive)
    transfer.ready(0)
    eventually(lambda: all(each() is None for each in alive))


class Server:
    def __init__(self):
        self.lines = []
        self.context = kf.Context(log=self.log, log_level="debug")
        cache = kf.allocate("block dim", dtype="U8", blocks=2, dim=64)
        self.transfer = kf.copy(cache, cache, [0], [1], context=self.context, held=True)

    def log(self, _level, line):
        self.lines.append(line)


@pytest.mark.parametrize("finish", [False, True])
@pytest.mark.parametrize("close", [False, True])
def test_a_log_method_does_not_keep_its_object(close, finish):
    server = Server()
    if close:
        server.context.close()
    if finish:
        server.transfer.ready(0)
        server.transfer.wait()
        assert server.lines[-1].endswith("done")
    del server
    # A weak reference would not do, since it dies even if a finalizer brings its object back.
    eventually(lambda: gc.collect() >= 0 and not any(type(each) is Server for each in gc.get_objects()))


def test_a_dropped_context_logs_until_its_transfers_end():
    def log(_level, line):
        if threading.current_thread() is not threading.main_thread():
            dropped.wait(20)
            ends.append(line)

    dropped, ends, cache = threading.Event(), [], kf.allocate("block dim", dtype="U8", blocks=2, dim=1 << 20)
    context = kf.Context(threads=1, log=log, log_level="debug")
    for _ in range(3):
        kf.copy(cache, cache, [0], [1], context=context)
    del context, log
    dropped.set()
    eventually(lambda: len(ends) == 3)


def test_the_finalizers_of_a_cycle_can_use_its_handles(checkpoint):
    source = """
        import gc, os
        import kvferry as kf

        class Late:
            def __del__(self):
                print(self.view[-1], self.tensor.tobytes()[-1], kf.submit([self.copy]).wait().poll())

        cache = kf.allocate("block dim", dtype="U8", blocks=2, dim=1 << 20)
        parts = kf.Buffer.allocate(1 << 20).view(), kf.load(os.environ["CHECKPOINT"])["ones"]
        parts += (kf.Copy(cache, cache, [0], [1]),)
        # The collector finalizes a cycle's objects from the oldest on.
        late = Late()
        late.cycle, (late.view, late.tensor, late.copy) = late, parts
        del cache, parts, late
        gc.collect()
    """
    assert run_script(source, CHECKPOINT=str(checkpoint)) == ["0", "1", "True"]


def test_a_wrapped_numpy_array_cannot_be_resized():
    array = np.zeros((4, 64), np.uint8)
    with kf.wrap(array[:2], "block dim"), pytest.raises(ValueError, match="resize"):
        array.resize((4096, 64), refcheck=False)
    array.resize((4096, 64), refcheck=False)


def test_an_array_over_a_mapping_that_was_closed_is_refused():
    mapping = mmap.mmap(-1, 4096)
    cache = kf.wrap(np.ndarray((4, 1024), np.uint8, mapping), "block dim")
    kf.fill(cache).wait()
    mapping.close()
    with pytest.raises(kf.InvalidArgumentError, match="moved or been freed"):
        kf.fill(cache)


def test_an_array_over_a_bytearray_that_grew_is_refused():
    memory = bytearray(4096)
    cache = kf.wrap(np.ndarray((4, 1024), np.uint8, memory), "block dim")
    memory.extend(bytes(64 << 20))
    with pytest.raises(kf.InvalidArgumentError, match="moved or been freed"):
        kf.fill(cache)
