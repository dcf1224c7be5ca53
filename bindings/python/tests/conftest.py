"""Tests marked `gpu` need a driver, real or simulated. They fail without one if KVFERRY_REQUIRE_GPU is 1."""

import os

import kvferry as kf
import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA driver, real or simulated")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not kf.has_gpu():
        if os.environ.get("KVFERRY_REQUIRE_GPU") == "1":
            pytest.fail("KVFERRY_REQUIRE_GPU is 1, but there is no GPU")
        pytest.skip("there is no GPU")


@pytest.fixture(params=["system", *(pytest.param(tier, marks=pytest.mark.gpu) for tier in ("pinned", "device"))])
def tier(request):
    return request.param
