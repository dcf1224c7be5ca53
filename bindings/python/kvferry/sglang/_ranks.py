"""Decides what a rank shares with the others: which heads and layers of a space it has, and whether it saves them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rank:
    """One scheduler process of a server. By default it is the only one, and its layers are not known.

    Attributes:
        node: Its machine. Each has a store of its own.
        replica: Its group under data-parallel attention. Each group has a whole cache.
        tp_rank, tp_size: Its place among the ranks that divide the attention's heads.
        cp_rank, cp_size: Its place in context parallelism.
        pp_rank, pp_size: Its stage of the pipeline.
        layers: The model's layers that its main pool says it covers.
        pool_layers: How many layers that pool holds. A hybrid model has fewer, and a packed draft model more.
    """

    node: int = 0
    replica: int = 0
    tp_rank: int = 0
    tp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    layers: range = range(0)
    pool_layers: int = 0


@dataclass(frozen=True)
class Share:
    """A rank's part in the space of one pool.

    Attributes:
        scope: Goes into the identity. It is empty if the space holds the whole model, however that is divided.
        heads, total_heads: By plane. A plane with no entry is whole.
        layers, total_layers: None if the rank has all the layers of the space.
        saves: False if another rank saves the same bytes.
        parts: A key takes up to this many times the room of the rank's own part.
    """

    scope: str
    heads: Mapping[str, range]
    total_heads: Mapping[str, int]
    layers: range | None
    total_layers: int | None
    saves: bool
    parts: int


def heads_of(rank: Rank, count: int, total: int | None) -> range | None:
    """Which of `total` heads a rank has. None unless `count` is what an even division or replication gives it."""
    if not total or (total % rank.tp_size and rank.tp_size % total) or count != max(1, total // rank.tp_size):
        return None
    first = rank.tp_rank * total // rank.tp_size
    return range(first, first + count)


def share_of(
    rank: Rank, ranks: Sequence[Rank], heads: Mapping[str, tuple[int, int | None]], model_layers: int | None
) -> Share:
    """Every rank of a stage comes to the same scope, or else each to its own.

    Args:
        ranks: All of the server's.
        heads: For each plane, the heads that this rank has, and the model's if that is known.
        model_layers: The model's, if the pool's layers are those that `Rank.layers` names.
    """
    replica = [each for each in ranks if each.replica == rank.replica]
    stage_is_local = all(each.node == rank.node for each in replica if each.pp_rank == rank.pp_rank)
    stage = f"stage {rank.pp_rank}/{rank.pp_size}" if rank.pp_size > 1 else ""

    totals = {name: total for name, (_, total) in heads.items() if total}
    ranges = {name: found for name, (count, total) in heads.items() if (found := heads_of(rank, count, total))}
    is_replicated = all(total == 1 for total in totals.values())
    # A key is there only once one machine's store has all its parts.
    if len(ranges) < len(heads) or rank.cp_size > 1 or not (stage_is_local or is_replicated):
        own = f"tp {rank.tp_rank}/{rank.tp_size} cp {rank.cp_rank}/{rank.cp_size} {stage}"
        return Share(own.rstrip(), {}, {}, None, None, saves=True, parts=1)

    is_first_holder = any(rank.tp_rank * total % rank.tp_size == 0 for total in totals.values())
    saves = is_first_holder or not stage_is_local
    parts = min(rank.tp_size, max(totals.values()))
    if model_layers is not None and _stages_make_the_model(replica, model_layers):
        return Share("", ranges, totals, rank.layers, model_layers, saves, parts * rank.pp_size)
    return Share(stage, ranges, totals, None, None, saves, parts)


def _stages_make_the_model(replica: Sequence[Rank], model_layers: int) -> bool:
    """Whether the stages are on one machine, and their pools hold each of the model's layers once."""
    if len({each.node for each in replica}) > 1 or any(each.pool_layers != len(each.layers) for each in replica):
        return False
    stages = {each.pp_rank: each.layers for each in replica}
    return [layer for stage in sorted(stages) for layer in stages[stage]] == list(range(model_layers))
