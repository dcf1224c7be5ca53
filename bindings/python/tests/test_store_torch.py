"""A store with PyTorch's tensors and streams."""

import kvferry as kf
import pytest
from support import AXES, SHAPE, need_real_gpu

torch = pytest.importorskip("torch")

KEYS = [b"a", b"b"]


@pytest.fixture
def store(tmp_path):
    with kf.open_store(tmp_path, 16 << 20, 32 << 20) as store:
        yield store


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_may_be_tensors(store, dtype):
    engine = torch.randn(SHAPE).bfloat16()
    kv = store.bind(kf.wrap(engine, AXES), identity="model")
    kv.put(KEYS, torch.tensor([3, 1], dtype=dtype)).wait()
    kv.get(KEYS, torch.tensor([0, 5], dtype=dtype)).wait()
    assert torch.equal(engine[[0, 5]], engine[[3, 1]])


def test_a_layer_that_has_moved_is_refused_when_its_stage_is_let_go(store):
    layers = [torch.randn(6, 2, 4, 2, 8) for _ in range(3)]
    kv = store.bind(kf.wrap(layers, "layer block kv token head dim"), identity="model")
    put = kv.put(KEYS, [0, 1], by_layer=True, held=True)
    layers[2].share_memory_()
    put.ready(0)
    with pytest.raises(kf.InvalidArgumentError, match="has moved"):
        put.ready(2)
    put.cancel()
    with pytest.raises(kf.CancelledError):
        put.wait()


@pytest.mark.parametrize("order", [None, "after"])
def test_puts_and_gets_follow_the_current_stream(store, order):
    need_real_gpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        engine = torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda")
        kv = store.bind(kf.wrap(engine, AXES), identity="model")
        torch.cuda._sleep(60_000_000)
        engine[:2] = 7
        kv.put(KEYS, [0, 1], order=order).wait()
        torch.cuda._sleep(60_000_000)
        engine.fill_(1)
        kv.get(KEYS, [4, 5], order=order).wait_stream()
        assert engine[:, 0, 0, 0, 0, 0].tolist() == [1, 1, 1, 1, 7, 7]
        with pytest.raises(kf.UnsupportedError, match="on the GPU"):
            kv.get(KEYS, torch.tensor([0, 1], device="cuda"))
