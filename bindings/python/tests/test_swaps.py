"""`wrap` warns of axes that cannot be what they are called, and of no others."""

import itertools
import warnings

import kvferry as kf
import numpy as np
import pytest


def arrays(levels, shape):
    if levels:
        return [arrays(levels[1:], shape) for _ in range(levels[0])]
    return np.zeros(shape, np.uint8)


def warnings_of(given, axes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kf.wrap(given, axes)
    return caught


@pytest.mark.parametrize(
    ("levels", "shape", "wrong", "cause", "right"),
    [
        ((3,), (32, 2, 16, 64), "layer / kv block token dim", "kv 32 and block 2", "layer / block kv token dim"),
        ((3,), (2, 32, 16, 64), "layer block kv token dim", "kv 32 and block 2", "layer / kv block token dim"),
        ((2, 6), (9, 4, 64), "layer kv / block head dim", "kv 6 and layer 2", "kv layer / block head dim"),
        ((6, 2), (1, 9, 64), "kv layer block token dim", "kv 6 and layer 2", "layer kv / block token dim"),
        ((), (9, 16, 4, 2, 64), "block token kv head dim", "kv 4 and head 2", "block token head kv dim"),
        ((), (9, 16, 2, 64), "block token dim kv", "kv 64 and dim 2", "block token kv dim"),
        ((), (9, 1, 2, 16, 64), "kv head block token dim", "kv 9 and block 2", "block head kv token dim"),
        ((), (1, 6, 256, 576), "layer kv token dim", "kv 6 and layer 1", "kv layer token dim"),
        ((), (2, 9, 4, 4, 8), "block kv token token dim", "kv 9 and block 2", "kv block token token dim"),
        ((), (2, 600, 3, 1, 32), "kv layer block head dim", "layer 600 and block 3", "kv block layer head dim"),
        ((2,), (1, 4, 300, 64), "kv block token head dim", "head 300 and token 4", "kv / block head token dim"),
    ],
)
def test_a_swap_is_named_with_its_remedy(levels, shape, wrong, cause, right):
    given = arrays(levels, shape)
    [warning] = warnings_of(given, wrong)
    assert f"makes {cause}," in str(warning.message)
    assert str(warning.message).endswith(f"{(*levels, *shape)}: perhaps {right!r}")
    assert not warnings_of(given, right)


def test_every_axis_that_could_be_kv_is_offered():
    [warning] = warnings_of(arrays((2,), (32, 2, 2, 64)), "layer kv block head dim")
    orders = "'layer / block kv head dim' or 'layer / head block kv dim' or 'kv / layer block head dim'"
    assert str(warning.message).endswith(f"perhaps {orders}")


def test_the_warning_points_at_the_caller_and_the_cache_is_as_it_was_described():
    with pytest.warns(UserWarning, match="^axes seem swapped") as caught:
        cache = kf.wrap(np.zeros((32, 2, 8), np.uint8), "kv block dim")
    assert [warning.filename for warning in caught] == [__file__]
    assert cache.geometry == kf.Geometry(blocks=2, kv=32, dim=8)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        pytest.param((2, 2, 2, 2, 2, 2), "block layer kv token head dim", id="every extent is 2"),
        pytest.param((2, 1, 16, 576), "block kv token dim", id="MLA in two blocks"),
        pytest.param((126, 2, 128, 64), "layer kv head dim", id="large models"),
        pytest.param((2, 1, 2, 5000, 32), "kv block head token dim", id="a long sequence"),
        pytest.param((2, 3, 8192), "block token head", id="a convolution's channels"),
        pytest.param((4, 2, 1024, 3), "block kv head dim", id="Mamba's B and C as kv"),
        pytest.param((2, 4096, 128), "block head dim", id="a state's rows as heads"),
        pytest.param((2, 3, 16, 1024), "kv layer token head", id="a hidden size as heads"),
        pytest.param((5, 3, 16, 64), "block kv token dim", id="three planes, and nothing to swap with"),
    ],
)
def test_a_right_description_is_not_warned_of(shape, axes):
    assert not warnings_of(arrays((), shape), axes)


def test_no_order_of_axes_is_suspect_in_itself():
    extents = {"block": 2, "layer": 3, "kv": 2, "token": 4, "head": 2, "dim": 32}
    for order in itertools.permutations(extents):
        assert not warnings_of(arrays((), [extents[axis] for axis in order]), " ".join(order)), order


def test_a_remedy_never_names_a_list_level_that_wrap_refuses():
    assert not warnings_of(arrays((3,), (5, 2, 64)), "kv / block head dim")


@pytest.mark.filterwarnings("error")
def test_a_refusal_comes_without_a_warning():
    with pytest.raises(kf.InvalidArgumentError, match="tokens"):
        kf.wrap(np.zeros((32, 2, 8), np.uint8), "kv block tokens")
