"""Block files."""

import errno
import pickle

import kvferry as kf
import numpy as np
import pytest
from support import AXES, SHAPE, contents, numbered, stored


def test_blocks_tags_and_identity_survive_a_reopen(tmp_path, tier):
    path, source = tmp_path / "kv é.kvf", stored(numbered(), tier)
    with kf.create_file(path, like=source, blocks=4, identity="model@1", part_layers=1) as disk:
        kf.copy(source, disk, [5, 2, 0], [0, 3, 1], dst_tags=[2**64 - 1, 7, 8]).wait()
        disk.discard([1])
        disk.flush()
        with pytest.raises(kf.BusyError):
            kf.open_file(path)
    assert disk.closed
    with pytest.raises(kf.Error, match="model@1"):
        kf.open_file(path, identity="model@2")
    with kf.open_file(str(path), read_only=True, buffered=True) as disk:
        assert (disk.identity, disk.part_layers, disk.part_heads, disk.tier) == ("model@1", 1, 2, "file")
        assert disk.read_only and "file" in repr(disk)
        assert disk.entries() == [
            (0, "complete", 2**64 - 1),
            (1, "empty", None),
            (2, "empty", None),
            (3, "complete", 7),
        ]
        assert disk.entries(range(3, 4)) == [(3, "complete", 7)]
        assert kf.checksum(disk, [0, 3]) == kf.checksum(source, [5, 2])
        target = stored(np.zeros(SHAPE, np.int32), tier, "hnd")
        transfer = kf.copy(disk, target, [3, 2, 0], [0, 1, 2], src_tags=[7, 0, 1], order="none")
        with pytest.raises(kf.Error):
            transfer.wait()
        assert [status is None for status in transfer.statuses()] == [True, False, False]
        assert "tag" in str(transfer.reason(2))
        np.testing.assert_array_equal(contents(target)[0], numbered()[2])


def test_leaving_the_with_finishes_writes(tmp_path):
    source = kf.wrap(numbered(), AXES)
    with kf.create_file(tmp_path / "kv", like=source) as disk:
        kf.copy(source, disk, range(6), range(6))
    with kf.open_file(tmp_path / "kv") as disk:
        np.testing.assert_array_equal(contents(disk), numbered())


def test_a_file_is_replaced_only_on_request(tmp_path):
    (path := tmp_path / "kv").write_text("precious")
    with pytest.raises(kf.Error):
        kf.create_file(path, dtype="U8", dim=8)
    with pytest.raises(kf.Error):
        kf.open_file(path)
    assert path.read_text() == "precious"
    with kf.create_file(path, dtype="U8", dim=8, overwrite=True) as disk:
        assert disk.geometry == kf.Geometry(dim=8)


def test_a_close_that_times_out_can_be_repeated(tmp_path):
    source = kf.wrap(numbered(), AXES)
    disk = kf.create_file(tmp_path / "kv", like=source)
    transfer = kf.copy(source, disk, [0], [0], held=True)
    with pytest.raises(kf.TimeoutError):
        disk.close(0.01)
    assert not disk.closed
    transfer.ready(0)
    disk.close()
    assert disk.closed and transfer.wait().poll()


def test_leaving_the_with_cancels_held_stages(tmp_path):
    source = kf.wrap(numbered(), AXES)
    with pytest.raises(ZeroDivisionError), kf.create_file(tmp_path / "kv", like=source) as disk:
        transfer = kf.submit([kf.Copy(source, disk, [stage], [stage], stage=stage) for stage in range(2)], held=True)
        transfer.ready(0)
        transfer.wait(stage=0)
        raise ZeroDivisionError
    assert disk.closed and [transfer.statuses(copy) for copy in range(2)] == [[None], [kf.CancelledError]]


def test_the_callers_own_file(tmp_path):
    source = kf.wrap(numbered(), AXES)
    (path := tmp_path / "plain").write_bytes(bytes(100 + numbered().nbytes))
    with path.open("r+b") as file, kf.File.from_descriptor(file, source.layout, 100) as disk:
        kf.copy(source, disk, range(6), range(6)).wait()
    assert path.read_bytes() == bytes(100) + numbered().tobytes()


def test_file_errors_are_also_pythons_own(tmp_path):
    path, like = tmp_path / "kv.kvf", kf.wrap(numbered(), AXES)
    kf.create_file(path, like=like).close()
    cases = [
        (lambda: kf.open_file(tmp_path / "absent"), kf.NotFoundError, FileNotFoundError, errno.ENOENT),
        (lambda: kf.create_file(tmp_path / "absent/kv", like=like), KeyError, FileNotFoundError, errno.ENOENT),
        (lambda: kf.load(tmp_path / "absent.safetensors"), kf.NotFoundError, FileNotFoundError, errno.ENOENT),
        (lambda: kf.load(tmp_path), kf.NotFoundError, FileNotFoundError, errno.ENOENT),
        (lambda: kf.create_file(path, like=like), kf.InvalidArgumentError, FileExistsError, errno.EEXIST),
        (lambda: kf.open_file(path / "below"), kf.IoError, OSError, errno.ENOTDIR),
    ]
    for attempt, ours, pythons, number in cases:
        with pytest.raises(pythons) as caught:
            attempt()
        for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
            assert isinstance(error, ours) and isinstance(error, pythons) and error.errno == number
            assert str(error) == caught.value.args[0] and str(tmp_path) in str(error)


def test_a_miss_is_counted_and_is_neither_logged_nor_a_missing_file(tmp_path):
    lines, source = [], stored(numbered(), "system")
    with kf.Context(log=lambda *line: lines.append(line)) as context:
        with kf.create_file(tmp_path / "kv.kvf", like=source, buffered=True) as disk:
            kf.copy(source, disk, [0, 1, 2], [0, 1, 2]).wait()
            with pytest.raises(kf.NotFoundError) as caught:
                kf.copy(disk, source, range(4), range(4), context=context).wait()
        counters = context.counters()
    assert not isinstance(caught.value, OSError)
    assert [line for line in lines if line[0] == "error"] == []
    assert (counters["misses"], counters["arrived_bytes"]) == (1, 3 * numbered()[0].nbytes)
    assert (counters["failures"], counters["bytes"]) == (1, 0)
