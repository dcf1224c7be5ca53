"""Which CUDA streams a `kf.stream` follows. The work is queued through the driver, so the simulated one serves too."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

import kvferry as kf
import numpy as np
import pytest
from safetensors.numpy import save_file

pytestmark = pytest.mark.gpu

EACH, COUNT = 64 << 10, 40
STALL_MICROSECONDS = 200_000
NON_BLOCKING = 1


@pytest.fixture
def driver():
    cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == cuda.cuCtxPushCurrent_v2(context) == 0
    yield cuda
    assert cuda.cuCtxPopCurrent_v2(byref(context)) == cuda.cuDevicePrimaryCtxRelease_v2(0) == 0


@pytest.fixture
def side(driver):
    stream = c_void_p()
    assert driver.cuStreamCreate(byref(stream), NON_BLOCKING) == 0
    yield stream.value
    assert driver.cuStreamDestroy_v2(stream) == 0


@pytest.mark.parametrize("known_as", ["current", "given", "exported on"])
def test_memory_is_reused_only_after_the_copies_that_read_it(tmp_path, driver, side, known_as):
    save_file({f"{n:02}": np.full(EACH, n, np.uint8) for n in range(COUNT)}, tmp_path / "model.safetensors")
    stream = c_void_p(kf.STREAM_LEGACY if known_as == "current" else side)
    copies, pointers = kf.Buffer.allocate(EACH * COUNT, tier="pinned"), set()

    for name, tensor in kf.stream(tmp_path, 0, 1 << 20, stream=side if known_as == "given" else None):
        if not pointers:
            assert driver.cuLaunchHostFunc(stream, ctypes.CDLL(None).usleep, c_void_p(STALL_MICROSECONDS)) == 0
        if known_as == "exported on":
            tensor.__dlpack__(stream=side)
        pointers.add(tensor.pointer)
        to = c_void_p(copies.pointer + int(name) * EACH)
        assert driver.cuMemcpyAsync(to, c_void_p(tensor.pointer), c_size_t(EACH), stream) == 0

    assert driver.cuStreamSynchronize(stream) == 0
    assert len(pointers) < COUNT / 2
    assert np.array_equal(np.frombuffer(copies.view(), np.uint8), np.arange(COUNT).repeat(EACH))
