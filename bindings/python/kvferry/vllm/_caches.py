"""One rank's layers, gathered into the caches that it binds."""

from collections import defaultdict
from typing import NamedTuple

import torch
from vllm.v1.kv_cache_interface import KVCacheGroup

from .._memory import Cache
from .._wrap import wrap
from ._pages import AXES, Heads, Pages, Plane


class OwnCache(NamedTuple):
    """The planes that are alike in a group's layers."""

    cache: Cache
    heads: Heads
    layers: tuple[str, ...]


def caches_of(group: KVCacheGroup, tensors: dict[str, torch.Tensor], pages: Pages) -> dict[str, OwnCache]:
    """By names that are the same on every rank, and in every set-up whose bytes can be exchanged with these."""
    alike: dict[str, dict[str, Plane]] = defaultdict(dict)
    seen: set[int] = set()
    for layer, spec in group.kv_cache_specs.items():
        # A layer that reads another's cache is listed with that one's tensor.
        if tensors[layer].data_ptr() in seen:
            continue
        seen.add(tensors[layer].data_ptr())
        for plane in pages.planes_of(layer, spec, tensors[layer]):
            alike[_name_of(plane)][layer] = plane

    caches = {}
    for name, by_layer in alike.items():
        planes = list(by_layer.values())
        cache = wrap([plane.view for plane in planes], f"layer / {AXES}")
        caches[name] = OwnCache(cache, planes[0].heads, tuple(by_layer))
    return caches


def _name_of(plane: Plane) -> str:
    _, splits, _, tokens, kv, dim = plane.view.shape
    return f"{plane.form}: {plane.heads.total} x {splits * tokens} x {kv} x {dim} {plane.view.dtype}"
