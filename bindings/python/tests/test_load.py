"""Checkpoints, with the safetensors package as the oracle."""

import gc
import os
import signal
import sys
import time
import weakref
from collections.abc import Mapping

import kvferry as kf
import numpy as np
import pytest
from kvferry import _dlpack
from safetensors.numpy import save_file
from support import AXES, SHAPE, contents, eventually, numbered, stored

WEIGHTS = {
    "matrix": numbered((6, 8), np.float32),
    "ids": np.array([4, -1, 99, 2]),
    "scalar": np.array(2.5, np.float16),
    "empty": np.zeros((0, 3), np.float32),
    "mask é\0": np.array([True, False]),
    "": np.array([1], np.uint8),
}
DTYPES = dict(zip(WEIGHTS, ("F32", "I64", "F16", "F32", "BOOL", "U8"), strict=True))


@pytest.fixture
def path(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors", {"format": "np", "note": ""})
    return tmp_path


def test_the_index(path):
    with kf.Checkpoint(path) as checkpoint:
        for name, weight in WEIGHTS.items():
            assert checkpoint[name] == kf.StoredTensor(name, DTYPES[name], weight.shape, weight.nbytes)
        assert set(checkpoint) == set(WEIGHTS)
        assert checkpoint.metadata == {"format": "np", "note": ""}
        assert "other" not in checkpoint and 3 not in checkpoint and checkpoint.get("other") is None


def test_load(path, tier):
    loaded = kf.load(path, tier=tier)
    assert isinstance(loaded, Mapping) and set(loaded) == set(WEIGHTS) and "6 tensors" in repr(loaded)
    for name, weight in WEIGHTS.items():
        assert (loaded[name].dtype, loaded[name].shape, loaded[name].tier) == (DTYPES[name], weight.shape, tier)
        assert loaded[name].tobytes() == weight.tobytes()
    with pytest.raises(kf.NotFoundError, match="other"):
        loaded["other"]


def test_tensors_and_their_exports_outlive_their_set(path):
    with kf.load(path, device="cpu") as loaded:
        tensors = dict(loaded)
    exported = {name: np.from_dlpack(tensor) for name, tensor in tensors.items()}
    assert exported["matrix"].ctypes.data == tensors["matrix"].pointer
    with pytest.raises(BufferError):
        tensors["matrix"].__dlpack__(dl_device=(2, 0))
    del tensors
    gc.collect()
    for name, weight in WEIGHTS.items():
        np.testing.assert_array_equal(exported[name], weight, strict=True)


def test_an_empty_tensor_exports_no_address(path):
    capsule = kf.load(path)["empty"].__dlpack__()
    assert _dlpack.read(capsule)[0].data is None


def test_numpy_takes_a_tensor_where_it_lies(path):
    with kf.load(path) as loaded:
        arrays, matrix = {name: np.asarray(tensor) for name, tensor in loaded.items()}, loaded["matrix"]
    assert arrays["matrix"].ctypes.data == matrix.pointer != np.array(matrix).ctypes.data
    np.testing.assert_array_equal(np.asarray(matrix, np.float64), WEIGHTS["matrix"].astype(np.float64), strict=True)
    del matrix
    gc.collect()
    for name, weight in WEIGHTS.items():
        np.testing.assert_array_equal(arrays[name], weight, strict=True)


def test_numpy_follows_a_tensors_strides(path):
    with kf.Upload(path) as upload:
        upload.enqueue("matrix", into=np.zeros((8, 7), np.float32)[:, 1:].T)
        np.testing.assert_array_equal(np.asarray(upload.finish()["matrix"]), WEIGHTS["matrix"], strict=True)


def test_numpy_needs_ml_dtypes_for_bf16(path, monkeypatch):
    tensor = kf.load(path, dtype="BF16", names=["matrix"])["matrix"]
    with monkeypatch.context() as patch, pytest.raises(kf.UnsupportedError, match="install ml_dtypes"):
        patch.setitem(sys.modules, "ml_dtypes", None)
        np.asarray(tensor)
    expected = WEIGHTS["matrix"].astype(pytest.importorskip("ml_dtypes").bfloat16)
    np.testing.assert_array_equal(np.asarray(tensor), expected, strict=True)


@pytest.mark.gpu
def test_numpy_is_refused_a_device_tensor(path):
    with pytest.raises(kf.UnsupportedError, match="on the GPU"):
        np.asarray(kf.load(path, "cuda")["matrix"])


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_that_nobody_takes_is_released(path, version):
    target = np.zeros((6, 8), np.float32)
    with kf.Upload(path) as upload:
        upload.enqueue("matrix", into=target)
        capsule = upload.finish()["matrix"].__dlpack__(max_version=version)
    alive = weakref.ref(target)
    del target
    time.sleep(0.1)
    assert alive() is not None
    del capsule
    eventually(lambda: alive() is None)


def test_casts(path):
    with pytest.raises(kf.Error, match="ids"):
        kf.load(path, dtype="F16", names=["ids"])
    loaded = kf.load(path, dtype=np.float16, floats_only=True)
    assert loaded["matrix"].tobytes() == WEIGHTS["matrix"].astype(np.float16).tobytes()
    assert loaded["ids"].dtype == "I64"


def test_slices_into_one_buffer(path, tier):
    fused, matrix = kf.Buffer.allocate(6 * 4 * 4, tier), WEIGHTS["matrix"]
    with kf.Upload(kf.Checkpoint(path), None if tier == "system" else 0) as upload:
        for name, first, offset in (("left", 6, 0), ("right", 1, 8)):
            ranges = range(6), range(first, first + 2)
            upload.enqueue("matrix", result_name=name, ranges=ranges, into=fused, offset=offset, strides=(16, 4))
        loaded = upload.finish()
    assert loaded["right"].tobytes() == matrix[:, 1:3].tobytes()
    assert loaded["right"].buffer()[1] == 8
    kf.copy_bytes(fused, result := np.zeros((6, 4), np.float32)).wait()
    np.testing.assert_array_equal(result, matrix[:, [6, 7, 1, 2]])


def test_load_into_casts_follows_strides_and_skips_tied_names(path):
    targets = {name: np.zeros_like(weight) for name, weight in WEIGHTS.items()}
    targets["tied"] = targets["matrix"] = np.zeros((8, 6), np.float16).T
    kf.load_into(path, targets)
    for name, weight in WEIGHTS.items():
        np.testing.assert_array_equal(targets[name], weight)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("lm_head.weight", np.zeros(3), "lm_head.weight"),
        ("matrix", np.zeros((8, 6), np.float32), r"matrix.*\(6, 8\).*\(8, 6\)"),
        ("matrix", np.zeros((6, 8), np.int32), "matrix"),
        ("matrix", np.frombuffer(bytes(192), np.float32).reshape(6, 8), "read-only"),
        ("matrix", np.zeros((6, 8), np.float32)[::-1], "negative strides"),
    ],
)
def test_load_into_refuses_before_any_write(path, name, array, message):
    ids = np.zeros(4, np.int64)
    with pytest.raises(kf.Error, match=message):
        kf.load_into(path, {"ids": ids, name: array})
    assert not ids.any()


def test_the_first_of_two_stored_tied_names_is_loaded(tmp_path):
    save_file({"head": np.full(4, 2.0), "embedding": np.ones(4)}, tmp_path / "model.safetensors")
    tied = np.zeros(4)
    kf.load_into(tmp_path, {"embedding": tied, "head": tied})
    assert tied.tolist() == [1] * 4


def test_progress_and_cancel(path):
    reports, total = [], sum(weight.nbytes for weight in WEIGHTS.values())
    kf.load(path, progress=lambda *report: reports.append(report), release_page_cache=True)
    assert reports[-1] == (total, total)
    with pytest.raises(ZeroDivisionError):
        kf.load(path, progress=lambda *_: 1 / 0)
    upload = kf.Upload(path)
    upload.enqueue_all()
    upload.cancel()
    with pytest.raises(kf.CancelledError):
        upload.finish()


def test_ctrl_c_interrupts_a_load(path):
    def interrupt(*_):
        if not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    sent, previous = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kf.load(path, progress=interrupt)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.gpu
def test_a_device_array_serves_as_ids(path):
    target = stored(np.zeros(SHAPE, np.int32), "device")
    transfer = kf.copy(stored(numbered(), "device", AXES), target, [0, 1, 2, 3], kf.load(path, "cuda")["ids"])
    with pytest.raises(kf.Error):
        transfer.wait()
    assert [status is None for status in transfer.statuses()] == [True, True, False, True]
    expected = np.zeros(SHAPE, np.int32)
    expected[[4, 2]] = numbered()[[0, 3]]
    np.testing.assert_array_equal(contents(target), expected)
