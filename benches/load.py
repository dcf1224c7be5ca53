"""Times kvferry and its peers as they load one checkpoint, and prints a JSON line for each case.

Every load is the first in a new process whose CUDA context already exists. Opening, staging and allocation count.
"""

import argparse
import json
import mmap
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import load_model
import load_peers
import torch

CASES = ["load_tmpfs", "load_warm", "load_cold", "load_memory", "load_open"]
MIB = 1 << 20
STAGING_LIMIT = 64 * MIB
# Loads are repeated only while they have taken less than this in all. Slow ones vary least.
REPEAT_SECONDS = 0.8
Result = TypeVar("Result")


def in_new_process(work: Callable[..., Result], *arguments: Any) -> Result:
    """This process never starts CUDA, so a fork is as good as a fresh start and saves importing PyTorch again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def report(case: str, **figures: Any) -> None:
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps({"case": case, **rounded}), flush=True)


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def timed_load(loader: str, folder: Path, model: load_model.Shapes, device: str) -> tuple[float, int]:
    load = load_peers.prepare(loader)
    torch.ones(1, device=device)
    synchronize(device)
    start = time.perf_counter()
    tensors = load(folder, device)
    synchronize(device)
    return time.perf_counter() - start, load_model.wrong_bytes(tensors, model, device)


def link_gbps(device: str) -> float:
    """A plain copy from pinned memory."""
    source = torch.ones(256 * MIB, dtype=torch.uint8, pin_memory=device != "cpu")
    destination, seconds = source.to(device, copy=True), []
    for _ in range(5):
        start = time.perf_counter()
        destination.copy_(source)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return len(source) / statistics.median(seconds) / 1e9


def disk_gbps(folder: Path) -> float:
    """Plain direct reads of the first shard, from 16 threads."""
    threads, step = 16, 4 * MIB
    with open(load_peers.shards(folder)[0], "rb", 0, opener=lambda p, flags: os.open(p, flags | os.O_DIRECT)) as file:
        length = os.fstat(file.fileno()).st_size

        def read(thread: int) -> int:
            memory = mmap.mmap(-1, step)
            return sum(os.preadv(file.fileno(), [memory], at) for at in range(thread * step, length, threads * step))

        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(read, range(threads))) / (time.perf_counter() - start) / 1e9


def speed(case: str, folder: Path, model: load_model.Shapes, limit: float, options: argparse.Namespace) -> bool:
    """Runs one case for every loader. The ratio is to the best peer, and is left out if any peer failed."""
    results: dict[str, dict[str, Any]] = {}
    # Not a default, so it stands beside the ratio and not in it.
    tuned = ["instanttensor_buffered"] if case == "load_warm" and "instanttensor" in options.peers else []
    for loader in ["kvferry", *options.peers, *tuned]:
        runs: list[tuple[float, int]] = []
        try:
            while not runs or (len(runs) < options.runs and sum(run[0] for run in runs) < REPEAT_SECONDS):
                if case != "load_tmpfs":
                    load_model.set_cached(folder, case == "load_warm")
                runs.append(in_new_process(timed_load, loader, folder, model, options.device))
        except Exception as error:
            report(f"{case}_{loader}", failed=repr(error))
            continue
        seconds = [round(run[0], 4) for run in runs]
        gbps = load_model.size(model) / statistics.median(run[0] for run in runs) / 1e9
        results[loader] = {"gbps": gbps, "wrong_bytes": sum(run[1] for run in runs), "seconds": seconds}
        if loader != "kvferry":
            report(f"{case}_{loader}", **results[loader])
    if "kvferry" not in results:
        return False
    ours, complete = results["kvferry"], all(peer in results for peer in options.peers)
    best = max(options.peers, key=lambda peer: results[peer]["gbps"]) if complete and options.peers else None
    ratio = ours["gbps"] / results[best]["gbps"] if best else None
    report(case, **ours, limit_gbps=limit, ratio=ratio, best_peer=best, bytes=load_model.size(model))
    return complete and ours["wrong_bytes"] == 0


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_growth(folder: Path, model: load_model.Shapes, device: str) -> tuple[int, int]:
    kvferry = import_module("kvferry")
    index = torch.ones(1, device=device).device.index
    synchronize(device)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    tensors = kvferry.load(folder, device=device, context=kvferry.Context(index, staging_bytes=STAGING_LIMIT))
    return resident("VmHWM") - before, load_model.wrong_bytes(tensors, model, device, sparse=True)


def memory(scratch: Path, device: str) -> bool:
    """Resident memory may grow by the staging limit and 100 MiB, whatever the checkpoint's size."""
    if device == "cpu":
        report("load_memory", skipped="it needs a GPU")
        return True
    passed, allowed = True, STAGING_LIMIT + 100 * MIB
    for gigabytes in (1, 10):
        folder, model = scratch / f"sparse{gigabytes}", load_model.shapes(gigabytes)
        load_model.write(folder, model, None)
        grown, wrong = in_new_process(peak_growth, folder, model, device)
        report(f"load_memory_{gigabytes}gb", grown_mib=grown / MIB, allowed_mib=allowed / MIB, wrong_bytes=wrong)
        passed &= grown <= allowed and wrong == 0
    return passed


def timed_open(folder: Path, count: int) -> float:
    kvferry = import_module("kvferry")
    start = time.perf_counter()
    checkpoint = kvferry.Checkpoint(folder)
    seconds = time.perf_counter() - start
    if len(checkpoint) != count:
        raise ValueError(f"{len(checkpoint)} of {count} tensors were listed")
    return seconds


def opening(scratch: Path) -> None:
    """The ratio is the time to open 300,000 tensors over the time to open 30,000."""
    seconds = []
    for count in (30_000, 300_000):
        folder = scratch / f"many{count}"
        load_model.write(folder, {f"layers.{n // 999}.experts.{n % 999}.weight": (2, 4) for n in range(count)}, None)
        seconds.append(statistics.median(in_new_process(timed_open, folder, count) for _ in range(3)))
    report("load_open", seconds=[round(each, 4) for each in seconds], ratio=seconds[1] / seconds[0])


def run(options: argparse.Namespace, in_memory: Path, on_disk: Path) -> bool:
    cases, model, passed = options.case or CASES, load_model.shapes(options.gigabytes), True
    if {"load_tmpfs", "load_warm", "load_cold"} & set(cases):
        in_new_process(load_model.write, in_memory, model, options.device)
        link = in_new_process(link_gbps, options.device)
        if "load_tmpfs" in cases:
            passed &= speed("load_tmpfs", in_memory, model, link, options)
        if {"load_warm", "load_cold"} & set(cases):
            folder = shutil.copytree(in_memory, on_disk / "model")
            if "load_warm" in cases:
                passed &= speed("load_warm", folder, model, link, options)
            if "load_cold" in cases:
                load_model.set_cached(folder, False)
                passed &= speed("load_cold", folder, model, disk_gbps(folder), options)
    if "load_memory" in cases:
        passed &= memory(on_disk, options.device)
    if "load_open" in cases:
        opening(on_disk)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated; all by default")
    parser.add_argument("--peers", nargs="*", choices=load_peers.PEERS, default=load_peers.PEERS)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu")
    parser.add_argument("--gigabytes", type=float, default=4.4)
    parser.add_argument("--runs", type=int, default=3, help="the most loads a loader, of which the median counts")
    parser.add_argument("--tmpfs", default="/dev/shm", help="a folder in memory")
    parser.add_argument("--disk", default="/var/tmp", help="a folder on a disk")
    options = parser.parse_args()
    if options.device != "cpu" and not in_new_process(torch.cuda.is_available):
        for case in options.case or CASES:
            report(case, skipped="there is no GPU; --device cpu loads into host memory")
        return int(os.environ.get("KVFERRY_REQUIRE_GPU") == "1")
    with tempfile.TemporaryDirectory(dir=options.tmpfs) as tmpfs, tempfile.TemporaryDirectory(dir=options.disk) as disk:
        return 0 if run(options, Path(tmpfs), Path(disk)) else 1


if __name__ == "__main__":
    sys.exit(main())
