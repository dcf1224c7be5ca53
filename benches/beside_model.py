"""Measures how much moving blocks slows a model that runs beside them, and prints JSON lines.

The model is a stream of 8192 x 8192 bf16 matrix products, replayed from a graph, at the batch of a
decode and of a prefill. Blocks move over and over until it ends. `ratio` is the model's time beside
kvferry over its time beside a plain copy of as many bytes, so lower is better. `gbps` and `limit_gbps`
are the speeds of the two meanwhile, and `share_of_alone` compares kvferry's with its speed on an idle GPU.

Each case prints a line for each pool layout, direction and load, and then one with the worst figures.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import kvferry as kf
import torch
from compare.pools import DEFAULT_LAYOUTS, REFERENCE, Layouts, Pools, Shape, finish, pool_blocks, tensor_at

WIDTH = 8192
# The products take turns on this many matrices, so that none finds its own in the L2 cache.
MATRICES = 4
PRODUCTS_A_GRAPH = 64
# Each load's batch, and how many replays of its graph make a round: about 75 ms on an H100, or several transfers.
LOADS = {"decode": (32, 24), "prefill": (2048, 3)}
ROUNDS = 5

Move = Callable[[], None]


@dataclass(frozen=True)
class Case:
    shape: Shape
    blocks: int
    by_layer: bool
    # The engine's cache, and each pool that it is tried with.
    engine_axes: str
    pool_axes: dict[str, str]


CASES = {
    "beside_decode": Case(
        REFERENCE,
        blocks=128,
        by_layer=False,
        engine_axes=DEFAULT_LAYOUTS.paged,
        pool_axes={"universal": DEFAULT_LAYOUTS.universal},
    ),
    "by_layer_beside": Case(
        REFERENCE,
        blocks=128,
        by_layer=True,
        engine_axes=DEFAULT_LAYOUTS.paged,
        pool_axes={"universal": DEFAULT_LAYOUTS.universal, "operational": "block layer kv token head dim"},
    ),
    # SGLang's device cache, and its layer_first pool: no run is longer than one token's 2 KiB.
    "short_runs_beside": Case(
        replace(REFERENCE, tokens=1),
        blocks=4096,
        by_layer=False,
        engine_axes="kv layer block token head dim",
        pool_axes={"layer_first": "kv layer block token head dim"},
    ),
}
PACKED = "packed_beside"


class Model:
    """Matrix products on a stream of their own."""

    def __init__(self, matrices: torch.Tensor, batch: int, replays: int) -> None:
        self.matrices, self.replays = matrices, replays
        self.inputs = torch.randn(batch, WIDTH, dtype=torch.bfloat16, device="cuda")
        self.outputs = torch.empty_like(self.inputs)
        self.began, self.ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.multiply()  # cuBLAS cannot set itself up during a capture.
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.multiply()
        self.start()
        self.seconds()

    def multiply(self) -> None:
        for product in range(PRODUCTS_A_GRAPH):
            torch.mm(self.inputs, self.matrices[product % MATRICES].T, out=self.outputs)

    def start(self) -> None:
        with torch.cuda.stream(self.stream):
            self.began.record()
            for _ in range(self.replays):
                self.graph.replay()
            self.ended.record()

    def running(self) -> bool:
        return not self.ended.query()

    def seconds(self) -> float:
        self.ended.synchronize()
        return self.began.elapsed_time(self.ended) / 1e3


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Rounds:
    """The times of a model, and of one way of moving the blocks beside it."""

    def __init__(self, model: Model, move: Move) -> None:
        self.model, self.move = model, move
        self.model_seconds: list[float] = []
        self.move_seconds: list[float] = []

    def run_one(self) -> None:
        self.model.start()
        moves = [timed(self.move)]
        while self.model.running():
            moves.append(timed(self.move))
        # The last move outlasted the model and ran partly alone, so it counts only if there is no other.
        self.move_seconds += moves[:-1] or moves
        self.model_seconds.append(self.model.seconds())


def plain_copy(dst: torch.Tensor, src: torch.Tensor) -> Move:
    def move() -> None:
        dst.copy_(src, non_blocking=True)
        torch.cuda.current_stream().synchronize()

    return move


def kvferry_copy(case: Case, pools: Pools, layouts: Layouts, offload: bool) -> Move:
    """The whole transfer as an engine makes it, except that no layer has to wait for the model."""
    engine = kf.wrap(list(pools.arranged(pools.paged, layouts.paged)), layouts.paged, dtype="BF16")
    pool = kf.wrap(pools.arranged(pools.universal, layouts.universal), layouts.universal, dtype="BF16", tier="pinned")
    engine_ids, pool_ids = pools.paged_ids.numpy(), pools.universal_ids.numpy()
    arguments = (engine, pool, engine_ids, pool_ids) if offload else (pool, engine, pool_ids, engine_ids)

    def whole_blocks() -> None:
        kf.copy(*arguments, order="after").wait()

    def save_by_layer() -> None:
        transfer = kf.copy(*arguments, by_layer=True, held=True)
        for layer in range(case.shape.layers):
            transfer.ready(layer)
        transfer.wait()

    def load_by_layer() -> None:
        transfer = kf.copy(*arguments, by_layer=True)
        for layer in range(case.shape.layers):
            transfer.wait_stream(stage=layer)
        finish(pools.device)
        transfer.wait()

    if not case.by_layer:
        return whole_blocks
    return save_by_layer if offload else load_by_layer


class Checked(Protocol):
    """The blocks of one direction of a case."""

    @property
    def moved(self) -> int: ...

    @property
    def shape(self) -> Shape: ...

    def poison(self) -> None: ...

    def wrong_bytes(self) -> int: ...


class PackedTrip:
    """Reference blocks of a real cache's values, which move between the GPU and a packed pool in one direction."""

    moved, shape = 128, REFERENCE

    def __init__(self, sample: Path, offload: bool) -> None:
        shape, blocks = self.shape, pool_blocks(self.moved)
        sheets = torch.frombuffer(bytearray(sample.read_bytes()), dtype=torch.int16).cuda()
        sheets = sheets.view(-1, shape.tokens, shape.dim)
        drawn = torch.randint(len(sheets), (shape.layers, 2, blocks, shape.heads), device="cuda")
        self.expected = sheets[drawn].transpose(3, 4).contiguous()
        self.values, self.offload = self.expected.clone(), offload
        self.engine = kf.wrap(list(self.values), DEFAULT_LAYOUTS.paged, dtype="BF16")
        self.pool = kf.allocate("universal", like=self.engine, tier="pinned", codec="lossless")
        self.engine_ids, self.pool_ids = (torch.randperm(blocks)[: self.moved].numpy() for _ in range(2))
        self.copy(offload=True)

    def copy(self, offload: bool) -> None:
        if offload:
            kf.copy(self.engine, self.pool, self.engine_ids, self.pool_ids, order="after").wait()
        else:
            kf.copy(self.pool, self.engine, self.pool_ids, self.engine_ids, order="after").wait()

    def move(self) -> None:
        self.copy(self.offload)

    def poison(self) -> None:
        cache, ids = (self.pool, self.pool_ids) if self.offload else (self.engine, self.engine_ids)
        kf.fill(cache, ids, value=0xA5).wait()

    def wrong_bytes(self) -> int:
        if self.offload:
            kf.fill(self.engine, self.engine_ids, value=0xA5).wait()
            self.copy(offload=False)
        return int((self.values.view(torch.uint8) != self.expected.view(torch.uint8)).sum())


def measure_packed(sample: Path, models: dict[str, Model]) -> Iterator[dict[str, Any]]:
    buffer = kf.Buffer.allocate(PackedTrip.moved * REFERENCE.bytes, "pinned")
    plain_host = tensor_at(buffer.pointer, buffer.nbytes)
    plain_gpu = torch.empty_like(plain_host, device="cuda")
    for direction, offload in (("offload", True), ("onboard", False)):
        trip = PackedTrip(sample, offload)
        plain = plain_copy(plain_host, plain_gpu) if offload else plain_copy(plain_gpu, plain_host)
        for load, model in models.items():
            yield {"case": f"{PACKED}_{direction}_{load}", **figures_beside(model, trip.move, plain, trip)}


def figures_beside(model: Model, ours: Move, plain: Move, pools: Checked) -> dict[str, Any]:
    ours()
    plain()
    alone = statistics.median(timed(ours) for _ in range(ROUNDS))
    pools.poison()
    with_ours, with_plain = Rounds(model, ours), Rounds(model, plain)
    # They take turns, since the GPU's clock drifts under this load.
    for _ in range(ROUNDS):
        with_plain.run_one()
        with_ours.run_one()
    gigabytes = pools.moved * pools.shape.bytes / 1e9
    move, plain_move = statistics.median(with_ours.move_seconds), statistics.median(with_plain.move_seconds)
    slowed, usual = statistics.median(with_ours.model_seconds), statistics.median(with_plain.model_seconds)
    return {
        "gbps": round(gigabytes / move, 2),
        "limit_gbps": round(gigabytes / plain_move, 2),
        "ratio": round(slowed / usual, 3),
        "wrong_bytes": pools.wrong_bytes(),
        "gbps_alone": round(gigabytes / alone, 2),
        "share_of_alone": round(alone / move, 3),
        "model_ms": round(slowed * 1e3, 1),
        "model_ms_beside_plain_copy": round(usual * 1e3, 1),
    }


def measure(name: str, models: dict[str, Model]) -> Iterator[dict[str, Any]]:
    case = CASES[name]
    pool_bytes, moved_bytes = pool_blocks(case.blocks) * case.shape.bytes, case.blocks * case.shape.bytes
    # The plain copy has memory of its own, so that it cannot disturb the bytes that are checked.
    buffer = kf.Buffer.allocate(pool_bytes + moved_bytes, "pinned")
    pinned = tensor_at(buffer.pointer, buffer.nbytes)
    pools = Pools(case.shape, case.blocks, torch.device("cuda:0"), pinned)
    plain_gpu = pools.empty(case.blocks).random_()
    plain_host = pinned[-len(plain_gpu) :]
    for layout, pool_axes in case.pool_axes.items():
        layouts = Layouts(case.engine_axes, pool_axes)
        for direction, offload in (("offload", True), ("onboard", False)):
            pools.prepare(offload)
            pools.expect(layouts)
            ours = kvferry_copy(case, pools, layouts, offload)
            plain = plain_copy(plain_host, plain_gpu) if offload else plain_copy(plain_gpu, plain_host)
            for load, model in models.items():
                yield {"case": f"{name}_{layout}_{direction}_{load}", **figures_beside(model, ours, plain, pools)}


def summary(name: str, lines: list[dict[str, Any]]) -> dict[str, Any]:
    """The highest ratio, and the speeds of the line where the blocks lose most."""
    slowest = min(lines, key=lambda line: line["share_of_alone"])
    return {
        "case": name,
        "gbps": slowest["gbps"],
        "limit_gbps": slowest["limit_gbps"],
        "ratio": max(line["ratio"] for line in lines),
        "wrong_bytes": sum(line["wrong_bytes"] for line in lines),
        "gbps_alone": slowest["gbps_alone"],
        "share_of_alone": slowest["share_of_alone"],
        "device": torch.cuda.get_device_name(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*CASES, PACKED]
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(known)}; by default all that can run")
    parser.add_argument("--sample", type=Path, help=f"a file from real_cache.py, which {PACKED} needs")
    arguments = parser.parse_args()
    names = arguments.cases or (known if arguments.sample else list(CASES))
    if unknown := set(names) - set(known):
        parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(known)}")
    if PACKED in names and not arguments.sample:
        parser.error(f"{PACKED} needs a real model's values; give --sample")
    if not torch.cuda.is_available():
        parser.exit(1, "these cases need a GPU, and PyTorch finds none\n")

    torch.cuda.set_stream(torch.cuda.Stream())
    matrices = torch.randn(MATRICES, WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda")
    models = {load: Model(matrices, batch, replays) for load, (batch, replays) in LOADS.items()}
    wrong_bytes = 0
    for name in names:
        lines = []
        for line in measure_packed(arguments.sample, models) if name == PACKED else measure(name, models):
            print(json.dumps(line), flush=True)
            lines.append(line)
            wrong_bytes += line["wrong_bytes"]
        print(json.dumps(summary(name, lines)), flush=True)
    return int(wrong_bytes > 0)


if __name__ == "__main__":
    sys.exit(main())
