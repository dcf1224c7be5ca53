"""Sets up vLLM's environment for every test here, and gives the fixtures that start real engines."""

import functools
import multiprocessing.util
import shutil
import tempfile
from pathlib import Path

import pytest
from rig import environment

pytest.register_assert_rewrite("rig.checks")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    # Not one of pytest's folders: vLLM puts sockets in it, whose paths must be short.
    scratch = Path(tempfile.mkdtemp(prefix="kvferry-"))
    # This runs at exit, after multiprocessing has removed a folder of its own in there at priority -100.
    multiprocessing.util.Finalize(None, shutil.rmtree, [scratch], exitpriority=-101)
    environment.prepare(scratch)
    config.addinivalue_line("markers", "exhaustive: left out of CI's share")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the folder of one of `models.MODELS`, which a test must not change."""
    from rig import models

    return functools.cache(lambda name: models.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def smol():
    """The name of a small real model, which is in the hub's cache by then."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{SMOL} cannot be downloaded: {error}")
    return SMOL


@pytest.fixture
def store(tmp_path):
    from rig.store import Store

    return Store(tmp_path / "store")


@pytest.fixture
def processes():
    """What a test has started. All of it is killed when the test ends, and the logs are shown if it failed."""
    started = []
    yield started
    for process in started:
        process.kill()
        print(process.log())


@pytest.fixture
def start(processes, store):
    """Starts an `Engine` on the test's store, or with `kv_transfer_config=None` on none."""
    from rig.engine import Engine

    def start(model, environment=None, **options):
        options.setdefault("kv_transfer_config", store.transfer_config())
        processes.append(Engine(model, environment, **options))
        return processes[-1]

    return start


@pytest.fixture
def serve(processes, store):
    """Starts a `Server` on the test's store."""
    from rig.server import Server

    def serve(model, **options):
        processes.append(Server(model, store, **options))
        return processes[-1]

    return serve


@pytest.fixture
def copy_of(model, tmp_path):
    """Gives the folder of one of `models.MODELS`, which the test may change."""
    return lambda name: shutil.copytree(model(name), tmp_path / name)


@pytest.fixture
def compare_loaders(start):
    """Starts an engine with each loader and no connector, compares their weights, and gives the one with ours."""

    def compare(folder, settings=None, **options):
        options["kv_transfer_config"] = None
        own = start(folder, **options)
        ours = start(folder, load_format="kvferry", model_loader_extra_config=settings or {}, **options)
        assert ours.on_workers("weight_digests") == own.on_workers("weight_digests")
        assert "kvferry: streamed" not in own.log()
        return ours

    return compare
