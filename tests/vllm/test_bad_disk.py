"""Requests end, and are right, on a disk that is stalled or full, and when any call to the store fails."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from rig.checks import HIT, PROMPT, assert_right, save, shut_down
from rig.models import prompt
from rig.process import wait_until

NAMES = ["llama", pytest.param("sliding", marks=pytest.mark.exhaustive), "mamba"]


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """kvferry, with `rig/bad_disk.c` between it and the system."""
    path = tmp_path_factory.mktemp("library") / "libkvferry.so"
    archive = Path(os.environ["KVFERRY_LIBRARY"]).with_suffix(".a")
    wraps = ",".join(f"--wrap={call}" for call in ("pread64", "pwrite64", "fdatasync", "syscall"))
    source = Path(__file__).parent / "rig/bad_disk.c"
    linking = [f"-Wl,--strip-debug,{wraps},--whole-archive", archive, "-Wl,--no-whole-archive", "-lm"]
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", source, *linking, "-o", path], check=True)
    return path


class Disk:
    def __init__(self, library, folder):
        self.folder = folder
        self.environment = {"KVFERRY_LIBRARY": str(library), "BAD_DISK": str(folder)}

    @contextlib.contextmanager
    def being(self, state):
        (self.folder / state).touch()
        try:
            yield
        finally:
            (self.folder / state).unlink()


@pytest.fixture
def disk(library, tmp_path):
    return Disk(library, tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_requests_whose_blocks_are_on_a_stalled_disk_are_recomputed(start, store, model, disk, name):
    prompts = [prompt(seed) for seed in range(24)]
    first = start(model(name), dtype="float32")
    first.generate_all(prompts)
    first.forget()
    shut_down(first, store)

    store.settings["timeout"] = 0.5
    engine = start(model(name), disk.environment, dtype="float32")
    engine.wait_for_start()
    with disk.being("stalled"):
        # The first two wait for the deadline. The next two find a read that is overdue, and start none.
        for waits, some in (2, prompts[:2]), (2, prompts[2:4]):
            for tokens, answer in zip(some, engine.generate_all(some), strict=True):
                assert answer.cached == 0
                assert_right(model(name), tokens, answer)
            assert engine.ask("observations", "vllm:kvferry_disk_read_seconds") == waits
        engine.forget()
    assert engine.ask("counter", "vllm:kvferry_failed_lookups") == 4
    assert "did not come from the disk" in engine.log()

    # The late reads may need a moment to end, and each prompt is on the disk alone only once.
    unused = iter(prompts[4:])
    wait_until(lambda: engine.generate(next(unused)).cached == HIT, "the disk is used again")
    assert engine.ask("counter", "vllm:kvferry_disk_hit_tokens") == HIT


@pytest.mark.parametrize("state", ["stalled", "full"])
@pytest.mark.parametrize("name", NAMES)
def test_saves_go_on_in_memory(start, store, model, disk, name, state):
    store.settings.update(memory="2MiB", timeout=0.5)
    engine = start(model(name), disk.environment, dtype="float32", num_gpu_blocks_override=64, max_model_len=192)
    engine.wait_for_start()
    with disk.being(state):
        # Several times the memory tier, and the engine's own cache.
        prompts = [prompt(seed) for seed in range(1, 25)]
        for tokens, answer in zip(prompts, engine.generate_all(prompts), strict=True):
            assert_right(model(name), tokens, answer)
        engine.forget()
        local_hit = save(engine)
        assert engine.generate(PROMPT) == local_hit
        assert engine.ask("counter", "vllm:kvferry_disk_errors") > 0 or state == "stalled"
    assert store.stats()["shed_writes"] > 0


def test_a_reset_that_cannot_reach_the_disk_says_so_and_serves_nothing_older(start, store, model, disk):
    engine = start(model("llama"), disk.environment)
    save(engine)
    store.flush()
    with disk.being("full"):
        assert engine.call("reset_prefix_cache", reset_connector=True) is False
        assert engine.generate(PROMPT).cached == 0
    assert "older blocks may come back after a restart" in engine.log()


def test_whichever_call_to_the_store_fails_the_request_is_right(start, store, model):
    """They fail like this while a process that has the store's index is stopped."""
    first = start(model("sliding"), dtype="float32")
    methods = ["hold", "contains", "count_in_memory", "prefetch", "get", "put", "stats"]
    first.generate_all([prompt(method) for method in methods])
    first.forget()
    shut_down(first, store)

    engine = start(model("sliding"), dtype="float32")
    for method in methods:
        engine.on_workers("make_busy", method)
        answer = engine.generate(prompt(method))
        assert_right(model("sliding"), prompt(method), answer)
        assert answer.cached == (HIT if method in ("put", "stats") else 0)
        engine.forget()
        assert engine.on_workers("end_busy") != [0], f"{method} was never called"
    assert "is recomputed: busy" in engine.log()
