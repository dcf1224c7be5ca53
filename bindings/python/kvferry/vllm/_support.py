"""Refuses, at the start, the set-ups in which a hit could be wrong or could never come."""

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._errors import UnsupportedError
from ._engine import logger

_PLAIN_MANAGERS = (FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager)


def check_support(config: VllmConfig, cache_config: KVCacheConfig) -> None:
    if obstacle := _obstacle(config, cache_config):
        raise UnsupportedError(f"KvferryConnector {obstacle}")
    if not config.cache_config.prefix_caching_hash_algo.startswith("sha256"):
        logger.warning(
            "kvferry: with --prefix-caching-hash-algo %s, blocks hit in another process only if it has the same "
            "PYTHONHASHSEED. Use sha256 to keep them across restarts.",
            config.cache_config.prefix_caching_hash_algo,
        )


def _obstacle(config: VllmConfig, cache_config: KVCacheConfig) -> str | None:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        return "needs one scheduler for all ranks; use --distributed-executor-backend mp"
    if config.attention_config.hisparse_config is not None:
        return "cannot save HiSparse's cache; turn one of them off"
    if config.cache_config.use_replayssm:
        return "cannot save the state that ReplaySSM keeps outside the cache; turn one of them off"
    if not cache_config.prefix_cacheable_group_ids:
        return "has nothing to save, since this model has no cache that can be reused; leave it out"
    if not config.cache_config.enable_prefix_caching and not _works_without_prefix_caching(config, cache_config):
        return "needs prefix caching with this model and these options; pass --enable-prefix-caching, or leave it out"
    return None


def _works_without_prefix_caching(config: VllmConfig, cache_config: KVCacheConfig) -> bool:
    """vLLM also turns its prefix cache off by itself, for models whose blocks depend on more than their prefix."""
    model, media = config.model_config, config.model_config.multimodal_config
    # With both of its caches off, vLLM names an image by the number of its request.
    has_unhashed_media = media is not None and media.mm_processor_cache_gb == 0
    return (
        model.is_prefix_caching_supported
        and config.scheduler_config.enable_chunked_prefill
        and not model.is_diffusion
        and not has_unhashed_media
        and all(group.manager_cls in _PLAIN_MANAGERS for group in cache_config.kv_cache_groups)
    )
