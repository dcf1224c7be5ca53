"""Ways to fill a model's parameters, which exist already, from a checkpoint."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import load_model
import torch

Parameters = dict[str, torch.Tensor]


def at_once(kvferry: Any, folder: Path, parameters: Parameters, device: str) -> None:
    kvferry.load_into(folder, parameters)


def one_by_one(kvferry: Any, folder: Path, parameters: Parameters, device: str, tier: str | None = None) -> None:
    """As an engine does, with a blocking copy of each tensor."""
    for name, tensor in kvferry.stream(folder, device, tier=tier):
        parameters[name].copy_(torch.from_dlpack(tensor))


WAYS: dict[str, Callable[[Any, Path, Parameters, str], None]] = {
    "load_into": at_once,
    "load_stream": one_by_one,
    "load_stream_pinned": partial(one_by_one, tier="pinned"),
    "load_stream_system": partial(one_by_one, tier="system"),
}


def timed_fill(way: str, folder: Path, model: load_model.Shapes, device: str) -> tuple[float, int]:
    """The seconds that it takes, and the bytes that are wrong afterwards."""
    kvferry = import_module("kvferry")
    parameters = {name: torch.full(shape, -1, dtype=torch.bfloat16, device=device) for name, shape in model.items()}
    load_model.synchronize(device)
    start = time.perf_counter()
    WAYS[way](kvferry, folder, parameters, device)
    load_model.synchronize(device)
    return time.perf_counter() - start, load_model.wrong_bytes(parameters, model, device)
