"""A signal handler may raise before any bytecode. A trace function stands for one that picks its moment."""

import contextlib
import itertools
import sys
import threading
from pathlib import Path

import kvferry as kf
import numpy as np
import pytest
from safetensors.numpy import save_file

PACKAGE = str(Path(kf.__file__).parent)
# Large enough for a copy to go to the context's threads.
BYTES = 1 << 20


class SignalError(Exception):
    pass


def interrupt(work, step, kind):
    """Runs `work`, and raises `kind` before the package's bytecode number `step`. Says whether it got that far."""
    steps = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            raise kind
        return trace

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    # Python 3.12 traces opcodes only if some frame asked for them before the trace function was set.
    sys._getframe().f_trace_opcodes = True
    try:
        with contextlib.suppress(kind):
            sys.settrace(trace)
            work()
    finally:
        sys.settrace(None)
        sys.unraisablehook = hook
    return next(steps) > step


class Stalled:
    """A context whose one thread can be stopped in its log, so that transfers stay in flight without a handle."""

    def __init__(self):
        self.go, self.stopped = threading.Event(), threading.Event()
        self.context = kf.Context(threads=1, log=self.log, log_level="debug")
        self.scratch = kf.Buffer.allocate(BYTES)

    def log(self, _level, _line):
        if threading.current_thread() is not threading.main_thread():
            self.stopped.set()
            self.go.wait()

    def __enter__(self):
        self.go.clear()
        self.stopped.clear()
        kf.memset(self.scratch, 0, context=self.context)
        assert self.stopped.wait(20)

    def __exit__(self, *_):
        self.go.set()
        self.context.drain(20)


class Owner:
    """Stands for an array. It notes what the memory held when it was let go."""

    def __init__(self, memory, seen):
        self.memory, self.seen = memory, seen

    def __del__(self):
        self.seen.append(int(self.memory[-1]))


def through_a_cache(source, pointer, owners, context):
    layout = kf.Layout("block dim", dtype="U8", blocks=1, dim=BYTES)
    with kf.Cache.borrow(layout, [pointer], BYTES, owner=owners.pop()) as cache:
        kf.fill(cache, [0], value=1, context=context).close()


def through_a_buffer(source, pointer, owners, context):
    kf.copy_bytes(source, kf.Buffer.borrow(pointer, BYTES, owner=owners.pop()), context=context)


def through_an_address(source, pointer, owners, context):
    """The library sees only addresses here, so the transfer must keep the buffer."""
    kf.copy_bytes(source.pointer, kf.Buffer.borrow(pointer, BYTES, owner=owners.pop()), BYTES, context=context)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SignalError])
@pytest.mark.parametrize("write", [through_a_cache, through_a_buffer, through_an_address])
def test_no_signal_frees_memory_that_is_yet_to_be_written(write, kind):
    stalled, source, memory = Stalled(), kf.Buffer.wrap(np.ones(BYTES, np.uint8)), np.zeros(BYTES, np.uint8)
    early = []
    for step in itertools.count():
        memory[-1], seen = 0, []
        owners = [Owner(memory, seen)]
        with stalled:
            work = lambda: write(source, memory.ctypes.data, owners, stalled.context)  # noqa: B023, E731
            interrupted = interrupt(work, step, kind)
            assert memory[-1] == 0
        if seen == [0] and memory[-1] == 1:
            early.append(step)
        if not interrupted:
            break
    assert step > 500 and memory[-1] == 1
    assert early == []


def test_an_interrupted_load_writes_nothing_after_it_has_raised(tmp_path):
    save_file({"ones": np.ones(BYTES, np.uint8)}, tmp_path / "ones.safetensors")
    checkpoint, memory = kf.Checkpoint(tmp_path / "ones.safetensors"), np.zeros(BYTES, np.uint8)
    for step in itertools.count():
        memory[:] = 0
        upload = kf.Upload(checkpoint)
        upload.enqueue("ones", into=memory)
        interrupted = interrupt(upload.finish, step, KeyboardInterrupt)
        memory[:] = 2
        for thread in threading.enumerate():
            if thread.name == "kvferry-load":
                thread.join()
        assert (memory == 2).all(), step
        if not interrupted:
            break
    assert step > 100
