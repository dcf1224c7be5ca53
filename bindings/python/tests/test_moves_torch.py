"""PyTorch can move a tensor's memory while kvferry holds the tensor. Every later use of the old address is refused."""

import kvferry as kf
import numpy as np
import pytest

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

MOVES = {
    "shared": lambda tensor: tensor.share_memory_(),
    "grown": lambda tensor: tensor.resize_(tensor.numel() * 64),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
}


def zeros():
    return torch.zeros(4, 256, dtype=torch.uint8)


def pool():
    return kf.allocate("block dim", dtype="U8", blocks=4, dim=256)


def refused(name):
    return pytest.raises(kf.InvalidArgumentError, match=f"the memory of {name} has moved or been freed")


@pytest.fixture(params=MOVES)
def move(request):
    return MOVES[request.param]


USES = {
    "quick copy": lambda cache: kf.copy(pool(), cache, [0], [0]),
    "copy out": lambda cache: kf.copy(cache, pool(), range(1), range(1)),
    "submit": lambda cache: kf.submit([kf.Copy(pool(), cache, [0], [0])]),
    "fill": kf.fill,
    "verify": kf.verify,
    "checksum": kf.checksum,
    "export": kf.export_cache,
}


@pytest.mark.parametrize("use", USES)
def test_a_cache_whose_tensor_moved_is_refused(move, use):
    tensor = zeros()
    cache = kf.wrap(tensor, "block dim")
    move(tensor)
    with refused("arrays"):
        USES[use](cache)


@pytest.mark.parametrize("axes", ["layer kv block dim", "kv layer block dim"])
def test_the_layer_that_moved_is_named_and_the_others_are_served(move, axes):
    arrays = [[zeros(), zeros()], [zeros(), zeros()]]
    cache, layer = kf.wrap(arrays, axes), 0 if axes.startswith("layer") else 1
    move(arrays[0][1])
    for layers in None, range(layer, layer + 1):
        with refused(r"arrays\[0\]\[1\]"):
            kf.fill(cache, layers=layers)
    kf.fill(cache, value=7, layers=range(1 - layer, 2 - layer)).wait()
    assert (arrays[1][0] == 7).all()


def test_a_buffer_whose_tensor_moved_is_refused(move):
    tensor = zeros()
    buffer = kf.Buffer.wrap(tensor)
    bound = kf.Cache.bind(pool().layout, [buffer])
    move(tensor)
    other = kf.Buffer.allocate(1024)
    uses = buffer.view, lambda: kf.fill(bound), lambda: kf.memset(buffer, 1), lambda: kf.copy_bytes(buffer, other)
    for use in uses:
        with refused("array"):
            use()


@pytest.mark.parametrize("view", [lambda array: array[1:], memoryview, lambda array: np.asarray(array.data)])
def test_another_librarys_view_of_a_tensor_that_moved_is_refused(view):
    tensor = zeros()
    cache = kf.wrap(view(tensor.numpy()), "block dim")
    tensor.share_memory_()
    with refused("arrays"):
        kf.fill(cache)


def test_a_copy_is_refused_once_its_ids_or_its_closed_cache_moved(move):
    tensor, ids = zeros(), torch.tensor([0, 1])
    with kf.wrap(tensor, "block dim") as cache:
        into_tensor, by_ids = kf.Copy(pool(), cache, [0], [0]), kf.Copy(pool(), pool(), ids, [0, 1])
    move(tensor)
    move(ids)
    for copy, name in (into_tensor, "arrays"), (by_ids, "src_blocks"):
        with refused(name):
            kf.submit([copy])
        with refused(name):
            kf.explain(copy)


def test_a_held_stage_is_refused_only_if_its_own_tensor_moved(move):
    layers = [zeros() for _ in range(3)]
    with kf.wrap(layers, "layer block dim") as cache:
        each = [range(layer, layer + 1) for layer in range(3)]
        transfer = kf.submit(
            [kf.Copy(pool(), cache, [0], [0], dst_layers=one, stage=one[0]) for one in each], held=True
        )
    transfer.ready(0)
    transfer.wait(stage=0)
    move(layers[0])
    move(layers[2])
    transfer.ready(1)
    with refused(r"arrays\[2\]"):
        transfer.ready(2)


def test_a_held_layer_is_refused_only_if_its_own_tensor_moved(move):
    layers = [zeros() for _ in range(4)]
    with kf.wrap(layers, "layer block dim") as cache:
        saved = kf.allocate("block layer dim", like=cache, layers=3)
        transfer = kf.copy(cache, saved, [0], [0], src_layers=range(1, 4), by_layer=True, held=True)
    move(layers[0])
    move(layers[3])
    transfer.ready(0)
    transfer.ready(1)
    with refused(r"arrays\[3\]"):
        transfer.ready(2)


@pytest.fixture
def upload(tmp_path):
    safetensors.save_file({"weight": zeros()}, tmp_path / "model.safetensors")
    return kf.Upload(tmp_path / "model.safetensors")


def test_a_load_into_a_tensor_that_moved_is_refused(move, upload):
    tensor = zeros()
    with kf.Buffer.wrap(tensor) as buffer:
        upload.enqueue("weight", into=buffer)
    move(tensor)
    with refused("array"):
        upload.finish()


def test_a_result_in_a_tensor_that_moved_is_refused(move, upload):
    tensor = zeros()
    upload.enqueue("weight", result_name="result", into=tensor)
    result = upload.finish()["result"]
    move(tensor)
    for use in result.tobytes, result.__dlpack__, result.__array__, lambda: kf.memset(result.buffer()[0], 1):
        with refused("the destination of 'weight'"):
            use()


def test_what_leaves_the_memory_in_place_is_served():
    tensor = zeros().share_memory_()
    cache, alias = kf.wrap(tensor, "block dim"), tensor.detach()
    tensor.share_memory_().resize_(2, 256)
    tensor.data = zeros()
    kf.fill(cache, value=7).wait()
    assert (alias == 7).all() and not tensor.any()
