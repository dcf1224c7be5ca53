"""Scales and packed destinations against PyTorch."""

import kvferry as kf
import pytest
from support import need_real_gpu

torch = pytest.importorskip("torch")
save_file = pytest.importorskip("safetensors.torch").save_file

EDGES = [0.0, -0.0, 1e-45, 1e-39, 1e-7, 1.2e-8, -3.0, 146.3, 3e38, float("inf"), float("nan")]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        need_real_gpu()
    return request.param


@pytest.mark.parametrize("scale_dtype", ["float32", "bfloat16", "float16", "float8_e8m0fnu"])
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_block_fp8_has_pytorchs_values(tmp_path, device, stored, scale_dtype):
    torch.manual_seed(0)
    weight, scales = torch.randint(256, (576, 400), dtype=torch.uint8).view(stored), torch.rand(5, 4)
    scales.view(-1)[: len(EDGES)] = torch.tensor(EDGES)
    scales = scales.to(getattr(torch, scale_dtype))
    save_file({"weight": weight, "weight_scale_inv": scales}, tmp_path / "model.safetensors")
    real = weight.float() * scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:576, :400]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        layer, expected = torch.nn.Linear(400, 576, bias=False, dtype=dtype, device=device), real.to(dtype)
        kf.load_into(tmp_path, layer.state_dict())
        found = layer.weight.detach().cpu()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found.signbit(), expected.signbit() & ~expected.isnan())


def test_f4_loads_into_pytorchs_pairs(tmp_path, device):
    stored = torch.arange(32, dtype=torch.uint8).view(4, 8)
    save_file({"w": stored.view(torch.float4_e2m1fn_x2)}, tmp_path / "model.safetensors")
    whole, part = (torch.zeros(shape, dtype=torch.uint8, device=device) for shape in ((4, 8), (2, 4)))
    kf.load_into(tmp_path, {"w": whole.view(torch.float4_e2m1fn_x2)})
    with kf.Upload(tmp_path, device) as upload:
        with pytest.raises(kf.InvalidArgumentError, match="must be contiguous"):
            upload.enqueue("w", shard=(1, 0, 2), into=whole.view(torch.float4_e2m1fn_x2)[:, :4])
        with pytest.raises(kf.InvalidArgumentError, match=r"has \(2, 8\), as \(2, 4\) pairs"):
            upload.enqueue("w", into=part.view(torch.float4_e2m1fn_x2))
        upload.enqueue("w", ranges=[range(1, 4, 2)], shard=(1, 1, 2), into=part.view(torch.float4_e2m1fn_x2))
        upload.finish()
    assert torch.equal(whole.cpu(), stored) and torch.equal(part.cpu(), stored[1::2, 4:])
