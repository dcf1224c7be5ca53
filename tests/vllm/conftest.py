"""Sets up vLLM's environment for every test here, and gives the fixtures that start real engines."""

import functools
import multiprocessing.util
import shutil
import tempfile
from pathlib import Path

import pytest
from rig import environment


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


@pytest.fixture
def start():
    """Starts an `Engine`, which is killed when the test ends. Its log is shown if the test fails."""
    from rig.engine import Engine

    engines = []

    def start(*arguments, **options):
        engines.append(Engine(*arguments, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.kill()
        print(engine.log())
