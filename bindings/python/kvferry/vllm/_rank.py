"""One rank's side: it moves the blocks that the scheduler names, and says when it has."""

import socket
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._binding import Binding
from .._errors import Error
from .._plugins.settings import Settings, open_configured_store
from ._adapters import LoadedAdapters
from ._caches import OwnCache, caches_of
from ._engine import logger, warn_of
from ._flight import Flight
from ._identity import options_of
from ._messages import Description, Job, Orders, Report
from ._metrics import Stats
from ._pages import Pages
from ._spaces import Shape, Space
from ._watch import WeightsWatch


@dataclass
class _Load:
    """It is good if its check finds the version of the weights that its keys stand for."""

    flight: Flight
    check: int
    version: int
    is_good: bool
    is_checked: bool = False


class Rank:
    def __init__(
        self,
        config: VllmConfig,
        cache_config: KVCacheConfig,
        settings: Settings,
        worker: Any,
        tensors: dict[str, torch.Tensor],
    ) -> None:
        parallel, stages = config.parallel_config, config.parallel_config.pipeline_parallel_size
        self._config, self._cache_config, self._timeout = config, cache_config, settings.timeout
        self._number = parallel.rank
        self._stage = parallel.rank % parallel.world_size // (parallel.world_size // stages)
        models = [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]
        self._tensors, self._pages = dict(tensors), Pages(config, cache_config.num_blocks, models)
        self._weights = WeightsWatch(config, worker, models)
        self._adapters = LoadedAdapters(getattr(worker.model_runner, "lora_manager", None))
        self._store = open_configured_store(settings, lambda text: logger.warning("kvferry: %s", text))

        # These three are by group. There are no caches while the engine sleeps.
        self._caches = self._wrap()
        self._spaces: dict[int, Space] = {}
        self._bindings: dict[int, Binding] = {}
        self._identity = ""

        self._loads: dict[str, _Load] = {}
        # A load that was reported before its end, which the model's stream waits for.
        self._early_load: Flight | None = None
        self._saves: dict[int, Flight] = {}
        self._results, self._report, self._stats = KVConnectorTransferResults(), Report(), Stats()

    # The scheduler calls the next four between steps, and waits for them.

    def describe(self) -> Description:
        shapes = {group: {name: Shape.of(own) for name, own in each.items()} for group, each in self._caches.items()}
        return Description(self._number, self._stage, socket.gethostname(), options_of(self._config), shapes)

    def join(self, spaces: dict[int, Space], identity: str) -> None:
        """Binds at the start, since that pins the memory tier."""
        self._spaces = spaces
        self._bind(identity)

    def check_weights(self) -> tuple[int, int]:
        """This rank, and the version of its weights."""
        self._take_checks(wait=True)
        return self._number, self._weights.check_every_byte()

    def finish_saves(self, orders: Orders) -> list[int]:
        """Gives the numbers of those that it has refused."""
        self.start(orders)
        self._wait_for_all()
        return self._report.refused_saves

    def start(self, orders: Orders) -> None:
        """Call it after the step's GPU work is queued, which saves read and loads must not overtake."""
        if orders.identity != self._identity:
            self._bind(orders.identity)
        for request, job in orders.loads.items():
            assert orders.check is not None
            is_good = bool(job.moves) and self._can_take(job)
            flight = self._get(job) if is_good else Flight(0)
            self._loads[request] = _Load(flight, orders.check, orders.versions[self._number], is_good)
        if orders.check is not None:
            self._weights.start_check(orders.check)
        for number, job in orders.saves.items():
            if self._can_take(job):
                self._saves[number] = self._put(job)
            else:
                self._report.saves.append(number)
                self._report.refused_saves.append(number)
        if orders.is_idle and self._loads and self._early_load is None:
            self._report_a_load_early()

    def poll(self) -> KVConnectorTransferResults:
        """The loads that the scheduler may go on from."""
        self._take_checks()
        if self._early_load is not None and self._early_load.has_ended():
            flight, self._early_load = self._early_load, None
            if flight.error is not None:
                raise RuntimeError("the GPU failed in a load that the model has read from") from flight.error
            self._count_load(flight)
        for request, load in list(self._loads.items()):
            if load.is_checked and load.flight.has_ended():
                self._end_load(request, load)
        for number, flight in list(self._saves.items()):
            if flight.has_ended():
                self._end_save(number, flight)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        return report if report.checks or report.saves else None

    def take_stats(self) -> Stats | None:
        return self._stats.take()

    def sleep(self) -> None:
        self._wait_for_all()
        self._caches, self._bindings = {}, {}

    def wake(self) -> None:
        self._caches = self._wrap()
        self._bind(self._identity)

    def close(self) -> None:
        self.sleep()
        try:
            self._store.close()
        except Error as error:
            warn_of("the last blocks may not be on the disk", error)

    def _wrap(self) -> dict[int, dict[str, OwnCache]]:
        groups, wanted = self._cache_config.kv_cache_groups, self._cache_config.prefix_cacheable_group_ids
        return {number: caches_of(groups[number], self._tensors, self._pages) for number in wanted}

    def _bind(self, identity: str) -> None:
        """A pipeline stage may have no layer of a group."""
        self._identity = identity
        self._bindings = {
            group: self._spaces[group].bind(self._store, identity, own, self._stage)
            for group, own in self._caches.items()
            if own and group in self._spaces
        }

    def _can_take(self, job: Job) -> bool:
        return bool(self._caches) and self._adapters.agrees_with(job.adapter)

    def _get(self, job: Job) -> Flight:
        flight = Flight(self._timeout)
        for group, keys, blocks in job.moves:
            if binding := self._bindings.get(group):
                flight.start(binding.get, keys, blocks, order="after", priority=1)
        return flight

    def _put(self, job: Job) -> Flight:
        flight = Flight(self._timeout)
        for group, keys, blocks in job.moves:
            if not all(own.heads.is_replica for own in self._caches[group].values()):
                flight.start(self._bindings[group].put, keys, blocks, order="after")
        return flight

    def _take_checks(self, wait: bool = False) -> None:
        for number, version in self._weights.finished_checks(wait).items():
            self._report.checks.append((number, self._number, version))
            for load in self._loads.values():
                if load.check == number:
                    load.is_checked, load.is_good = True, load.is_good and load.version == version

    def _report_a_load_early(self) -> None:
        """With nothing else to compute, the engine prepares the request's first step while its blocks are in flight."""
        self._take_checks(wait=True)
        request, load = next(iter(self._loads.items()))
        if load.is_good and load.flight.hold_stream():
            self._early_load = self._loads.pop(request).flight
            self._results.finished_recving.add(request)

    def _end_load(self, request: str, load: _Load) -> None:
        del self._loads[request]
        self._results.finished_recving.add(request)
        if load.is_good and load.flight.error is None:
            self._count_load(load.flight)
            return
        self._results.failed_recving.add(request)
        self._stats.count("failed_loads")
        if load.flight.error is not None:
            warn_of("a load failed, so its request is recomputed", load.flight.error)

    def _count_load(self, flight: Flight) -> None:
        self._stats.count("loaded_bytes", flight.arrived_bytes)
        self._stats.time("load_seconds", flight.seconds)

    def _end_save(self, number: int, flight: Flight) -> None:
        del self._saves[number]
        self._report.saves.append(number)
        if flight.arrived_bytes:
            self._stats.count("saved_bytes", flight.arrived_bytes)
            self._stats.time("save_seconds", flight.seconds)
        if flight.error is not None:
            self._stats.count("failed_saves")
            warn_of("some blocks were not saved", flight.error)

    def _wait_for_all(self) -> None:
        for flight in [self._early_load, *(load.flight for load in self._loads.values()), *self._saves.values()]:
            if flight is not None:
                flight.wait()
