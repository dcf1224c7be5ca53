import functools
import multiprocessing.forkserver

import on_cpu  # noqa: F401
import pytest
import torch
from real_server import Server
from tiny_models import write_checkpoint


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: left out of CI's share")


def pytest_collection_finish(session):
    # So that it imports SGLang's server while the earlier tests run.
    if any("serve" in item.fixturenames for item in session.items):
        multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny model of some kind and seed, which the tests share."""

    @functools.cache
    def folder_of(kind="llama", seed=0):
        return write_checkpoint(tmp_path_factory.mktemp(kind), kind, seed)

    return folder_of


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def serve(tmp_path_factory, store):
    """Starts a server on the test's store. A failing test shows its log."""
    servers = []

    def start(model, **options):
        servers.append(Server(tmp_path_factory.mktemp("server"), model, store, **options))
        servers[-1].wait_until_ready()
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
        print(server.log())


@pytest.fixture(scope="session")
def process_group(tmp_path_factory):
    meeting_point = f"file://{tmp_path_factory.mktemp('group')}/rendezvous"
    torch.distributed.init_process_group("gloo", init_method=meeting_point, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def attach(process_group, checkpoint, store):
    """Gives the ranks of a server without a model, each with the pools that `make_pools` gives it."""
    from real_controller import start_ranks

    started = []

    def start(make_pools, kind="llama", seed=0, **options):
        ranks = start_ranks(make_pools, checkpoint(kind, seed), store, **options)
        started.extend(ranks)
        return ranks

    yield start
    for rank in started:
        rank.controller.detach_storage_backend()
