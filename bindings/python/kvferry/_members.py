"""The caches of a binding, and which of the model's layers and heads each has."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from . import _abi as abi
from ._errors import InvalidArgumentError
from ._handles import Raw, raw_of
from ._layout import Layout
from ._library import sized
from ._memory import Cache
from ._values import integer, refuse, span, text

Members = Cache | Layout | Mapping[str, Cache | Layout]
Shard = range | Mapping[str, range] | None
Total = int | Mapping[str, int] | None


class Member(NamedTuple):
    """A kvf_member, and what it points to."""

    packed: abi.kvf_member
    source: Cache | Layout
    raw: Raw


def _shard(axis: str, extent: int, shard: object, total: object, owner: str) -> tuple[int, int]:
    """The first of the model's layers or heads that a cache has, and their total, which is 0 if it has them all."""
    if total is None:
        if shard is not None:
            raise refuse(axis, shard, f"also pass total_{axis}, the number that the whole model has")
        return 0, 0
    count = integer(total, f"total_{axis}", 1, abi.KVF_MAX_EXTENT)
    if shard is None:
        if count != extent:
            raise refuse(f"total_{axis}", count, f"{owner} has {extent}, so say which with {axis}=range(start, stop)")
        return 0, 0
    given = span(shard, axis)
    if given.count != extent:
        raise InvalidArgumentError(f"{axis} is {shard}, which has {given.count}, but {owner} has {extent} {axis}")
    if given.start + given.count > count:
        raise InvalidArgumentError(f"{axis} is {shard}, but total_{axis} is {count}")
    return given.start, count


def _member(name: str, source: object, owner: str, shards: dict[str, Any]) -> Member:
    if not isinstance(source, Cache | Layout):
        raise refuse(owner, source, "pass a Cache, a Layout, or a dict of those by name; `wrap` makes arrays a Cache")
    raw, geometry = raw_of(source, owner, type(source)), source.geometry
    own = {option: value.get(name) if isinstance(value, Mapping) else value for option, value in shards.items()}
    packed = sized(abi.kvf_member, name=text(name, "a cache's name"))
    packed.first_layer, packed.total_layers = _shard(
        "layers", geometry.layers, own["layers"], own["total_layers"], owner
    )
    packed.first_head, packed.total_heads = _shard("heads", geometry.heads, own["heads"], own["total_heads"], owner)
    if isinstance(source, Cache):
        packed.cache = raw
    else:
        packed.layout = raw
    return Member(packed, source, raw)


def members_of(caches: Members, **shards: Shard | Total) -> list[Member]:
    """`shards` are `layers`, `total_layers`, `heads` and `total_heads`: each one value for all, or one by name."""
    named = caches if isinstance(caches, Mapping) else {"": caches}
    for option, value in shards.items():
        for name in value if isinstance(value, Mapping) else ():
            if name not in named:
                raise InvalidArgumentError(f"{option} has an entry for {name!r}, but no cache has that name")
    return [
        _member(name, source, f"caches[{name!r}]" if name else "the cache", shards) for name, source in named.items()
    ]
