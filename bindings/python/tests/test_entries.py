"""Views, shards, scales and packed destinations of an upload's entries, with NumPy as the oracle."""

import ctypes
import json
import struct

import kvferry as kf
import numpy as np
import pytest
from support import numbered, run_script

NAMES = {np.dtype(np.float32): "F32", np.dtype(np.int32): "I32"}
WEIGHT = np.array([[448, -2, 0.5, 3], [1, 0, -448, 12]], np.float32)
ROW_SCALES = np.array([[2**-10], [3]], np.float32)
REAL = WEIGHT * ROW_SCALES


def fp8(values):
    """F8_E5M2 is the high byte of F16."""
    return "F8_E5M2", values.shape, values.astype("<f2").tobytes()[1::2]


def save(path, tensors):
    """A tensor is an array, or (dtype, shape, bytes). The safetensors package writes no FP8 or F4 from NumPy."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        dtype, shape, payload = (
            tensor if isinstance(tensor, tuple) else (NAMES[tensor.dtype], tensor.shape, tensor.tobytes())
        )
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(payload)]}
        data += payload
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def loaded(path, name, tier="system", **entry):
    with kf.Upload(path, None if tier == "system" else "cuda") as upload:
        upload.enqueue(name, **entry)
        return upload.finish(tier=tier)[name]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


FUSED = numbered((24, 6))
PARTS = [
    ({"shard": (0, 1, 4)}, FUSED[6:12]),
    ({"shard": (-1, 2, 3)}, FUSED[:, 4:]),
    ({"ranges": [range(1, 25, 2)], "shard": (0, 1, 2)}, FUSED[1::2][6:]),
    ({"ranges": np.s_[-7:99:3, :-2]}, FUSED[-7:99:3, :-2]),
    ({"ranges": np.s_[5:2, :]}, FUSED[5:2]),
    ({"view": (4, 3, 2, 6), "ranges": np.s_[:, 1:2], "shard": (0, 1, 2)}, FUSED.reshape(4, 3, 2, 6)[2:, 1:2]),
]


@pytest.mark.parametrize(("entry", "expected"), PARTS)
def test_a_part_equals_numpys(file, tier, entry, expected):
    tensor = loaded(save(file, {"w": FUSED}), "w", tier, **entry)
    assert (tensor.shape, tensor.tobytes()) == (expected.shape, expected.tobytes())
    into = np.zeros(expected.shape, np.int32, order="F")
    loaded(file, "w", into=into, **entry)
    assert np.array_equal(into, expected)


def test_a_view_may_have_no_dimensions(file):
    assert loaded(save(file, {"w": numbered((1, 1))}), "w", view=()).shape == ()


@pytest.mark.parametrize("order", "CF")
def test_a_viewed_part_loads_into_a_parameter_that_merges_its_dimensions(file, order):
    keys = {"view": (4, 3, 2, 6), "ranges": np.s_[:, 1:2]}
    fused = np.zeros((10, 7), np.int32, order=order)
    loaded(save(file, {"w": FUSED}), "w", into=fused[1:9, :6], **keys)
    assert np.array_equal(fused, np.pad(FUSED.reshape(4, 3, 2, 6)[:, 1].reshape(8, 6), 1)[:, 1:])
    for wrong in ((6, 8), (8, 5), (2, 6), (2, 8, 6)):
        with pytest.raises(kf.InvalidArgumentError, match=r"has shape \(4, 1, 2, 6\), but its destination"):
            loaded(file, "w", into=np.zeros(wrong, np.int32), **keys)
    with pytest.raises(kf.InvalidArgumentError, match="but its destination"):
        loaded(file, "w", into=np.zeros(144, np.int32))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"shard": (0, 0, 5)}, "does not divide among 5 ranks"),
        ({"shard": (0, 0, 5), "into": np.zeros((5, 6), np.int32)}, "does not divide among 5 ranks"),
        ({"shard": (0, 0, 5), "into": np.zeros((4, 6), np.int32)}, "does not divide among 5 ranks"),
        ({"shard": (0, 0, 0)}, "count of ranks is 0"),
        ({"shard": (2, 0, 1)}, "axis is 2"),
        ({"shard": (-3, 0, 1)}, "axis is -3"),
        ({"shard": 2}, r"pass \(axis, rank, ranks\)"),
        ({"view": (-1, 6)}, r"view\[0\] is -1"),
        ({"view": (5, 6)}, "does not have the 144 elements"),
        ({"view": [1] * 65}, "64 dimensions at most"),
        ({"ranges": np.s_[::-1, :]}, "step of 1 or more"),
        ({"ranges": np.s_[::0, :]}, "step of 1 or more"),
        ({"ranges": np.s_[:, :, :]}, "3 ranges"),
        ({"ranges": [range(0, 2**63, 2)], "into": np.zeros(1, np.int32)}, "spans 0..24"),
        ({"keep_scales": True}, "dtype is 0"),
    ],
)
def test_a_wrong_part_is_refused_by_its_cause(file, entry, cause):
    with pytest.raises(kf.InvalidArgumentError, match=cause):
        loaded(save(file, {"w": FUSED}), "w", **entry)


def test_a_ranks_shard_of_block_fp8_from_two_files(tmp_path, tier):
    rng = np.random.default_rng(0)
    weight, scales = rng.choice(WEIGHT.flatten(), (576, 192)), rng.random((5, 2), np.float32)
    files = [save(tmp_path / "a.safetensors", {"w": fp8(weight)}), save(tmp_path / "b.safetensors", {"s": scales})]
    real = weight * scales.repeat(128, 0).repeat(128, 1)[:576, :192]
    for block in (None, (128, 128)):
        tensor = loaded(files, "w", tier, dtype="F16", scale="s", scale_block=block, shard=(0, 2, 3))
        assert tensor.tobytes() == real[384:].astype(np.float16).tobytes()
    with kf.Upload(files, None if tier == "system" else "cuda") as upload:
        upload.enqueue("w", dtype="F32", scale="s")
        assert [tensor.tobytes() for _, tensor in upload.stream(tier=tier)] == [real.tobytes()]


@pytest.mark.gpu
@pytest.mark.parametrize("has_ring", [True, False])
def test_scales_take_one_launch_a_piece_and_need_no_gpu_memory(file, has_ring):
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "simgpu_calls"):
        pytest.skip("only the simulated driver counts and fails calls")
    save(file, {"w": fp8(np.tile(WEIGHT, (100, 8))), "s": np.tile(ROW_SCALES, (100, 1))})
    launches, has_failed, payload = run_script(f"""
        import ctypes, kvferry as kf
        upload, driver = kf.Upload({str(file)!r}, "cuda"), ctypes.CDLL("libcuda.so.1")
        upload.enqueue("w", dtype="F32", scale="s", into=kf.Buffer.allocate(25_600, "device"))
        if not {has_ring}:
            driver.simgpu_fail(b"cuMemAlloc_v2", 1, 2, 0)
        tensor = upload.finish()["w"]
        print(driver.simgpu_calls(b"cuLaunchKernel"), driver.simgpu_recover(), tensor.tobytes().hex())
    """)
    assert (launches, has_failed == "0") == ("1", has_ring)
    assert bytes.fromhex(payload) == np.tile(REAL, (100, 8)).tobytes()


@pytest.mark.parametrize(
    ("weight", "scale"),
    [
        *(("a.weight", f"a.{last}") for last in ("weight_scale", "weight_scale_inv", "scale", "scale_weight")),
        ("weight", "qscale_weight"),
        ("experts.down_proj", "experts.down_proj_scale_inv"),
        ("experts.gate_up_proj", "experts.gate_up_proj_weight_scale"),
        ("a._weight_qdata", "a._weight_scale"),
        ("a.weight._data", "a.weight._scale"),
    ],
)
def test_load_into_applies_the_scale_beside_a_weight_unless_it_is_loaded_too(file, weight, scale):
    save(file, {weight: fp8(WEIGHT), scale: ROW_SCALES, "a.input_scale": np.float32(7), "a.k_scale": np.float32(9)})
    wide, narrow, scales = np.zeros_like(WEIGHT), loaded(file, weight), np.zeros_like(ROW_SCALES)
    kf.load_into(file, {weight: wide, "a.input_scale": np.zeros((), np.float32)})
    assert np.array_equal(wide, REAL)
    kf.load_into(file, {weight: wide, scale: scales})
    assert np.array_equal(wide, WEIGHT) and np.array_equal(scales, ROW_SCALES)
    kf.load_into(file, {weight: narrow})
    assert narrow.tobytes() == fp8(WEIGHT)[2]
    assert np.array_equal(kf.load(file, dtype="F32")[weight], WEIGHT)


def test_load_into_takes_no_other_scale_for_the_weights(file):
    beside = "input_scale input_scale_ub k_scale scale_input qscale_act activation_scaling_factor b.weight_scale"
    others = ("b.weight_scale", "a.weight_2", "a.weight_2_scale", *(f"a.{last}" for last in beside.split()))
    wide = np.zeros((2, 4), np.float32)
    kf.load_into(save(file, {"a.weight": fp8(WEIGHT), **dict.fromkeys(others, ROW_SCALES)}), {"a.weight": wide})
    assert np.array_equal(wide, WEIGHT)


@pytest.mark.parametrize(
    "scales",
    [
        {"a.weight_scale": ROW_SCALES, "a.weight_scale_inv": ROW_SCALES},
        {"a.weight_scale": ROW_SCALES, "a.weight_scale_2": np.float32(2)},
        {"a.weight_global_scale": np.float32(2)},
        *({f"a.{last}": ROW_SCALES} for last in ("scales", "weights_scaling_factor", "weight.absmax", "fp8_scale")),
        {"a.weight_quantizer._scale": ROW_SCALES},
        {"a.weight_scale": ROW_SCALES.T},
        {"a.weight_scale": np.ones(3, np.float32)},
        {"a.weight_scale": np.ones(2, np.int32)},
    ],
)
def test_load_into_refuses_scales_that_it_cannot_apply_by_name(file, scales):
    arrays = {"bias": np.zeros((2, 1), np.float32), "a.weight": np.zeros((2, 4), np.float32)}
    with pytest.raises(kf.InvalidArgumentError) as refusal:
        kf.load_into(save(file, {"bias": ROW_SCALES, "a.weight": fp8(WEIGHT), **scales}), arrays)
    assert all(name in str(refusal.value) for name in scales)
    assert not any(array.any() for array in arrays.values())


@pytest.mark.parametrize("loaded_too", ["a.weight_scale", "a.weight_scale_2"])
def test_load_into_leaves_a_weight_unscaled_only_if_all_its_scales_are_loaded(file, loaded_too):
    scales = dict.fromkeys(("a.weight_scale", "a.weight_scale_2"), ROW_SCALES)
    save(file, {"a.weight": fp8(WEIGHT), **scales})
    wide, arrays = np.zeros_like(WEIGHT), {name: np.zeros_like(ROW_SCALES) for name in scales}
    with pytest.raises(kf.InvalidArgumentError, match="load each scale too"):
        kf.load_into(file, {"a.weight": wide, loaded_too: arrays[loaded_too]})
    kf.load_into(file, {"a.weight": wide, **arrays})
    assert np.array_equal(wide, WEIGHT)


@pytest.mark.parametrize("names", [None, ["a.input_scale", "a.bias"]])
def test_keep_scales_leaves_a_tiny_scale_as_it_is(file, names):
    save(file, {"a.input_scale": np.float32(1.2e-8), "a.bias": ROW_SCALES, "ids": FUSED})
    tensors = kf.load(file, dtype="F16", floats_only=True, keep_scales=True, names=names)
    assert (np.asarray(tensors["a.input_scale"]), tensors["a.bias"].dtype) == (np.float32(1.2e-8), "F16")
    assert np.asarray(kf.load(file, dtype="F16", floats_only=True, names=names)["a.input_scale"]) == 0


@pytest.mark.parametrize(
    ("dtype", "bits", "shape"),
    [
        ("F4", 4, (4, 16)),
        ("F4", 4, (4, 3)),
        ("F6_E2M3", 6, (8, 3)),
        ("F6_E3M2", 6, (2, 8)),
        *((dtype, 8, (4, 3)) for dtype in ("F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "BOOL")),
        ("C64", 64, (4, 3)),
    ],
)
def test_what_is_exported_can_be_a_destination(tmp_path, tier, dtype, bits, shape):
    payload = bytes(range(1, 1 + shape[0] * shape[1] * bits // 8))
    file = save(tmp_path / "model.safetensors", {"w": (dtype, shape, payload)})
    zeros = save(tmp_path / "zeros.safetensors", {"w": (dtype, shape, bytes(len(payload)))})
    whole, half = loaded(zeros, "w", tier), loaded(zeros, "w", tier, shard=(0, 0, 2))
    kf.load_into(file, {"w": whole})
    assert whole.tobytes() == payload
    loaded(file, "w", tier, shard=(0, 1, 2), into=half)
    assert half.tobytes() == payload[len(payload) // 2 :]
    loaded(file, "w", tier, ranges=[range(shape[0] // 2)], into=half)
    assert half.tobytes() == payload[: len(payload) // 2]
    with pytest.raises(kf.InvalidArgumentError, match="but its destination has"):
        kf.load_into(file, {"w": half})


def test_each_way_to_load_takes_a_list_of_files_and_a_variant(tmp_path):
    files = [save(tmp_path / "model.safetensors", {"w": FUSED}), save(tmp_path / "x.safetensors", {"x": FUSED + 1})]
    save(tmp_path / "model.fp16.safetensors", {"w": -FUSED})
    assert set(kf.load(files)) == {"w", "x"}
    assert np.array_equal(kf.load(tmp_path, variant="fp16")["w"], -FUSED)
    arrays = {name: np.zeros_like(FUSED) for name in "wx"}
    kf.load_into(iter(files), arrays)
    kf.load_into(tmp_path, {"w": arrays["w"]}, variant="fp16")
    assert np.array_equal(arrays["x"], FUSED + 1) and np.array_equal(arrays["w"], -FUSED)
