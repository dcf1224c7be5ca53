"""One of vLLM's cache groups, as the scheduler sees it. A position is an index in a request's block table."""

from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SingleTypeKVCacheManager
from vllm.v1.request import Request

from .._store import Store
from ._adapters import Adapter
from ._spaces import Space


class Group:
    def __init__(self, manager: SingleTypeKVCacheManager, space: Space, store: Store, identity: str) -> None:
        self.manager, self._space, self._store = manager, space, store
        self.number: int = manager.kv_cache_group_id
        self.block_tokens: int = manager.block_size
        self.block_bytes = space.block_bytes()
        self.is_prefix = space.is_prefix
        self.holds_states = isinstance(manager, MambaManager)
        self._hashes_per_block: int = manager.block_size // manager.block_pool.hash_block_size
        self.bind(identity)

    def bind(self, identity: str) -> None:
        self.binding = self._space.bind(self._store, identity, {}, 0)

    def hashes(self, request: Request, positions: range) -> list[bytes]:
        """Those of the prefixes that end with each block, as far as the request's tokens are known."""
        step = self._hashes_per_block
        return list(request.block_hashes[(positions.start + 1) * step - 1 : positions.stop * step : step])

    def keys(self, request: Request, adapter: Adapter, positions: range) -> list[bytes]:
        hashes = self.hashes(request, positions)
        return [each + adapter.key_suffix for each in hashes] if adapter.key_suffix else hashes

    def needed(self, start: int, end: int) -> range:
        """The blocks from token `start` on that a request needs to go on at token `end`."""
        first = max(start, self.manager.get_num_skipped_tokens(end))
        return range(first // self.block_tokens, end // self.block_tokens)
