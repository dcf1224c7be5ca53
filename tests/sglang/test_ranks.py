"""The rule that gives each rank its share, over many more servers than can be started."""

import itertools
from collections import defaultdict

import pytest
from kvferry.sglang._ranks import Rank, share_of

LAYERS = 6


def server(dp, pp, cp, tp, per_node):
    places = itertools.product(range(pp), range(dp), range(cp), range(tp))
    count = LAYERS // pp
    return [
        Rank(index // per_node, d, t, tp, c, cp, p, pp, range(p * count, (p + 1) * count), count)
        for index, (p, d, c, t) in enumerate(places)
    ]


def heads_in_pool(rank, total):
    """As SGLang's QKVParallelLinear loads them."""
    count, replicas = max(1, total // rank.tp_size), max(1, rank.tp_size // total)
    return [rank.tp_rank // replicas * count + head for head in range(count)]


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("total", [1, 2, 8])
def test_each_machine_saves_whole_keys_and_a_place_never_has_two_meanings(total, is_known):
    meanings = {}
    for shape in itertools.product((1, 2), (1, 2, 3), (1, 2), (1, 2, 4, 16), (1, 2, 8, 1000)):
        ranks, saved, needed = server(*shape), defaultdict(list), {}
        for rank in ranks:
            heads = heads_in_pool(rank, total)
            share = share_of(rank, ranks, {"values": (len(heads), total if is_known else None)}, LAYERS)
            places = list(
                itertools.product(share.layers or range(len(rank.layers)), share.heads.get("values", range(len(heads))))
            )
            geometry = share.total_layers or len(rank.layers), share.total_heads.get("values", len(heads))
            for place, content in zip(places, itertools.product(rank.layers, heads), strict=True):
                meaning = *content, rank.cp_rank, rank.cp_size
                assert meanings.setdefault((share.scope, geometry, place), meaning) == meaning, shape
            key = rank.node, rank.replica, share.scope
            saved[key] += places if share.saves else []
            needed[key] = set(itertools.product(*map(range, geometry)))
        assert {key: set(places) for key, places in saved.items()} == needed, shape
        if len({rank.node for rank in ranks}) == 1:
            assert all(len(places) == len(set(places)) for places in saved.values()), shape
