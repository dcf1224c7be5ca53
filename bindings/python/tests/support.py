"""What several test files share. NumPy's indexing is the oracle."""

import ctypes
import os
import subprocess
import sys
import textwrap
import time

import kvferry as kf
import numpy as np
import pytest

AXES = "block layer kv token head dim"
SHAPE = (6, 3, 2, 4, 2, 8)


def numbered(shape=SHAPE, dtype=np.int32):
    """An array whose elements all differ, and none is 0."""
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def stored(array, tier, axes="universal"):
    """A cache in `tier` that holds an array of AXES."""
    source = kf.wrap(array, AXES)
    cache = kf.allocate(axes, like=source, tier=tier)
    kf.copy(source, cache, range(len(array)), range(len(array))).wait()
    return cache


def contents(cache, dtype=np.int32):
    """A cache's elements, as an array of AXES."""
    array = np.zeros(cache.geometry, dtype)
    kf.copy(cache, kf.wrap(array, AXES, dtype=cache.dtype), range(len(array)), range(len(array))).wait()
    return array


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def run_script(source, **environment):
    """Runs a program in an interpreter of its own, which must end cleanly and write nothing to stderr."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", textwrap.dedent(source)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def need_real_gpu():
    """The simulated driver serves this library, but not a framework's own kernels."""
    if not kf.has_gpu():
        pytest.skip("there is no GPU")
    if hasattr(ctypes.CDLL("libcuda.so.1"), "simgpu_calls"):
        pytest.skip("the simulated driver cannot run a framework")
