"""The scheduler's side: it owns the identity, and turns each step into orders for the ranks."""

import sys
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, KVCacheEvent
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor import Executor
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._errors import Error, UnsupportedError
from .._plugins.settings import Settings, open_configured_store
from ._adapters import RequestAdapters
from ._checks import Checks
from ._engine import CALL_RANK, logger, warn_of
from ._events import Events
from ._groups import Group
from ._identity import identity_of, lora_options_of, new_identity
from ._loads import Loads
from ._messages import Description, Job, Orders
from ._metrics import LEVELS, Stats
from ._reset import free_blocks_kept_for_loads
from ._saves import Saves, job_of
from ._spaces import Space

# A put sends what the memory tier cannot hold straight to the disk, and would keep the engine's blocks meanwhile.
_SHARE_OF_MEMORY_FOR_A_PUT = 0.8


class Planner:
    def __init__(self, config: VllmConfig, settings: Settings, scheduler: Scheduler, executor: Executor) -> None:
        self._config, self._scheduler, self._executor = config, scheduler, executor
        manager = scheduler.kv_cache_manager
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._may_save = config.kv_transfer_config.is_kv_producer
        self._store = open_configured_store(settings, lambda text: logger.warning("kvferry: %s", text))
        ranks: list[Description] = self._call_ranks("describe")
        spaces = _spaces_of(manager, ranks)
        self._identity = self._first_identity = identity_of(config, ranks[0].options, settings.path)
        self._call_ranks("join", spaces, self._identity)
        managers = manager.coordinator.single_type_managers
        self._groups = [Group(managers[number], space, self._store, self._identity) for number, space in spaces.items()]

        figures = self._store.stats()
        memory_bytes, has_disk = int(figures["memory_budget_bytes"]), figures["disk_budget_bytes"] > 0
        most_bytes = int(memory_bytes * _SHARE_OF_MEMORY_FOR_A_PUT) if has_disk else sys.maxsize
        self._stats, self._has_moved_blocks = Stats(), True
        self.loads = Loads(self._groups, memory_bytes, settings.timeout, self._stats)
        self.saves = Saves(self._groups, manager.block_pool, len(ranks), most_bytes, settings.timeout)
        self._checks = Checks([rank.rank for rank in ranks])
        self._adapters = RequestAdapters(settings, lora_options_of(config))
        self._events = None
        if manager.block_pool.enable_kv_cache_events:
            self._events = Events(self._groups, manager, MEDIUM_STORAGE if has_disk else MEDIUM_CPU)
        self._requests: dict[str, Request] = {}

        # Since the engine's own prefix cache was last reset: whether it has any block, and any of other weights.
        self._has_blocks = self._has_stale_blocks = False
        self._reset_engine_cache = manager.reset_prefix_cache
        manager.reset_prefix_cache = self._reset_prefix_cache
        logger.info("kvferry: the store %r has %d blocks. This is %s.", settings.path, figures["keys"], self._identity)

    def add_request(self, request: Request) -> None:
        self._requests[request.request_id] = request
        self._adapters.start(request)

    def match(self, request: Request, start: int) -> int | None:
        if self._adapters.is_pending(request):
            return None
        adapter = self._adapters.of(request)
        return self.loads.match(request, adapter, start) if adapter is not None and self._may_load else 0

    def finish_request(self, request: Request) -> None:
        if self._adapters.may_save(request):
            self.saves.note_finish(request)
        self.saves.forget(request.request_id)
        self.loads.forget(request)
        self._adapters.forget(request)
        self._requests.pop(request.request_id, None)

    def orders_for(self, step: SchedulerOutput) -> Orders:
        for request_id in step.preempted_req_ids or ():
            self.saves.forget(request_id)
        for new in step.scheduled_new_reqs:
            self._adapters.note_running(self._requests[new.req_id])
            self.loads.note_running(new.req_id)
        for request_id, tokens in step.num_scheduled_tokens.items():
            request = self._requests[request_id]
            adapter = self._adapters.of(request)
            if self._may_save and adapter is not None and self._adapters.may_save(request):
                self.saves.note_step(request, adapter, request.num_computed_tokens + tokens)
        for request_id, offered in step.kv_connector_block_state.boundary_state_offloads.items():
            if request_id in self._requests and self._adapters.may_save(self._requests[request_id]):
                self.saves.note_checkpoints(request_id, offered)
        self.saves.collect_loose_states()

        loads, is_idle = self.loads.end_step(), step.total_num_scheduled_tokens == 0
        check = None
        # Weights are mostly updated just after a reset. A check in the first step tells that from a later update.
        if loads or self.saves.needs_check() or not (is_idle or self._has_blocks):
            check = self._start_check()
            self._has_blocks = True
        return Orders(self._identity, self._checks.versions, check, loads, self._send_saves(), is_idle)

    def take_output(self, output: KVConnectorOutput) -> None:
        if report := output.kv_connector_worker_meta:
            for number, rank, version in report.checks:
                self._note_check(number, rank, version)
            self._note_refused(report.refused_saves)
            self.saves.note_reports(report.saves)
            self._has_moved_blocks |= bool(report.saves)
        for request_id in output.finished_recving or ():
            self.loads.end(request_id, request_id in output.failed_recving)
            self._has_moved_blocks = True

    def take_stats(self) -> Stats | None:
        if self._has_moved_blocks:
            self._has_moved_blocks = False
            try:
                figures = self._store.stats()
                self._stats.data |= {name: figures[name] for name in LEVELS}
            except Error as error:
                warn_of("the store's figures are late", error)
        return self._stats.take()

    def take_events(self) -> list[KVCacheEvent]:
        return [] if self._events is None else self._events.take()

    def clear(self) -> bool:
        """Durably removes this model's blocks: of the weights that it started with, and of those that it has now."""
        self._finish_saves()
        self.loads.forget_hits()
        try:
            own = {group.binding.space for group in self._groups}
            # Other set-ups of the same model have spaces of their own, and the list leaves out any that is empty.
            identities = (self._first_identity, self._identity)
            others = {space.id for space in self._store.spaces() if space.identity.startswith(identities)}
            for space in own | others:
                self._store.clear(space)
        except Error as error:
            logger.error("kvferry: the reset failed, so older blocks may come back after a restart: %s", error)
            self._renew_identity()
            return False
        return True

    def close(self) -> None:
        self._adapters.close()
        try:
            self._store.close()
        except Error as error:
            warn_of("the last blocks may not be on the disk", error)

    def _call_ranks(self, method: str, *arguments: object) -> list[Any]:
        return list(self._executor.collective_rpc(CALL_RANK, args=(method, *arguments)))

    def _start_check(self) -> int:
        number = self._checks.start(is_clean=not self._has_blocks)
        self.saves.wait_for_check(number)
        return number

    def _note_check(self, number: int, rank: int, version: int) -> None:
        if outcome := self._checks.note(number, rank, version):
            logger.info("kvferry: the weights have changed")
            self._renew_identity()
            if not outcome.is_clean:
                self.saves.drop_unsent()
                self._has_stale_blocks = True

    def _note_refused(self, saves: list[int]) -> None:
        for request in self.saves.requests_of(saves):
            self._adapters.note_mixed(request)

    def _renew_identity(self) -> None:
        self._identity = new_identity(self._config)
        logger.info("kvferry: this is now %s, whose blocks no other engine will hit", self._identity)
        self.loads.forget_hits()
        for group in self._groups:
            group.bind(self._identity)
        if self._events is not None:
            self._events.note_new_spaces()

    def _send_saves(self) -> dict[int, Job]:
        saves = self.saves.send(self._checks.passed)
        if self._events is not None:
            for save in saves.values():
                self._events.expect(save)
        return {number: job_of(save) for number, save in saves.items()}

    def _finish_saves(self) -> None:
        """Checks the weights, and waits for every save and load. An engine that sleeps has none of the three."""
        if self._executor.is_sleeping:
            return
        self.saves.collect_loose_states()
        number = self._start_check()
        for rank, version in self._call_ranks("check_weights"):
            self._note_check(number, rank, version)
        orders = Orders(self._identity, self._checks.versions, saves=self._send_saves())
        for refused in self._call_ranks("finish_saves", orders):
            self._note_refused(refused)
        self.saves.end_sent()
        self._has_moved_blocks = True

    def _reset_prefix_cache(self) -> bool:
        """Stands in for vLLM's, which would refuse while a save has a block, and tells no connector that it ran."""
        self._finish_saves()
        if not self._scheduler.running:
            free_blocks_kept_for_loads(self._scheduler, self.loads.not_running())
        if not self._reset_engine_cache():
            return False
        # Requests that hit the engine's stale blocks have saved them under the present identity.
        if self._has_stale_blocks:
            self._renew_identity()
        self._has_blocks = self._has_stale_blocks = False
        self._adapters.note_reset()
        return True


def _spaces_of(manager: KVCacheManager, ranks: list[Description]) -> dict[int, Space]:
    if len(hosts := {rank.host for rank in ranks}) > 1:
        raise UnsupportedError(f"a store serves one machine, but the ranks are on {sorted(hosts)}; leave kvferry out")
    # The ranks of one stage have the same shapes.
    stages = [shapes for _, shapes in sorted({rank.stage: rank.shapes for rank in ranks}.items())]
    spaces = {}
    for number in manager.kv_cache_config.prefix_cacheable_group_ids:
        group = manager.coordinator.single_type_managers[number]
        policy = f"{type(group).__name__}, {group.block_size} tokens"
        spaces[number] = Space(policy, isinstance(group, FullAttentionManager), [stage[number] for stage in stages])
    return spaces
