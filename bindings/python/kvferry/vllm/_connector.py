"""vLLM's interface. vLLM makes one connector for its scheduler, which has a `Planner`, and one for each `Rank`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._plugins.settings import Settings, read_settings
from ._engine import CALL_RANK, calling, logger
from ._metrics import PrometheusMetrics, Stats
from ._support import check_support

# vLLM's front end imports this module too, and should not get the model's layers with it.
if TYPE_CHECKING:
    from ._messages import Orders, Report
    from ._planner import Planner
    from ._rank import Rank


def _settings_of(config: KVTransferConfig) -> Settings:
    return read_settings(config.kv_connector_extra_config, where="kv_connector_extra_config")


class KvferryConnector(KVConnectorBase_V1, SupportsHMA):
    """A prefix cache in a kvferry store, which outlives the engine and is shared with its replicas."""

    _planner: Planner
    _rank: Rank

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = _settings_of(self._kv_transfer_config)
        self._side: Planner | Rank | None = None
        if role == KVConnectorRole.SCHEDULER:
            check_support(vllm_config, kv_cache_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # vLLM asks this before it loads the model, which is the time to hear of a misspelt setting.
        _settings_of(kv_transfer_config)
        return KVCacheAccess.IN_PROCESS

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_kv_connector_stats(self) -> Stats | None:
        return None if self._side is None else self._side.take_stats()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> PrometheusMetrics:
        return PrometheusMetrics(*arguments)

    def shutdown(self) -> None:
        side, self._side = self._side, None
        if side is not None:
            side.close()

    # The scheduler's side.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.engine.core import EngineCore

        from ._planner import Planner

        super().bind_kv_cache_manager(kv_cache_manager)
        # Under MultiConnector, the policy in this connector's configuration is not the one that the scheduler reads.
        scheduler = calling(Scheduler)
        if not scheduler.recompute_kv_load_failures:
            scheduler.recompute_kv_load_failures = True
            scheduler.vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
            logger.info('kvferry: set kv_load_failure_policy to "recompute", so that the store never fails a request')
        executor = calling(EngineCore).model_executor
        self._side = self._planner = Planner(self._vllm_config, self._settings, scheduler, executor)

    def on_new_request(self, request: Request) -> None:
        self._planner.add_request(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._planner.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._planner.loads.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[CacheHitSource, int]:
        source = CacheHitSource.DISK if self._planner.loads.needed_the_disk(request) else CacheHitSource.HOST
        return {source: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self._planner.orders_for(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._planner.take_output(connector_output)

    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, None]:
        self._planner.finish_request(request)
        return False, None

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return self._planner.saves.has_any()

    def has_pending_block_frees(self) -> bool:
        return self._planner.saves.will_free_blocks()

    def take_events(self) -> list[KVCacheEvent]:
        return self._planner.take_events()

    def reset_cache(self) -> bool:
        return self._planner.clear()

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        from vllm.v1.worker.worker_base import WorkerBase

        from ._rank import Rank

        worker = calling(WorkerBase)
        self._side = self._rank = Rank(self._vllm_config, self._kv_cache_config, self._settings, worker, kv_caches)
        setattr(worker, CALL_RANK, lambda method, *arguments: getattr(self._rank, method)(*arguments))

    def unregister_kv_caches(self) -> None:
        self._rank.sleep()

    def restore_kv_caches(self) -> None:
        self._rank.wake()

    def start_load_kv(self, forward_context: object, **options: object) -> None:
        """No load is for the step that brings its orders, so all start in `wait_for_save`."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A load is ordered before the whole step that first reads it."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **options: object) -> None:
        """Saves are of whole blocks."""

    def wait_for_save(self) -> None:
        self._rank.start(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._rank.poll()

    def build_connector_worker_meta(self) -> Report | None:
        return self._rank.take_report()
