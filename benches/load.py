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
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import load_model
import load_peers
import load_stream
import torch

CASES = ["load_tmpfs", "load_warm", "load_stream", "load_cold", "load_memory", "load_open"]
ON_DISK = {"load_warm", "load_stream", "load_cold"}
MIB = 1 << 20
STAGING_LIMIT = 64 * MIB
# Loads are repeated only while they have taken less than this in all. Slow ones vary least.
REPEAT_SECONDS = 0.8
# A disk's speed drifts by a fifth within a minute.
COLD_REPEAT_SECONDS = 8
Result = TypeVar("Result")
# The seconds that a load took, and its wrong bytes.
Run = tuple[float, int]


def in_new_process(work: Callable[..., Result], *arguments: Any) -> Result:
    """This process never starts CUDA, so a fork is as good as a fresh start and saves importing PyTorch again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def report(case: str, **figures: Any) -> None:
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps({"case": case, **rounded}), flush=True)


def timed_load(loader: str, setting: load_peers.Setting, folder: Path, model: load_model.Shapes, device: str) -> Run:
    load = load_peers.prepare(loader, setting)
    torch.ones(1, device=device)
    load_model.synchronize(device)
    start = time.perf_counter()
    tensors = load(folder, device)
    load_model.synchronize(device)
    return time.perf_counter() - start, load_model.wrong_bytes(tensors, model, device)


def link_gbps(device: str) -> float:
    """A plain copy from pinned memory."""
    source = torch.ones(256 * MIB, dtype=torch.uint8, pin_memory=device != "cpu")
    destination, seconds = source.to(device, copy=True), []
    for _ in range(5):
        start = time.perf_counter()
        destination.copy_(source)
        load_model.synchronize(device)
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


def figures_of(runs: list[Run], model: load_model.Shapes) -> dict[str, Any]:
    gbps = load_model.size(model) / statistics.median(run[0] for run in runs) / 1e9
    return {"gbps": gbps, "wrong_bytes": sum(run[1] for run in runs), "seconds": [round(run[0], 4) for run in runs]}


@dataclass
class Contender:
    loader: str
    setting: load_peers.Setting
    runs: list[Run] = field(default_factory=list)
    failure: str | None = None


def speed(case: str, folder: Path, model: load_model.Shapes, limit: float, options: argparse.Namespace) -> bool:
    """Runs one case for every loader, in turns. The ratio is to the best peer, and is left out if any peer failed."""
    contenders = [Contender(loader, {}) for loader in ["kvferry", *options.peers]]
    if case == "load_warm":
        contenders += [Contender(peer, each) for peer in options.peers for each in load_peers.WARM_SETTINGS[peer]]
    repeat_seconds = COLD_REPEAT_SECONDS if case == "load_cold" else REPEAT_SECONDS
    for _ in range(options.runs):
        for each in contenders:
            if each.failure is not None or sum(run[0] for run in each.runs) >= repeat_seconds:
                continue
            if case != "load_tmpfs":
                load_model.set_cached(folder, case == "load_warm")
            try:
                each.runs.append(in_new_process(timed_load, each.loader, each.setting, folder, model, options.device))
            except Exception as error:
                each.failure = repr(error)
                report(f"{case}_{each.loader}", setting=each.setting, failed=each.failure)
    if contenders[0].failure is not None:
        return False
    ours, at_default, at_best = figures_of(contenders[0].runs, model), {}, dict[str, float]()
    for each in contenders[1:]:
        if each.failure is None:
            figures = figures_of(each.runs, model)
            report(f"{case}_{each.loader}", setting=each.setting, **figures)
            at_best[each.loader] = max(figures["gbps"], at_best.get(each.loader, 0))
            if not each.setting:
                at_default[each.loader] = figures["gbps"]
    complete = len(at_default) == len(options.peers)

    def report_against(name: str, peers: dict[str, float]) -> None:
        best = max(peers, key=lambda peer: peers[peer]) if complete and peers else None
        ratio = ours["gbps"] / peers[best] if best else None
        report(name, **ours, limit_gbps=limit, ratio=ratio, best_peer=best, bytes=load_model.size(model))

    report_against(case, at_default)
    if case == "load_warm":
        report_against("load_warm_tuned", at_best)
    return complete and ours["wrong_bytes"] == 0


def streaming(folder: Path, model: load_model.Shapes, options: argparse.Namespace) -> bool:
    """The ratio is the speed of a stream into parameters over that of `load_into`."""
    load_model.set_cached(folder, True)
    ways = ["load_into", "load_stream"] if options.device == "cpu" else list(load_stream.WAYS)
    runs: dict[str, list[Run]] = {way: [] for way in ways}
    for _ in range(options.runs):
        for way in ways:
            if sum(run[0] for run in runs[way]) < REPEAT_SECONDS:
                runs[way].append(in_new_process(load_stream.timed_fill, way, folder, model, options.device))
    limit = figures_of(runs["load_into"], model)["gbps"]
    for way in ways[1:]:
        figures = figures_of(runs[way], model)
        report(way, **figures, limit_gbps=limit, ratio=figures["gbps"] / limit)
    return not any(run[1] for way in ways for run in runs[way])


def resident(figure: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(figure))


def peak_growth(folder: Path, model: load_model.Shapes, device: str) -> tuple[int, int]:
    kvferry = import_module("kvferry")
    index = torch.ones(1, device=device).device.index
    load_model.synchronize(device)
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
    if {"load_tmpfs", *ON_DISK} & set(cases):
        in_new_process(load_model.write, in_memory, model, options.device)
        link = in_new_process(link_gbps, options.device)
        if "load_tmpfs" in cases:
            passed &= speed("load_tmpfs", in_memory, model, link, options)
        if ON_DISK & set(cases):
            folder = shutil.copytree(in_memory, on_disk / "model")
            if "load_warm" in cases:
                passed &= speed("load_warm", folder, model, link, options)
            if "load_stream" in cases:
                passed &= streaming(folder, model, options)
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
    parser.add_argument("--runs", type=int, default=5, help="the most loads a loader, of which the median counts")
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
