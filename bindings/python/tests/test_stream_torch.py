"""`kf.stream` into PyTorch's parameters, on its streams."""

import contextlib

import kvferry as kf
import pytest
from support import need_real_gpu

torch = pytest.importorskip("torch")
save_file = pytest.importorskip("safetensors.torch").save_file

WEIGHTS = {f"{n:02}": torch.full((256, 1024), n, dtype=torch.bfloat16) for n in range(48)}


@pytest.fixture
def path(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    return tmp_path


def test_parameters_are_filled_from_host_memory(path):
    parameters = {name: torch.empty_like(weight) for name, weight in WEIGHTS.items()}
    for name, tensor in kf.stream(path, "cpu", 4 << 20):
        parameters[name].copy_(torch.from_dlpack(tensor))
    assert all(torch.equal(parameters[name], weight) for name, weight in WEIGHTS.items())


@pytest.mark.parametrize("where", ["default", "around the loop", "inside the loop", "given"])
@pytest.mark.parametrize("tier", ["device", "pinned"])
def test_memory_is_reused_only_after_the_copies_that_read_it(path, tier, where):
    need_real_gpu()
    parameters = {name: torch.empty_like(weight, device="cuda") for name, weight in WEIGHTS.items()}
    side, pointers = torch.cuda.Stream(), set()

    def on_side(*places):
        return torch.cuda.stream(side) if where in places else contextlib.nullcontext()

    with on_side("around the loop"):
        for name, tensor in kf.stream(path, "cuda", 4 << 20, tier=tier, stream=side if where == "given" else None):
            pointers.add(tensor.pointer)
            with on_side("inside the loop"):
                source = torch.from_dlpack(tensor)
            with on_side("inside the loop", "given"):
                torch.cuda._sleep(5_000_000)
                parameters[name].copy_(source, non_blocking=True)
            del source
    torch.cuda.synchronize()
    assert len(pointers) < len(WEIGHTS) / 2
    assert all(torch.equal(parameters[name].cpu(), weight) for name, weight in WEIGHTS.items())


def test_a_copy_on_the_gpu_follows_the_work_on_the_tensor(path):
    need_real_gpu()
    tensor = kf.load(path, "cuda", names=["07"])["07"]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        torch.from_dlpack(tensor).add_(1)
        copy = torch.from_dlpack(tensor.__dlpack__(copy=True))
    assert copy.is_cuda and copy.data_ptr() != tensor.pointer and torch.equal(copy.cpu(), WEIGHTS["08"])
