"""Casts against PyTorch: every 8- and 16-bit value and sampled F32 values, on the CPU and on the GPU."""

import itertools

import kvferry as kf
import pytest

torch = pytest.importorskip("torch")

DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# Where the manual says that PyTorch stops rounding to a finite value.
OVERFLOWS = {"F8_E4M3": lambda real: real.abs() > 464, "F8_E5M2": lambda real: real.abs() >= 61440}


def samples(name):
    """Every value of a small dtype. For F32: the values and ties of every smaller one, with neighbours, and noise."""
    size = DTYPES[name].itemsize
    if size < 4:
        return torch.arange(256**size).to(BITS[size]).view(DTYPES[name])
    edges = (torch.arange(1 << 20) << 12)[:, None] + torch.tensor([-1, 0, 1])
    noise = torch.randint(1 << 32, (1 << 16,), generator=torch.Generator().manual_seed(0))
    return torch.cat([edges.flatten(), noise]).to(torch.int32).view(torch.float32)


def cast(values, source, target, scale, tier):
    """The bits of the result. With the source on the GPU, the cast runs there."""
    out = torch.full(values.shape, 0x55, dtype=BITS[DTYPES[target].itemsize])
    src = kf.wrap(values.view(BITS[values.itemsize])[None], "block dim", dtype=source)
    placed = kf.allocate("block dim", like=src, tier=tier)
    kf.copy(src, placed, [0], [0]).wait()
    kf.copy(placed, kf.wrap(out[None], "block dim", dtype=target), [0], [0], cast=True, scales=scale).wait()
    return out


@pytest.mark.parametrize("tier", ["system", pytest.param("device", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(DTYPES, 2)))
def test_casts_equal_pytorchs_but_for_saturation_and_nan_payloads(source, target, tier):
    values, dtype = samples(source), DTYPES[target]
    bits = BITS[dtype.itemsize]
    scaled = (source in OVERFLOWS) != (target in OVERFLOWS)
    for scale in [None, 0.0137] if scaled else [None]:
        if scale is None:
            real, theirs = values.float(), values.to(dtype)
        else:
            factor = torch.full(values.shape, scale)
            real = values.float() * factor if source in OVERFLOWS else values.float() / factor
            theirs = real.to(dtype)
        expected = theirs.view(bits).clone()
        if target in OVERFLOWS:
            over, most = OVERFLOWS[target](real), torch.finfo(dtype).max
            assert torch.equal(~theirs.float().isfinite() & ~over, real.isnan())
            expected[over] = real[over].clamp(-most, most).to(dtype).view(bits)
        assert theirs.float()[real.isnan()].isnan().all()
        expected[real.isnan()] = torch.iinfo(bits).max
        wrong = (cast(values, source, target, scale, tier) != expected).nonzero().flatten()
        assert not len(wrong), f"{len(wrong)} differ at scale {scale}, the first for {values[wrong[0]].item()!r}"
