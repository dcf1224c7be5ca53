"""JAX's arrays, on whichever device it chose."""

import os

import kvferry as kf
import numpy as np
import pytest
from support import AXES, contents, numbered

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")


@pytest.mark.parametrize(("name", "dtype"), [("BF16", "bfloat16"), ("F8_E4M3", "float8_e4m3fn"), ("F32", "float32")])
def test_a_result_that_is_still_being_computed(name, dtype):
    array = (jax.numpy.asarray(numbered()) % 13).astype(dtype)
    cache = kf.wrap(array, AXES)
    assert (cache.dtype, cache.locate(0)) == (name, array.unsafe_buffer_pointer())
    assert cache.tier == ("system" if jax.default_backend() == "cpu" else "device")
    assert cache.tier == "device" or os.environ.get("KVFERRY_REQUIRE_GPU") != "1", "JAX did not find the GPU"
    del array
    np.testing.assert_array_equal(contents(cache, jax.numpy.dtype(dtype)).astype(np.int32), numbered() % 13)


def test_arrays_are_never_written():
    cache = kf.wrap(jax.numpy.asarray(numbered()), AXES)
    with pytest.raises(kf.Error, match="read-only"):
        kf.fill(cache)
    assert kf.checksum(cache, jax.numpy.asarray([3, 1])) == kf.checksum(kf.wrap(numbered(), AXES), [3, 1])


def test_loaded_tensors(tmp_path):
    pytest.importorskip("safetensors.numpy").save_file({"w": numbered()}, tmp_path / "model.safetensors")
    loaded = kf.load(tmp_path, "cpu" if jax.default_backend() == "cpu" else "cuda")
    np.testing.assert_array_equal(jax.numpy.from_dlpack(loaded["w"]), numbered())
