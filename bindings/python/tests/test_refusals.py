"""Bad input raises a kf.Error that names it, and writes nothing."""

import pickle

import kvferry as kf
import numpy as np
import pytest
from support import AXES, SHAPE, numbered

COPIES = [
    ({"dst_blocks": [6]}, r"\[0\] is 6"),
    ({"src_blocks": [-1]}, "-1"),
    ({"src_blocks": [0, 1], "dst_blocks": [2, 2]}, "2"),
    ({"dst_blocks": [2**64]}, r"dst_blocks\[0\] is 18446744073709551616"),
    ({"dst_blocks": np.array([2**64 - 1], np.uint64)}, r"dst_blocks\[0\]"),
    ({"dst_blocks": [1.0]}, r"dst_blocks\[0\] is 1.0"),
    ({"dst_blocks": np.array([1.0])}, "dst_blocks has dtype F64"),
    ({"dst_blocks": np.array([True])}, "dst_blocks has dtype BOOL"),
    ({"dst_blocks": np.array([[1]])}, r"shape \(1, 1\)"),
    ({"dst_blocks": {1}}, "dst_blocks is {1}"),
    ({"dst_blocks": b"\1"}, "dst_blocks"),
    ({"dst_blocks": 1}, "dst_blocks is 1"),
    ({"dst_blocks": "1"}, "dst_blocks"),
    ({"dst_blocks": range(2**62)}, "dst_blocks"),
    ({"dst_blocks": None}, "dst_blocks or dst_slots"),
    ({"dst_slots": [0]}, "dst_blocks or dst_slots"),
    ({"src": numbered()}, "src is of type ndarray"),
    ({"dst": None}, "dst is of type NoneType"),
    ({"src_layers": range(0, 3, 2)}, r"src_layers is range\(0, 3, 2\)"),
    ({"src_layers": range(-1, 2)}, "src_layers"),
    ({"src_layers": range(2, 1)}, "src_layers"),
    ({"src_layers": (0, 3)}, "src_layers"),
    ({"src_layers": range(1)}, "layer"),
    ({"dst_tags": [1, 2]}, "dst_tags has 2 tags"),
    ({"dst_tags": [-1]}, r"dst_tags\[0\] is -1"),
    ({"stage": 2**32}, "stage is 4294967296"),
    ({"priority": 2**31}, "priority"),
    ({"label": "a\0b"}, "label"),
    ({"label": "\ud800"}, "label"),
    ({"route": "fast"}, "route is 'fast'; pass one of cpu"),
    ({"order": "first"}, "order is 'first'"),
    ({"scales": "big", "cast": True}, "scales"),
    ({"context": 0}, "context is of type int"),
    ({"context": kf.Context(), "stream": "default"}, "stream is 'default'"),
    ({"src_layer": range(1)}, "no option 'src_layer'"),
]


@pytest.mark.parametrize(("change", "message"), COPIES, ids=[str(index) for index in range(len(COPIES))])
def test_copies(change, message):
    target = np.zeros(SHAPE, np.int32)
    good = {"src": kf.wrap(numbered(), AXES), "dst": kf.wrap(target, AXES), "src_blocks": [0], "dst_blocks": [1]}
    with pytest.raises(kf.InvalidArgumentError, match=message):
        kf.copy(**good | change)
    assert not target.any()


ROWS = np.zeros((4, 4), np.float32)
LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("arrays", "axes", "message"),
    [
        (ROWS, "block", "2 axes"),
        (ROWS, "block / dim", "0 list levels"),
        (ROWS, "block width", "'width'; pass one of block"),
        (ROWS, None, "axes"),
        (ROWS[::-1], "block dim", "negative strides"),
        (ROWS[:0], "block dim", "extent 0"),
        (ROWS.astype(">f4"), "block dim", "byte order"),
        (ROWS.astype(object), "block dim", "dtype"),
        (ROWS.astype(bool), "block dim", "dtype is 'BOOL'; pass one of F16.*I64$"),
        (ROWS.astype(complex), "block dim", "complex128"),
        ([], "layer", r"arrays is \[\]"),
        (LOOP, "layer", "nested lists"),
        ([1, 2], "layer", r"arrays\[0\], of type int"),
        ([[ROWS, ROWS], [ROWS]], "layer kv block dim", r"arrays\[1\] is not a list of 2"),
        ([ROWS, [ROWS]], "layer block dim", r"arrays\[1\], of type list"),
        ([ROWS, ROWS[:2]], "layer block dim", r"arrays\[1\] has shape \(2, 4\)"),
        ([ROWS, ROWS.T], "layer block dim", r"arrays\[1\] has strides"),
        ([ROWS, ROWS.view(np.int32)], "layer block dim", r"arrays\[1\] has dtype I32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wraps(arrays, axes, message):
    with pytest.raises(kf.InvalidArgumentError, match=message):
        kf.wrap(arrays, axes)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: kf.wrap(ROWS, "block dim", dtype="F16"), "4 bytes"),
        (lambda: kf.allocate("block dim", dtype="U8", blocks=-1), "blocks is -1"),
        (lambda: kf.allocate("block dim", dtype="U8", blocks=2**64 + 1), "blocks"),
        (lambda: kf.allocate("block dim", dtype="U8", block=1), "'block'; the extents are blocks"),
        (lambda: kf.allocate("block dim", blocks=1), "dtype"),
        (lambda: kf.allocate("block dim", like=ROWS), "like"),
        (lambda: kf.allocate("block dim", dtype="U8", tier="gpu"), "tier is 'gpu'"),
        (lambda: kf.Context("tpu"), "device is 'tpu'"),
        (lambda: kf.Context(threads=2**32), "threads"),
        (lambda: kf.Context(log="file"), "log"),
        (lambda: kf.default_context().drain(float("nan")), "timeout is nan"),
        (lambda: kf.default_context().drain(-1), "timeout is -1"),
        (lambda: kf.fill(kf.wrap(ROWS, "block dim"), value=256), "256"),
        (lambda: kf.checksum(kf.wrap(ROWS, "block dim"), label="x"), "no option 'label'"),
        (lambda: kf.submit([None]), r"copies\[0\]"),
        (lambda: kf.submit([], lable="x"), "no option 'lable'"),
        (lambda: kf.open_file("a\0b"), "path"),
        (lambda: kf.load(None), "path"),
        (lambda: kf.load("model", progres=print), "no option 'progres'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_calls(attempt, message):
    with pytest.raises(kf.InvalidArgumentError, match=message):
        attempt()


def test_closed_handles():
    with kf.wrap(numbered(), AXES) as cache:
        assert "block:6" in repr(cache) and "I32" in repr(cache) and "system" in repr(cache)
        with pytest.raises(kf.UnsupportedError, match="pickled"):
            pickle.dumps(cache)
    cache.close()
    assert repr(cache) == "<kvferry.Cache closed>"
    with pytest.raises(kf.Error, match="src is closed"):
        kf.copy(cache, cache, [0], [1])
    with pytest.raises(kf.Error, match="closed"):
        cache.locate(0)


def test_errors_cross_processes():
    for kind in kf.Error.__subclasses__():
        again = pickle.loads(pickle.dumps(kind("why")))
        assert (type(again), str(again)) == (kind, "why")


@pytest.mark.skipif(kf.has_gpu(), reason="there is a GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(kf.NoGpuError, match=r"(?i)cuda"):
        kf.allocate("block dim", dtype="U8", tier="pinned")
