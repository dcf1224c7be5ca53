"""The short way that `copy` takes for plain lists does what the general way does."""

import types

import kvferry as kf
import numpy as np
import pytest
from kvferry import _quick, _streams
from support import AXES, contents, numbered, stored


@pytest.mark.parametrize("count", [0, 1, 2, _quick.MAX_IDS, _quick.MAX_IDS + 1])
def test_lists_of_any_length(count):
    truth = numbered((_quick.MAX_IDS + 1, 2))
    target, picked = np.zeros_like(truth), np.random.default_rng(count).permutation(len(truth))[:count]
    kf.copy(kf.wrap(truth, "block dim"), kf.wrap(target, "block dim"), list(picked), list(range(count))).wait()
    np.testing.assert_array_equal(target[:count], truth[picked])
    assert not target[count:].any()


def test_lists_of_unequal_length():
    truth, target = numbered((4, 2)), np.zeros((2, 4), np.int32)
    kf.copy(kf.wrap(truth, "block token"), kf.wrap(target, "block token"), [3, 0], [1]).wait()
    assert target.tolist() == [[0, 0, 0, 0], [7, 8, 1, 2]]


@pytest.mark.parametrize("bad", [1.0, "1", None, 2**63, np.array([0, 1])])
def test_a_bad_id_is_named(bad):
    cache = kf.wrap(numbered(), AXES)
    with pytest.raises(kf.InvalidArgumentError, match=r"dst_blocks\[1\]"):
        kf.copy(cache, cache, [0, 1], [2, bad])


@pytest.mark.gpu
def test_pytorchs_stream_is_asked_for_at_each_call(monkeypatch):
    asked = []
    raw_stream = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda device: asked.append(device) or 0)
    torch = types.SimpleNamespace(_C=raw_stream, cuda=types.SimpleNamespace(is_initialized=lambda: True))
    cache = stored(numbered(), "device")
    with monkeypatch.context() as patch:
        patch.setattr(_streams, "torch_stream", None)
        patch.setitem(_streams.sys.modules, "torch", torch)
        for block in (1, 2, 3):
            kf.copy(cache, cache, [0], [block]).wait()
    assert asked == [0, 0, 0]
    np.testing.assert_array_equal(contents(cache)[:4], numbered()[[0] * 4])
