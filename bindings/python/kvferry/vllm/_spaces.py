"""The store's spaces for one engine: one for each of vLLM's cache groups, whichever ranks have its layers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .._binding import Binding
from .._layout import Layout, dtype_size
from .._memory import Cache
from .._store import Store
from ._caches import OwnCache


@dataclass(frozen=True)
class Shape:
    """One cache of a group, with all of the model's heads."""

    dtype: str
    layers: tuple[str, ...]
    kv: int
    tokens: int
    heads: int
    dim: int

    @classmethod
    def of(cls, own: OwnCache) -> "Shape":
        geometry = own.cache.geometry
        return cls(own.cache.dtype, own.layers, geometry.kv, geometry.tokens, own.heads.total, geometry.dim)

    def layout(self) -> Layout:
        extents = {"kv": self.kv, "tokens": self.tokens, "heads": self.heads, "dim": self.dim}
        return Layout("universal", dtype=self.dtype, layers=len(self.layers), **extents)

    def block_bytes(self) -> int:
        return len(self.layers) * self.kv * self.tokens * self.heads * self.dim * dtype_size(self.dtype)


@dataclass(frozen=True)
class Space:
    """One group of the whole model.

    Attributes:
        policy: How vLLM keeps the group's blocks.
        is_prefix: Whether a hit needs every block before it, as in full attention.
        stages: The caches of each pipeline stage, by name.
    """

    policy: str
    is_prefix: bool
    stages: list[dict[str, Shape]]

    def shapes(self, stages: int | None = None) -> dict[str, Shape]:
        """The caches of so many leading stages, or of all, with their layers joined."""
        joined: dict[str, Shape] = {}
        for stage in self.stages[:stages]:
            for name, shape in stage.items():
                earlier = joined[name].layers if name in joined else ()
                joined[name] = replace(shape, layers=earlier + shape.layers)
        return joined

    def block_bytes(self) -> int:
        return sum(shape.block_bytes() for shape in self.shapes().values())

    def bind(self, store: Store, identity: str, own: Mapping[str, OwnCache], stage: int) -> Binding:
        """With a rank's own caches, or for the scheduler with none."""
        whole, before = self.shapes(), self.shapes(stage)
        members: dict[str, Cache | Layout] = {name: shape.layout() for name, shape in whole.items()}
        heads, layers = {}, {}
        for name, (cache, shard, own_layers) in own.items():
            first_layer = len(before[name].layers) if name in before else 0
            members[name] = cache
            heads[name] = range(shard.first, shard.first + cache.geometry.heads)
            layers[name] = range(first_layer, first_layer + len(own_layers))
        # Two groups can have the same shapes, and differ only in which layers they hold.
        contents = repr([self.policy, sorted((name, shape.layers) for name, shape in whole.items())])
        return store.bind(
            members,
            identity=f"{identity}, group {hashlib.sha256(contents.encode()).hexdigest()[:16]}",
            heads=heads,
            total_heads={name: whole[name].heads for name in own},
            layers=layers,
            total_layers={name: len(whole[name].layers) for name in own},
            prefix=self.is_prefix,
        )
