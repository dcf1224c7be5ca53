"""Plain bytes, batches and pointer tables."""

import kvferry as kf
import numpy as np
import pytest
from support import SHAPE, numbered


def filled(array, tier):
    buffer = kf.Buffer.allocate(array.nbytes, tier)
    kf.copy_bytes(array, buffer).wait()
    return buffer


def read(buffer):
    kf.copy_bytes(buffer, data := bytearray(buffer.nbytes)).wait()
    return bytes(data)


def pinned_table(addresses):
    table = np.frombuffer(kf.Buffer.allocate(8 * len(addresses), "pinned").view(), np.int64)
    table[:] = addresses
    return table


def test_buffers_arrays_and_addresses(tier):
    buffer = filled(np.zeros(12, np.uint8), tier)
    kf.copy_bytes(b"abcdef", buffer, 3, src_offset=2, dst_offset=1).wait()
    kf.copy_bytes(buffer.pointer, buffer.pointer, 2, src_offset=1, dst_offset=5).wait()
    assert kf.memset(buffer, ord("x"), offset=10).wait().statuses() == [None]
    kf.memset(buffer.pointer + 8, ord("y"), 1).wait()
    kf.copy_bytes(buffer.pointer + 8, buffer, 1).wait()
    assert read(buffer) == b"ycde\0cd\0y\0xx"


def test_zero_bytes_need_no_memory():
    assert kf.copy_bytes(None, None, 0).wait().poll()
    assert kf.copy_bytes(b"", bytearray()).wait().poll()
    assert kf.memset(0, 1, 0).wait().poll()
    assert kf.copy_batch([], [], 16).wait().poll()


def test_refusals():
    target = np.zeros(8, np.uint8)
    for attempt, message in [
        (lambda: kf.copy_bytes(bytes(9), target), "9"),
        (lambda: kf.copy_bytes(target.ctypes.data, target, 4, dst_offset=5), "leave dst"),
        (lambda: kf.copy_bytes(target, b"12345678"), "read-only"),
        (lambda: kf.copy_bytes(target.ctypes.data, b"12345678", 8), "read-only"),
        (lambda: kf.copy_bytes(b"1234", target[::2]), "contiguous"),
        (lambda: kf.copy_bytes(b"1234", target, kind="host_to_device"), "device"),
        (lambda: kf.copy_bytes(target.ctypes.data, target), "nbytes"),
        (lambda: kf.memset(target, 257), "value is 257"),
        (lambda: kf.copy_batch([1, 2], [3], 1), "dst has 1 entries"),
        (lambda: kf.copy_batch([1], [3], [1, 1]), "sizes has 2 entries"),
        (lambda: kf.permute([1], [2], "nhd_stack", "universal", kf.Geometry(kv=2), "F16"), "needs 2"),
        (lambda: kf.round_up(2**64 - 1), "overflow"),
    ]:
        with pytest.raises(kf.Error, match=message):
            attempt()
    assert not target.any()
    assert [kf.round_up(size) for size in (0, 1, 16, 17)] == [0, 16, 16, 32]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["auto", "batch_or_single", "single", "kernel", "tables"])
def test_batches(mode):
    source, target = filled(np.frombuffer(b"abcdefgh", np.uint8), "pinned"), filled(np.zeros(8, np.uint8), "device")
    tables = [source.pointer + 4, source.pointer], [target.pointer, target.pointer + 5], [3, 2]
    if mode == "tables":
        transfer = kf.copy_batch(*map(pinned_table, tables), on_device=True)
    else:
        transfer = kf.copy_batch(*tables, mode=mode, kind="host_to_device", owner=source)
    assert transfer.wait().statuses() == [None, None]
    assert read(target) == b"efg\0\0ab\0"


@pytest.mark.gpu
def test_permute():
    truth = numbered(dtype=np.float32)
    source, target = filled(truth, "device"), filled(np.zeros_like(truth), "device")
    chunks = pinned_table(range(source.pointer, source.pointer + truth.nbytes, truth[0, 0, 0].nbytes))
    blocks = pinned_table(range(target.pointer, target.pointer + truth.nbytes, truth[0].nbytes))
    transfer = kf.permute(chunks, blocks, "nhd_stack", "universal", kf.Geometry(*SHAPE), "F32")
    assert transfer.wait().statuses() == [None] * SHAPE[0]
    assert read(target) == truth.transpose(0, 4, 1, 2, 3, 5).tobytes()
