"""What the package keeps alive, for how long, and at what cost. Also callbacks at the interpreter's exit."""

import gc
import mmap
import sys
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


def test_nothing_polls_for_what_outlives_its_handle(checkpoint):
    source = """
        import os, sys, time, weakref, _thread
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


@pytest.mark.parametrize("close", [False, True])
def test_a_log_method_does_not_keep_its_object(close):
    server = Server()
    if close:
        server.context.close()
    server.transfer.ready(0)
    server.transfer.wait()
    alive = weakref.ref(server)
    assert server.lines[-1].endswith("done")
    del server
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_a_handle_that_was_finalized_is_refused_to_other_finalizers():
    class Late:
        def __del__(self):
            try:
                outcomes.append(self.layout.geometry.blocks)
            except kf.InvalidArgumentError:
                outcomes.append("refused")

    outcomes = []
    gc.collect()
    # The collector finalizes a cycle's objects from the oldest on.
    layout, late = kf.Layout("block dim", dtype="U8", blocks=7, dim=1), Late()
    late.layout, late.cycle = layout, late
    del layout, late
    gc.collect()
    assert outcomes == ["refused"]


def test_a_wrapped_numpy_array_cannot_be_resized():
    array = np.zeros((4, 64), np.uint8)
    with kf.wrap(array[:2], "block dim"), pytest.raises(ValueError, match="resize"):
        array.resize((4096, 64), refcheck=False)
    array.resize((4096, 64), refcheck=False)


def test_a_mapping_under_a_wrapped_numpy_array_cannot_be_closed():
    mapping = mmap.mmap(-1, 4096)
    with kf.wrap(np.ndarray((4, 1024), np.uint8, mapping), "block dim"), pytest.raises(BufferError):
        mapping.close()
    mapping.close()
