"""Notices when a running server's weights change. SGLang tells no back end, so this wraps its updater's methods."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from ._server import option

logger = logging.getLogger("kvferry")


def _always(_request: Any) -> bool:
    return True


def _discards_weights(request: Any) -> bool:
    return (not request.tags or "weights" in request.tags) and not option("enable_weights_cpu_backup")


def _scrambles_weights(request: Any) -> bool:
    return bool(request.action == "reset_tensors")


# Each method of the updater that may change the weights, and whether a request to it does.
CHANGES: dict[str, Callable[[Any], bool]] = {
    "begin_weight_update": _always,
    "check_weights": _scrambles_weights,
    "end_weight_update": _always,
    "plugin_weight_update": _always,
    "release_memory_occupation": _discards_weights,
    "update_weights_from_disk": _always,
    "update_weights_from_distributed": _always,
    "update_weights_from_ipc": _always,
    "update_weights_from_tensor": _always,
}


class WeightWatch:
    """Names the weights that this process has now. All ranks get the same requests, so they come to the same name.

    Attributes:
        generation: Empty for the weights that the server started with.
    """

    def __init__(self) -> None:
        self.is_installed = False
        self.generation = ""
        self._changes = 0

    def install(self) -> None:
        """Call it once, before the scheduler's start takes the updater's methods into its table of requests."""
        for name, changes_weights in CHANGES.items():
            self._wrap_update(name, changes_weights)
        self._wrap_reset()
        self.is_installed = True

    def _wrap_update(self, name: str, changes_weights: Callable[[Any], bool]) -> None:
        update = getattr(SchedulerWeightUpdaterManager, name)

        @functools.wraps(update)
        def watched(updater: Any, recv_req: Any) -> Any:
            # Before the update, and whatever comes of it: one that fails may have changed some tensors.
            if changes_weights(recv_req):
                self._note_change()
            return update(updater, recv_req)

        setattr(SchedulerWeightUpdaterManager, name, watched)

    def _wrap_reset(self) -> None:
        reset = HiCacheController.reset

        @functools.wraps(reset)
        def watched(controller: Any) -> None:
            reset(controller)
            # Until a flush, SGLang's own cache has pages of the older weights, and may have saved some as new.
            if self._changes:
                self.generation = f"change {self._changes}, flushed"

        HiCacheController.reset = watched

    def _note_change(self) -> None:
        if not self._changes:
            logger.info("kvferry: the weights are changing, so from now on only this server's newer pages will hit")
        self._changes += 1
        self.generation = f"change {self._changes}"


watch = WeightWatch()
