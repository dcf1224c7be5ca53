"""Agrees on an identity with the server's other ranks."""

import hashlib
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._plugins.weights import UnknownWeights, fresh_identity
from . import _server as server
from ._identity import derive_identity
from ._ranks import Rank

logger = logging.getLogger("kvferry")


@dataclass(frozen=True)
class Agreement:
    """What a rank knows once it has heard from the others.

    Attributes:
        identity: Of the weights and options that the server started with.
        nonce: Random, and the same on all the ranks.
    """

    identity: str
    nonce: str
    model: server.ModelShape
    rank: Rank
    ranks: Sequence[Rank]


# By main host pool, which outlives its back end. When one is attached again, the ranks that are busy refuse on their
# own, so the others must not wait for them.
_agreements: weakref.WeakKeyDictionary[Any, Agreement] = weakref.WeakKeyDictionary()


def agree(store_folder: str, config: Any, main_pool: Any) -> Agreement:
    """All of a server's ranks must make their first call at the same time."""
    if not server.is_running():
        return _without_server(config, main_pool)
    if main_pool not in _agreements:
        _agreements[main_pool] = _among_ranks(store_folder, main_pool)
    return _agreements[main_pool]


def _among_ranks(store_folder: str, main_pool: Any) -> Agreement:
    model, rank = server.model_shape(), server.own_rank(main_pool)
    identity, reason = None, None
    try:
        identity = derive_identity(store_folder)
    except UnknownWeights as unknown:
        reason = str(unknown)
    gathered = server.gather((rank, identity, reason, fresh_identity()))
    ranks, identities, reasons, nonces = zip(*gathered, strict=True)
    if identity is None or len(set(identities)) > 1:
        reason = next(filter(None, reasons), "the ranks have different files, options or SGLANG_ variables")
        logger.warning("kvferry: no other server or later start will hit this one's pages, because %s", reason)
        identity = nonces[0]
    return Agreement(identity, nonces[0], model, rank, ranks)


def _without_server(config: Any, main_pool: Any) -> Agreement:
    """Neither the weights nor the other ranks are known, so the pool counts as a whole cache that nobody shares."""
    if main_pool not in _agreements:
        logger.warning("kvferry: only this host pool will hit its pages, because no server says which weights it has")
        nonce = fresh_identity()
        _agreements[main_pool] = Agreement(nonce, nonce, server.UNKNOWN_MODEL, Rank(), [Rank()])
    own = _agreements[main_pool]
    place = own.nonce, config.model_name, config.tp_rank, config.pp_rank, config.attn_cp_rank
    return replace(own, identity=hashlib.sha256(repr(place).encode()).hexdigest())
