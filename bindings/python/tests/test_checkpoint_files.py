"""Lists of files, variants and warnings. The library's own tests hold the rules for folders."""

import ctypes
import itertools
import json
import os
import shutil
import warnings

import kvferry as kf
import numpy as np
import pytest
from kvferry._library import lib
from safetensors.numpy import save_file


def save(path, **values):
    save_file({name: np.array([value], np.float32) for name, value in values.items()}, path)
    return path


def values(source):
    return [(name, np.asarray(tensor).item()) for name, tensor in kf.load(source).items()]


@pytest.fixture
def stale(tmp_path):
    save(tmp_path / "model.safetensors", x=1)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "gone.safetensors"}}))
    return tmp_path


def test_a_list_of_files_is_read_in_its_order(tmp_path):
    first, second = save(tmp_path / "a", x=1), save(tmp_path / "b", y=2)
    for files in ([second, first], (str(second), bytes(first)), iter([second, first])):
        assert values(files) == [("y", 2), ("x", 1)]
    assert values([first]) == [("x", 1)]


def test_bad_lists_are_refused_by_cause(tmp_path):
    file = save(tmp_path / "a", x=1)
    for files, words in [
        ([], "empty"),
        ([file, 3], r"path\[1\] is 3"),
        ([file, "a\0"], "NUL"),
        (None, "path is None"),
        (kf.Checkpoint(file), "or a list of them"),
        (itertools.repeat(file), "limit of 65536"),
    ]:
        with pytest.raises(kf.InvalidArgumentError, match=words):
            kf.Checkpoint(files)
    with pytest.raises(FileNotFoundError, match="absent"):
        kf.Checkpoint([file, tmp_path / "absent"])


def test_a_variant(tmp_path):
    files = [save(tmp_path / "model.safetensors", x=1), save(tmp_path / "model.fp16.safetensors", x=2)]
    assert values(kf.Checkpoint(tmp_path)) == [("x", 1)]
    assert values(kf.Checkpoint(tmp_path, variant="fp16")) == [("x", 2)]
    assert np.asarray(kf.load(tmp_path, variant="fp16")["x"]).item() == 2
    with pytest.raises(kf.InvalidArgumentError, match="open already"):
        kf.load(kf.Checkpoint(tmp_path), variant="fp16")
    with pytest.raises(FileNotFoundError, match='for "fp16"'):
        kf.Checkpoint(tmp_path, variant="bf16")
    for path, variant in [(tmp_path, 16), (tmp_path, ""), (files, "fp16"), (files[1], "fp16")]:
        with pytest.raises(kf.InvalidArgumentError, match="variant"):
            kf.Checkpoint(path, variant=variant)


@pytest.mark.parametrize(
    "opener",
    [kf.Checkpoint, kf.Upload, kf.load, kf.stream, lambda path: kf.load_into(path, {"x": np.zeros(1, np.float32)})],
)
def test_a_warning_is_issued_once_at_the_callers_line(stale, opener):
    with pytest.warns(kf.CheckpointWarning, match="gone.safetensors") as issued:
        opener(stale)
    assert [warning.filename for warning in issued] == [__file__]


def test_an_open_checkpoint_keeps_its_warnings_and_issues_no_more(stale):
    with pytest.warns(kf.CheckpointWarning) as issued:
        checkpoint = kf.Checkpoint(stale)
    assert checkpoint.warnings == (str(issued[0].message),)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert values(checkpoint) == [("x", 1)]
        with pytest.raises(kf.CheckpointWarning):
            kf.Checkpoint(stale)


def test_the_c_functions_take_null(stale):
    paths, handle = (ctypes.c_char_p * 2)(bytes(stale), None), ctypes.c_void_p()
    assert lib.kvf_checkpoint_warning(None, 0) is None
    for array, count in [(None, 1), (paths, 0), (paths, 2)]:
        status = lib.kvf_checkpoint_open_with(array, count, None, ctypes.byref(handle), None)
        assert (status, handle.value) == (kf.InvalidArgumentError.status, None)
    assert lib.kvf_checkpoint_open_with(paths, 1, None, ctypes.byref(handle), None) == 0
    assert b"stale" in lib.kvf_checkpoint_warning(handle, 0) and lib.kvf_checkpoint_warning(handle, 2**63) is None
    lib.kvf_checkpoint_free(handle)


@pytest.mark.parametrize("swap", [shutil.copy2, os.replace])
def test_a_stream_gives_no_tensor_of_a_file_that_was_swapped_in(tmp_path, swap):
    old, new = tmp_path / "old", tmp_path / "new"
    for value, path in enumerate([old, new]):
        save_file({f"t{number}": np.full(1 << 20, value, np.uint8) for number in range(12)}, path)
        os.utime(path, (1, 1))
    tensors = iter(kf.stream(old, window_bytes=4 << 20))
    next(tensors)
    swap(new, old)
    with pytest.raises(kf.CorruptError, match="after its header was read"):
        for _, tensor in tensors:
            assert not np.asarray(tensor).any()
