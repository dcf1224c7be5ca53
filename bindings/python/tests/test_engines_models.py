"""The caches of docs/models.md: planar pages, shared layers and a hybrid model's states. NumPy is the oracle."""

import itertools

import kvferry as kf
import numpy as np
import pytest
from placed import Placed

pytestmark = pytest.mark.filterwarnings("error")

LAYERS, BLOCKS = 3, 4


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def slots_of(blocks, tokens):
    return [block * tokens + token for block in blocks for token in range(tokens)]


def planar_pages(rows, value_bytes, tokens, padding):
    """[layer, slot, values and scales] as pages that hold all the values, then all the scales, then `padding`."""
    blocks = rows.reshape(LAYERS, BLOCKS, tokens, -1)
    planes = [part.reshape(LAYERS, BLOCKS, -1) for part in np.split(blocks, [value_bytes], axis=-1)]
    return np.concatenate([*planes, padding], axis=-1)


def wrap_planes(placed, value_bytes, scale_bytes, tokens):
    cut, end = tokens * value_bytes, tokens * (value_bytes + scale_bytes)
    planes = placed.array[..., :cut], placed.array[..., cut:end]
    return [placed.wrap(list(plane.reshape(LAYERS, BLOCKS, tokens, -1)), "layer / block token dim") for plane in planes]


@pytest.mark.parametrize(("src_tokens", "dst_tokens"), [(64, 64), (64, 256), (256, 64)])
@pytest.mark.parametrize(("value_bytes", "scale_bytes", "padding"), [(576, 8, 64), (128, 4, 0), (64, 4, 256)])
def test_a_token_range_of_planar_pages_keeps_its_scales(
    value_bytes, scale_bytes, padding, src_tokens, dst_tokens, tier
):
    width, pad = value_bytes + scale_bytes, noise(0, LAYERS, BLOCKS, padding)
    truth, expected = noise(1, LAYERS, BLOCKS * src_tokens, width), noise(2, LAYERS, BLOCKS * dst_tokens, width)
    source = Placed(planar_pages(truth, value_bytes, src_tokens, ~pad), tier)
    target = Placed(planar_pages(expected, value_bytes, dst_tokens, pad), tier)
    sources = wrap_planes(source, value_bytes, scale_bytes, src_tokens)
    targets = wrap_planes(target, value_bytes, scale_bytes, dst_tokens)
    src_blocks, dst_blocks = [3, 1] if src_tokens == 64 else [3], [2, 0] if dst_tokens == 64 else [2]

    ranges = {"src_tokens": range(7, 108), "dst_tokens": range(20, 121)}
    kf.submit(kf.Copy(*pair, src_blocks, dst_blocks, **ranges) for pair in zip(sources, targets, strict=True)).wait()

    expected[:, slots_of(dst_blocks, dst_tokens)[20:121]] = truth[:, slots_of(src_blocks, src_tokens)[7:108]]
    np.testing.assert_array_equal(target.read(), planar_pages(expected, value_bytes, dst_tokens, pad))


HEADS, TOKENS, VALUES, SCALES = 3, 16, 64, 8


def nvfp4_pages(rows, kind):
    """[layer, block, kv, head, token, values and scales] as pages of K's two planes and then V's."""
    values, scales = rows[..., :VALUES], rows[..., VALUES:].copy()
    if kind == "SM100":
        token, scale = np.indices((TOKENS, SCALES))
        quarter = SCALES // 4
        to = token // 4 * 4 + scale // quarter, scale % quarter * 4 + token % 4
        scales[:, :, 1][..., to[0], to[1]] = rows[:, :, 1, :, :, VALUES:]
    planes = [plane.swapaxes(3, 4) if kind == "NHD" else plane for plane in (values, scales)]
    return np.concatenate([plane.reshape(LAYERS, BLOCKS, 2, -1) for plane in planes], axis=-1)


def wrap_nvfp4(placed, kind):
    """K's values, K's scales, V's values and V's scales."""
    caches, cut = [], HEADS * TOKENS * VALUES
    for kv, plane in itertools.product((0, 1), (slice(0, cut), slice(cut, None))):
        shape, axes = (
            ((TOKENS, HEADS, -1), "token head dim") if kind == "NHD" else ((HEADS, TOKENS, -1), "head token dim")
        )
        if kind == "SM100" and kv == 1 and plane.start == cut:
            shape, axes = (HEADS, TOKENS // 4, SCALES, 4), "head token dim token"
        views = placed.array[:, :, kv, plane].reshape(LAYERS, BLOCKS, *shape)
        caches.append(placed.wrap(list(views), f"layer / block {axes}"))
    return caches


@pytest.mark.parametrize(("src_kind", "dst_kind"), list(itertools.product(["HND", "NHD", "SM100"], repeat=2)))
def test_a_token_range_of_nvfp4_keeps_its_scales(src_kind, dst_kind, tier):
    truth, expected = (noise(seed, LAYERS, BLOCKS, 2, HEADS, TOKENS, VALUES + SCALES) for seed in (1, 2))
    source, target = Placed(nvfp4_pages(truth, src_kind), tier), Placed(nvfp4_pages(expected, dst_kind), tier)
    pairs = zip(wrap_nvfp4(source, src_kind), wrap_nvfp4(target, dst_kind), strict=True)

    kf.submit(kf.Copy(*pair, [3], [1], src_tokens=range(1, 10), dst_tokens=range(6, 15)) for pair in pairs).wait()

    expected[:, 1, :, :, 6:15] = truth[:, 3, :, :, 1:10]
    np.testing.assert_array_equal(target.read(), nvfp4_pages(expected, dst_kind))


def test_a_shared_layer_is_loaded_once_and_refused_twice(tier):
    truth, axes = noise(1, 4, BLOCKS, 16, 8), "layer / block token dim"
    target = Placed(np.zeros((2, BLOCKS, 16, 8), np.uint8), tier)
    layers = list(target.array)
    with pytest.raises(kf.InvalidArgumentError, match="race"):
        kf.copy(kf.wrap(list(truth), axes), target.wrap(layers + layers, axes), [1], [2])
    assert not target.read().any()

    kf.copy(kf.wrap(list(truth[:2]), axes), target.wrap(layers, axes), [1], [2]).wait()
    np.testing.assert_array_equal(target.read()[:, 2], truth[:2, 1])


SSM_HEADS, SSM_DIM, STATE, TAPS = 8, 6, 10, 3


def mamba_pages(states, rank, ranks, taps_innermost):
    """A rank's pages, from whole states that are each [layer, block, token, head, dim]."""
    own = {
        name: np.split(whole, ranks, axis=3)[rank] if whole.shape[3] >= ranks else whole
        for name, whole in states.items()
    }
    conv = np.concatenate([own[name].reshape(LAYERS, BLOCKS, TAPS, -1) for name in "xBC"], axis=-1)
    parts = conv.swapaxes(2, 3) if taps_innermost else conv, own["ssm"], np.full((LAYERS, BLOCKS, 5), 0xEE, np.uint8)
    return np.concatenate([part.reshape(LAYERS, BLOCKS, -1) for part in parts], axis=-1)


def wrap_mamba(placed, groups, ranks, taps_innermost):
    heads, groups = SSM_HEADS // ranks, max(groups // ranks, 1)
    cuts = np.cumsum([heads * SSM_DIM, groups * STATE, groups * STATE])
    conv, ssm, _ = np.split(placed.array, [TAPS * cuts[2], TAPS * cuts[2] + heads * SSM_DIM * STATE], axis=-1)
    if taps_innermost:
        conv = conv.reshape(LAYERS, BLOCKS, -1, TAPS).swapaxes(2, 3)
    else:
        conv = conv.reshape(LAYERS, BLOCKS, TAPS, -1)
    x, b, c = np.split(conv, cuts[:2], axis=-1)
    parts = {"x": (x, TAPS, heads), "B": (b, TAPS, groups), "C": (c, TAPS, groups), "ssm": (ssm, 1, heads)}
    return {
        name: placed.wrap(list(part.reshape(LAYERS, BLOCKS, tokens, count, -1)), "layer / block token head dim")
        for name, (part, tokens, count) in parts.items()
    }


def share(heads, rank, ranks):
    first = rank * heads // ranks
    return range(first, first + max(heads // ranks, 1))


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(("old_ranks", "new_ranks"), [(1, 4), (2, 4), (4, 2), (4, 1)])
def test_a_mamba_state_changes_its_ranks_and_its_order(old_ranks, new_ranks, groups, tier):
    shapes = {
        "x": (TAPS, SSM_HEADS, SSM_DIM),
        "B": (TAPS, groups, STATE),
        "C": (TAPS, groups, STATE),
        "ssm": (1, SSM_HEADS, SSM_DIM * STATE),
    }
    truth = {name: noise(seed, LAYERS, BLOCKS, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    background = {name: ~whole for name, whole in truth.items()}

    saved, saves = {}, []
    for rank in range(old_ranks):
        source = Placed(mamba_pages(truth, rank, old_ranks, taps_innermost=False), tier)
        for name, cache in wrap_mamba(source, groups, old_ranks, taps_innermost=False).items():
            heads = shapes[name][1]
            if name not in saved:
                saved[name] = kf.allocate("universal", like=cache, blocks=1, heads=heads)
            if rank * heads % old_ranks == 0:
                saves.append(kf.Copy(cache, saved[name], [3], [0], dst_heads=share(heads, rank, old_ranks)))
    kf.submit(saves).wait()

    expected = {name: whole.copy() for name, whole in background.items()}
    for name, whole in expected.items():
        whole[:, 1] = truth[name][:, 3]
    for rank in range(new_ranks):
        target = Placed(mamba_pages(background, rank, new_ranks, taps_innermost=True), tier)
        kf.submit(
            kf.Copy(saved[name], cache, [0], [1], src_heads=share(shapes[name][1], rank, new_ranks))
            for name, cache in wrap_mamba(target, groups, new_ranks, taps_innermost=True).items()
        ).wait()
        np.testing.assert_array_equal(target.read(), mamba_pages(expected, rank, new_ranks, taps_innermost=True))
