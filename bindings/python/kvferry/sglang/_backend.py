"""The class that SGLang's controller calls."""

import contextlib
import hashlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult

from .._errors import Error, UnsupportedError
from .._plugins.settings import open_configured_store, read_settings
from . import _server as server
from ._binder import Binder
from ._hits import ends_of_prefix, ends_of_window
from ._meter import Meter
from ._space import PoolSpace
from ._updates import watch

logger = logging.getLogger("kvferry")

_MAIN_POOL = "kv"
_SGLANG_KEYS = (
    "backend_name",
    "module_path",
    "class_name",
    "interface_v1",
    "hicache_storage_pass_prefix_keys",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
)
# SGLang repeats the whole prefix with each batch, so past this many pages the cost of keeping its order is not paid.
_LONGEST_ORDERED_PREFIX = 8192
_SMALLEST_GOOD_PAGE = 16


@contextlib.contextmanager
def _logged(action: str) -> Iterator[None]:
    """An exception would end one of SGLang's storage threads, and then its server."""
    try:
        yield
    except Exception as error:
        logger.warning("kvferry: %s failed: %s", action, error, exc_info=not isinstance(error, Error))


class KvferryStorage(HiCacheStorage):
    """Keeps HiCache's pages in a store. Each of a server's ranks has one, and each host pool has a space."""

    # Which ranks save a pool is decided here, pool by pool.
    requires_rank_local_backup = True

    def __init__(self, config: Any, _arguments: Any = None) -> None:
        where = "--hicache-storage-backend-extra-config"
        self._settings = read_settings(config.extra_config, where=where, engine_keys=_SGLANG_KEYS)
        if server.is_running() and not watch.is_installed:
            if server.option("hicache_storage_backend") != "dynamic":
                raise UnsupportedError(
                    "kvferry cannot be attached to a running server, whose weights may have been updated unseen; "
                    "restart it with --hicache-storage-backend dynamic"
                )
            watch.install()
        # The controller reads this next, and otherwise copies each page once more.
        config.extra_config["interface_v1"] = 1

        self._config = config
        self._store = open_configured_store(self._settings, lambda text: logger.warning("kvferry: %s", text))
        self._meter = Meter()
        # None for a pool that holds no bytes on this rank.
        self._spaces: dict[str, PoolSpace | None] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """The first call after the constructor, on every rank."""
        self._binder = Binder(self._store, self._settings, self._config, mem_pool_host)
        self._spaces[_MAIN_POOL] = self._binder.bind(_MAIN_POOL, mem_pool_host)
        if mem_pool_host.page_size < _SMALLEST_GOOD_PAGE:
            logger.warning("kvferry: each page is a key of the store, so small ones are slow; pass --page-size 64")

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """For every pool, also the main one again."""
        name = str(host_pool_name)
        if name not in self._spaces:
            self._spaces[name] = self._binder.bind(name, host_pool)

    def _keys(self, hashes: Sequence[str]) -> list[bytes]:
        """SGLang's hashes cover the tokens, the cache salt, the extra key, the adapter's id and the images."""
        generation = watch.generation
        salt = f"{self._binder.nonce} {generation} " if generation else ""
        return [hashlib.sha256((salt + each).encode()).digest() for each in hashes]

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        with _logged("a look-up"):
            space = self._spaces[_MAIN_POOL]
            return 0 if space is None else space.match(self._keys(keys))
        return 0

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        with _logged("a look-up"):
            return self._look_up(self._keys(keys), pool_transfers or [])
        return PoolTransferResult(0, {}, [])

    def _look_up(self, keys: list[bytes], transfers: Sequence[Any]) -> Any:
        main = self._spaces[_MAIN_POOL]
        if main is not None:
            keys = keys[: main.match(keys)]
        elif not transfers:
            keys = []
        hits, restorable = {_MAIN_POOL: len(keys)}, set(range(1, len(keys) + 1))
        for transfer in transfers:
            space = self._spaces[transfer.name]
            present = [True] * len(keys) if space is None else space.contains(keys)
            if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                ends = ends_of_window(present, len(transfer.keys or ()) or 1)
            elif transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
                ends = ends_of_prefix(present, max(1, transfer.block_pages))
            else:
                ends = ends_of_prefix(present)
            hits[transfer.name] = max(ends, default=0)
            # Groups of blocks are a second form of the main pool's pages, which are of use without them.
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:
                restorable.intersection_update(ends)
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move(_MAIN_POOL, keys, host_indices, extra_info, is_save=False, is_chain=True)

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move(_MAIN_POOL, keys, host_indices, extra_info, is_save=True, is_chain=True)

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_pools(transfers, extra_info, is_save=False)

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_pools(transfers, extra_info, is_save=True)

    def _move_pools(self, transfers: Sequence[Any], extra_info: Any, *, is_save: bool) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for each in transfers:
            is_chain = each.hit_policy == PoolHitPolicy.ALL_PAGES
            moved = self._move(
                each.name, each.keys or [], each.host_indices, extra_info, is_save=is_save, is_chain=is_chain
            )
            results.setdefault(each.name, []).extend(moved)
        return results

    def _move(
        self, name: str, hashes: Sequence[str], slots: Any, extra_info: Any, *, is_save: bool, is_chain: bool
    ) -> list[bool]:
        count = 0
        with _logged(f"a {'save' if is_save else 'load'} of pool {name}"):
            space = self._spaces[name]
            if space is None or not hashes or (is_save and not space.saves):
                return [True] * len(hashes)
            keys, start = self._keys(hashes), time.perf_counter()
            count = space.save(keys, slots, is_chain) if is_save else space.load(keys, slots, is_chain)
            self._meter.record(is_save, count, count * space.page_bytes, time.perf_counter() - start)

            earlier = getattr(extra_info, "prefix_keys", None) or []
            if is_chain and count and len(earlier) <= _LONGEST_ORDERED_PREFIX:
                space.keep_order(self._keys(earlier) + keys[:count])
        return [index < count for index in range(len(hashes))]

    def clear(self) -> None:
        """Durably removes this model's pages, also those that a server with other ranks saved. Other models' stay.

        SGLang catches and logs what this raises.
        """
        ids = {space.id for space in self._spaces.values() if space is not None}
        ids.update(space.id for space in self._store.spaces() if space.identity.startswith(self._binder.identity))
        failures = []
        for space_id in ids:
            try:
                self._store.clear(space_id)
            except Error as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def close(self) -> None:
        with _logged("closing the store"):
            self._store.close()

    def get_stats(self) -> Any:
        return self._meter.take()

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def _refuse_tensors(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise UnsupportedError("kvferry moves pages of a host pool; call batch_get_v1 or batch_set_v1")

    # The base class requires these, and the controller calls none of them with interface_v1.
    get = set = batch_get = batch_set = _refuse_tensors
