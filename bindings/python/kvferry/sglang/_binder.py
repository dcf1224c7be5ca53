"""Binds each host pool to its space."""

import logging
from typing import Any

from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.page_interleave import PageInterleaveHostPool

from .._errors import UnsupportedError
from .._plugins.settings import Settings
from .._store import Store
from ._agreement import agree
from ._moves import Mover
from ._pages import OpaquePages, Pages
from ._planes import byte_order_of, planes_of
from ._ranks import share_of
from ._space import PoolSpace, wrap_planes

logger = logging.getLogger("kvferry")


class Binder:
    """All of a server's ranks must make their first at the same time.

    Attributes:
        identity: Starts the identity of each of the model's spaces.
        nonce: Random, and the same on all the ranks.
    """

    def __init__(self, store: Store, settings: Settings, config: Any, main_pool: Any) -> None:
        if config.dcp_size > 1 or isinstance(main_pool, PageInterleaveHostPool):
            raise UnsupportedError(
                "kvferry cannot store a cache whose tokens are divided among ranks; "
                "leave out --dcp-size and --enable-kv-cache-sharding"
            )
        self._store, self._folder, self._config, self._main_pool = store, settings.path, config, main_pool
        self._mover = Mover(settings.timeout)
        self._agreed = agree(settings.path, config, main_pool)
        self.identity, self.nonce = f"sglang {self._agreed.identity[:32]}", self._agreed.nonce

    def bind(self, name: str, pool: Any) -> PoolSpace | None:
        """None for a pool that holds no bytes on this rank."""
        if isinstance(pool, LogicalHostPool) or getattr(pool, "layer_num", None) == 0:
            return None
        # What SGLang says of the main pool holds for those beside it, but for these.
        is_divided = name == "mamba" or name.startswith("draft") or isinstance(pool, MHATokenToKVPoolHost)
        is_replicated = self._config.is_rank_replicated and not is_divided
        planes = planes_of(name, pool, self._agreed.model, is_replicated)
        pages = OpaquePages(pool, is_replicated) if planes is None else Pages(pool, planes)
        caches = wrap_planes(pages)

        heads = {plane.name: (caches[plane.name].geometry.heads, plane.total_heads) for plane in pages.planes}
        model_layers = self._agreed.model.layers if pool is self._main_pool and planes is not None else None
        share = share_of(self._agreed.rank, self._agreed.ranks, heads, model_layers)

        # FP8 of any kind is held as bytes, and SGLang names the kind only here.
        dtype = (self._config.model_name or "").rpartition("dtype_")[2]
        byte_order = byte_order_of(pool) if planes is None or not share.heads else ""
        words = self.identity, name, dtype, self._main_pool.storage_format_tag, share.scope, byte_order
        identity = " ".join(word for word in words if word)
        space = PoolSpace(self._store, self._mover, pages, caches, identity, share)
        logger.info("kvferry: pool %s is space %s (%s) of the store in %s", name, space.id, identity, self._folder)
        return space
