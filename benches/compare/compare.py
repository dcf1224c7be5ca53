"""Runs kvferry and its peers on the same buffers, and prints a JSON line for each case.

The peers are kvbm-kernels and PyTorch, and across the link also SGLang's HiCache kernels and the
driver's batch call as vLLM makes it. Those two keep their engines' default layouts.

A time is the median of whole calls, from submit to completion, in the worse direction. Every way
of moving the blocks is first checked against a poisoned destination. Without a GPU, only the
permute in host memory is compared, with PyTorch.

The sweep's cases are named sweep_ROUTE_SHAPE_BLOCKS, and sweep_worst sums up those that ran.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from hicache import HiCache
from ours import Kvferry
from peers import DriverBatch, Kvbm, Ways, in_order, pytorch_ways
from pools import DEFAULT_LAYOUTS, REFERENCE, SWEPT, Layouts, Pools, Shape, pool_blocks

# For each route, whether it is run towards the universal pool, from it, or both.
DIRECTIONS = {"permute": (True, False), "offload": (True,), "onboard": (False,)}
SWEPT_BLOCKS = (1, 4, 16, 64, 256, 1024, 4096)
REFERENCE_BLOCKS = 128
BY_LAYER_BLOCKS = {"by_layer_peers": REFERENCE_BLOCKS, "by_layer_small_peers": 16}
SECONDS_A_WAY = 0.02
PEERS = ("kvbm", "pytorch", "sglang", "batch")
# A ratio from here up is a tie or better.
TIE = 0.98


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    shape: Shape
    blocks: int
    by_layer: bool = False


def median_seconds(run: Callable[[], object]) -> float:
    times: list[float] = []
    total = 0.0
    while len(times) < 3 or total < SECONDS_A_WAY:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median(times)


def plain_copy(pools: Pools, to_universal: bool) -> Callable[[], None]:
    """The limit: as many bytes between the same pools, contiguous on both sides."""
    count = pools.moved * pools.shape.elements
    paged, universal = pools.paged.view(-1)[:count], pools.universal.view(-1)[:count]
    dst, src = (universal, paged) if to_universal else (paged, universal)
    return in_order(pools, to_universal, lambda: dst.copy_(src, non_blocking=True))


class Comparison:
    def __init__(self, libraries: Path, device: torch.device, pinned_bytes: int) -> None:
        self.device = device
        on_gpu = device.type == "cuda"
        if on_gpu:
            # The driver's batch call refuses the legacy stream.
            torch.cuda.set_stream(torch.cuda.Stream())
        self.device_name = torch.cuda.get_device_name() if on_gpu else "the CPU"
        self.ours = Kvferry(str(libraries / "libcompare.so"), device, pinned_bytes)
        self.kvbm = Kvbm(str(libraries / "libkvbm_kernels.so")) if on_gpu else None
        self.sglang = HiCache(str(libraries / "libsglang_hicache.so")) if on_gpu and HiCache.available() else None
        self.batch = DriverBatch() if on_gpu and DriverBatch.available() else None
        if on_gpu and not self.batch:
            print("skipped: the driver's batch call needs CUDA 12.8", file=sys.stderr)

    def contestants(self, case: Case, pools: Pools, to_universal: bool) -> Iterator[tuple[str, Layouts, Ways]]:
        ours = self.ours.way(pools, to_universal, case.by_layer)
        if case.by_layer:
            yield "kvferry", DEFAULT_LAYOUTS, {"a stage for each layer": in_order(pools, to_universal, ours)}
        else:
            yield "kvferry", DEFAULT_LAYOUTS, {"submit and wait": ours}
            if self.kvbm:
                yield "kvbm", DEFAULT_LAYOUTS, self.kvbm.ways(pools, to_universal)
            yield "pytorch", DEFAULT_LAYOUTS, pytorch_ways(pools, to_universal)
            if self.batch and pools.crosses_link:
                yield "batch", self.batch.layouts, self.batch.ways(pools, to_universal)
        if self.sglang and pools.crosses_link:
            yield "sglang", self.sglang.layouts, self.sglang.ways(pools, to_universal, case.by_layer)

    def measure(self, case: Case) -> dict[str, Any]:
        host = None if case.route == "permute" else self.ours.pinned
        pools = Pools(case.shape, case.blocks, self.device, host)
        worst: dict[str, tuple[float, str]] = {}
        wrong: dict[str, int] = {}
        for to_universal in DIRECTIONS[case.route]:
            pools.prepare(to_universal)
            timings = {}
            for library, layouts, ways in self.contestants(case, pools, to_universal):
                pools.expect(layouts)
                for run in ways.values():
                    pools.poison()
                    run()
                    wrong[library] = wrong.get(library, 0) + pools.wrong_bytes()
                timings[library] = min((median_seconds(run), way) for way, run in ways.items())
            timings["limit"] = median_seconds(plain_copy(pools, to_universal)), "plain copy"
            worst = {name: max(timing, worst.get(name, timing)) for name, timing in timings.items()}
        return self.line(case, worst, wrong)

    def line(self, case: Case, timings: dict[str, tuple[float, str]], wrong: dict[str, int]) -> dict[str, Any]:
        gigabytes = case.blocks * case.shape.bytes / 1e9
        seconds = {name: timing[0] for name, timing in timings.items()}
        peers = [peer for peer in PEERS if peer in seconds]
        best_peer = min(peers, key=lambda peer: seconds[peer])
        # The target of one_block is stated against kvbm-kernels; the others, against the best peer.
        rival = seconds["kvbm" if case.name == "one_block" else best_peer]
        line = {
            "case": case.name,
            "route": case.route,
            "shape": case.shape.title,
            "blocks": case.blocks,
            "gbps": round(gigabytes / seconds["kvferry"], 2),
            "limit_gbps": round(gigabytes / seconds["limit"], 2),
            "ratio": round(rival / seconds["kvferry"], 3),
            "wrong_bytes": wrong["kvferry"],
            "us": round(seconds["kvferry"] * 1e6, 1),
            "best_peer": best_peer,
        }
        for peer in peers:
            line[f"{peer}_gbps"] = round(gigabytes / seconds[peer], 2)
            line[f"{peer}_us"] = round(seconds[peer] * 1e6, 1)
            line[f"{peer}_way"] = timings[peer][1]
            line[f"{peer}_wrong_bytes"] = wrong[peer]
        return line | {"device": self.device_name}


def sweep_worst(swept: list[dict[str, Any]]) -> dict[str, Any]:
    """The sweep's line with the lowest ratio, with totals over the whole sweep."""
    worst = min(swept, key=lambda line: line["ratio"])
    return {
        "case": "sweep_worst",
        **{key: worst[key] for key in ("gbps", "limit_gbps", "ratio")},
        "wrong_bytes": sum(line["wrong_bytes"] for line in swept),
        "worst_case": worst["case"],
        "best_peer": worst["best_peer"],
        "cases": len(swept),
        f"cases_under_{TIE}": sum(line["ratio"] < TIE for line in swept),
        "device": worst["device"],
    }


def all_cases(max_blocks: int, on_gpu: bool) -> list[Case]:
    routes = list(DIRECTIONS) if on_gpu else ["permute"]
    cases = [Case("one_block", "permute", REFERENCE, 1)] if on_gpu else []
    cases += [Case(f"{route}_peers", route, REFERENCE, min(REFERENCE_BLOCKS, max_blocks)) for route in routes]
    if on_gpu and HiCache.available():
        for name, blocks in BY_LAYER_BLOCKS.items():
            cases.append(Case(name, "onboard", REFERENCE, min(blocks, max_blocks), by_layer=True))
    for (name, shape), route, blocks in itertools.product(SWEPT.items(), routes, SWEPT_BLOCKS):
        if blocks <= max_blocks:
            cases.append(Case(f"sweep_{route}_{name}_{blocks}", route, shape, blocks))
    return cases


def matches(case: Case, pattern: str) -> bool:
    """Whether the pattern matches whole words of the name, so that `16` and `offload_mla` choose what they seem to."""
    return fnmatchcase(f"_{case.name}_", f"*_{pattern}_*")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        help="the cases, by words of their names: one_block, peers, by_layer, sweep, offload_mla, 'onboard_*_16'",
    )
    parser.add_argument("--libraries", type=Path, required=True, help="the folder of libcompare.so")
    parser.add_argument("--max-blocks", type=int, help="4096 on a GPU, 64 without")
    parser.add_argument("--chart", type=Path, help="where to draw the sweep (.svg or .png)")
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("skipped: one_block, by_layer, offload, onboard and all peers but PyTorch need a GPU", file=sys.stderr)
    elif not HiCache.available():
        print("skipped: by_layer and SGLang's kernels need compute capability 9.0", file=sys.stderr)
    cases = all_cases(options.max_blocks or (SWEPT_BLOCKS[-1] if on_gpu else 64), on_gpu)
    for pattern in options.patterns:
        if not any(matches(case, pattern) for case in cases):
            parser.error(f"no case matches {pattern!r}; the cases are {', '.join(case.name for case in cases)}")
    if options.patterns:
        cases = [case for case in cases if any(matches(case, pattern) for pattern in options.patterns)]
    pinned = [pool_blocks(c.blocks) * c.shape.bytes for c in cases if c.route != "permute"]
    device = torch.device("cuda:0" if on_gpu else "cpu")
    comparison = Comparison(options.libraries.resolve(), device, max(pinned, default=0))

    lines = []
    for case in cases:
        lines.append(comparison.measure(case))
        print(json.dumps(lines[-1]), flush=True)
    swept = [line for line in lines if line["case"].startswith("sweep_")]
    if swept:
        print(json.dumps(sweep_worst(swept)), flush=True)
    for line in lines:
        if line["ratio"] < TIE:
            peer = line["best_peer"]
            times = f"{line['us']} us against {line[f'{peer}_us']} of {peer} ({line[f'{peer}_way']})"
            print(f"behind in {line['case']}: {line['ratio']}, {times}", file=sys.stderr)
    if options.chart and swept:
        from chart import draw  # Importing matplotlib takes a while.

        draw(lines, options.chart)
    return int(any(line[key] for line in lines for key in line if key.endswith("wrong_bytes")))


if __name__ == "__main__":
    sys.exit(main())
