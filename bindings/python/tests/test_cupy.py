"""CuPy's arrays and streams."""

import kvferry as kf
import numpy as np
import pytest
from support import AXES, SHAPE, contents, need_real_gpu, numbered, stored

cupy = pytest.importorskip("cupy")

STALL = """extern "C" __global__ void stall(int *data, int count, int value) {
    for (long long start = clock64(); clock64() - start < 60000000;) {}
    for (int i = 0; i < count; i++) data[i] = value;
}"""


@pytest.fixture(autouse=True)
def real_gpu():
    need_real_gpu()


def test_views_and_ids():
    target = cupy.zeros((6, 3, 2, 2, 4, 8), np.int32)
    cache = kf.wrap(target.swapaxes(3, 4), AXES)
    kf.copy(stored(numbered(), "pinned"), cache, [1, 2], cupy.array([5, 0])).wait()
    assert cache.tier == "device"
    np.testing.assert_array_equal(target.get().swapaxes(3, 4)[[5, 0]], numbered()[[1, 2]])


@pytest.mark.parametrize("named", [False, True])
def test_an_offload_follows_the_stream(named):
    gpu, stream = cupy.zeros(SHAPE, np.int32), cupy.cuda.Stream(non_blocking=True)
    cache, stall = kf.wrap(gpu, AXES), cupy.RawKernel(STALL, "stall")
    pool = kf.allocate("universal", like=cache, tier="pinned")
    kf.copy(cache, pool, [0], [0]).wait()
    with stream:
        stall((1,), (1,), (gpu, np.int32(gpu.size), np.int32(7)))
        transfer = None if named else kf.copy(cache, pool, [0], [0])
    (transfer or kf.copy(cache, pool, [0], [0], stream=stream)).wait()
    assert (contents(pool)[0] == 7).all()


def test_loaded_tensors(tmp_path):
    pytest.importorskip("safetensors.numpy").save_file({"w": numbered()}, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(cupy.from_dlpack(kf.load(tmp_path, "cuda")["w"]).get(), numbered())
