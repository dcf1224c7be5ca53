"""PyTorch's tensors and streams."""

import gc

import kvferry as kf
import pytest
from support import AXES, SHAPE, need_real_gpu

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

UNIVERSAL = "block head layer kv token dim"
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


@pytest.fixture
def cuda():
    need_real_gpu()
    yield torch.device("cuda", torch.cuda.current_device())
    torch.cuda.synchronize()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


def same(left, right):
    return left.dtype == right.dtype and torch.equal(left.cpu().float(), right.cpu().float())


def stall():
    """Keeps the current stream busy for some tens of milliseconds."""
    torch.cuda._sleep(60_000_000)


@pytest.fixture
def pair(cuda):
    """A zeroed GPU tensor, a pinned one, and their caches. Every kernel has run once, since loading one may wait."""
    gpu, host = torch.zeros(SHAPE, device=cuda), torch.zeros(SHAPE).pin_memory()
    caches = kf.wrap(gpu, AXES), kf.wrap(host, AXES)
    for order in ("on", "after"):
        kf.copy(*caches, [0], [0], order=order).wait()
        kf.copy(*reversed(caches), [0], [0], order=order).wait()
    stall()
    gpu.fill_(0).clone()
    torch.cuda.synchronize()
    return gpu, host, *caches


@pytest.mark.parametrize("name", DTYPES)
def test_dtypes_and_views(device, name):
    truth = torch.randn(SHAPE).to(DTYPES[name])
    engine = truth.to(device)
    source = kf.wrap([engine[:, layer] for layer in range(SHAPE[1])], "layer block kv token head dim")
    target = torch.zeros(truth.permute(0, 4, 1, 2, 3, 5).shape).to(DTYPES[name])
    kf.copy(source, kf.wrap(target, UNIVERSAL), torch.arange(6), range(6)).wait()
    assert (source.dtype, source.device) == (name, device.index)
    assert same(target, truth.permute(0, 4, 1, 2, 3, 5))


def test_storage_outlives_an_assignment_to_data(device):
    parameter = torch.nn.Parameter(torch.ones(1 << 20, device=device))
    cache = kf.wrap(parameter, "dim")
    before = kf.checksum(cache)
    parameter.data = torch.zeros(1, device=device)
    gc.collect()
    reuse = torch.full((1 << 20,), 2.0, device=device)
    assert reuse.data_ptr() != cache.locate(0) and kf.checksum(cache) == before


@pytest.mark.parametrize("tensor", [torch.zeros(2, device="meta"), torch.zeros(2).to_sparse()], ids=["meta", "sparse"])
def test_tensors_with_no_plain_memory_are_refused(tensor):
    with pytest.raises(kf.InvalidArgumentError, match="cannot be used"):
        kf.wrap(tensor, "dim")


def test_load_and_load_into(device, tmp_path):
    weights = {name: torch.randn(5, 7).to(dtype) for name, dtype in DTYPES.items()}
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    loaded = {name: torch.from_dlpack(tensor) for name, tensor in kf.load(tmp_path, device).items()}
    gc.collect()
    assert all(same(loaded[name], weight) and loaded[name].device == device for name, weight in weights.items())
    parameter = torch.nn.Parameter(torch.zeros(7, 5, device=device).T)
    kf.load_into(tmp_path, {"BF16": parameter})
    assert same(parameter.detach(), weights["BF16"].float())


def test_pinned_tensors_are_recognized(pair):
    assert [cache.tier for cache in pair[2:]] == ["device", "pinned"]


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("order", [None, "after"])
def test_an_offload_follows_the_current_stream(pair, side_stream, order):
    gpu, host, gpu_cache, host_cache = pair
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        stall()
        gpu.fill_(7)
        transfer = kf.copy(gpu_cache, host_cache, [0], [1], order=order)
    transfer.wait()
    assert host[1].eq(7).all()


@pytest.mark.parametrize("order", [None, "after"])
def test_an_onboard_lies_between_earlier_and_later_kernels(pair, order):
    gpu, host, gpu_cache, host_cache = pair
    host.fill_(3)
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        before = gpu.clone()
        transfer = kf.copy(host_cache, gpu_cache, range(6), range(6), order=order)
        if order:
            transfer.wait_stream()
        after = gpu.clone()
    torch.cuda.synchronize()
    assert before.eq(0).all() and after.eq(3).all()


def test_a_named_stream(pair):
    gpu, host, gpu_cache, host_cache = pair
    for value, stream in enumerate([torch.cuda.Stream(), torch.cuda.default_stream()], 1):
        with torch.cuda.stream(stream):
            stall()
            gpu.fill_(value)
        with torch.cuda.stream(torch.cuda.Stream()):
            kf.copy(gpu_cache, host_cache, [0], [0], stream=stream).wait()
        assert host[0].eq(value).all()


def test_device_ids_outlive_their_last_reference(pair):
    gpu, host, gpu_cache, host_cache = pair
    gpu.copy_(torch.randn(SHAPE))
    ids = torch.tensor([4, -1, 2], dtype=torch.int32, device=gpu.device)
    address, transfer = ids.data_ptr(), kf.copy(gpu_cache, host_cache, ids, [0, 1, 2], held=True)
    del ids
    assert torch.zeros(3, dtype=torch.int32, device=gpu.device).data_ptr() != address
    transfer.ready(0)
    transfer.wait()
    assert same(host[[0, 2]], gpu[[4, 2]]) and not host[1].any()


def test_a_graph_replays_a_copy_with_new_ids(pair):
    gpu, host, gpu_cache, host_cache = pair
    gpu.copy_(torch.randn(SHAPE))
    ids, graph = torch.zeros(1, dtype=torch.int64, device=gpu.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kf.copy(gpu_cache, host_cache, ids, [0])
    for block in (3, 5, 1):
        ids.fill_(block)
        graph.replay()
        torch.cuda.synchronize()
        assert same(host[0], gpu[block])


def test_a_large_pool(cuda):
    """With expandable segments, each of these tensors spans many mappings."""
    engine = [torch.randn(2, 1024, 16, 8, 128, device=cuda, dtype=torch.bfloat16) for _ in range(3)]
    truth, cache = [layer.clone() for layer in engine], kf.wrap(engine, "layer kv block token head dim")
    for axes in ("universal", "layer_separate"):
        pool = kf.allocate(axes, like=cache, tier="pinned")
        kf.copy(cache, pool, range(1024), range(1024))
        for layer in engine:
            layer.zero_()
        kf.copy(pool, cache, range(1024), range(1024))
        assert all(map(torch.equal, engine, truth))
