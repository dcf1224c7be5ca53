"""Frees the blocks that vLLM keeps only because it has a connector, and that would make a reset of its cache fail.

A reset that preempts the running requests, as pausing does for new weights, raises if any block is left in use.
"""

from collections.abc import Iterable

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus


def free_blocks_kept_for_loads(scheduler: Scheduler, loaded: Iterable[Request]) -> None:
    """Call it once the ranks have finished every step and load. `loaded` have not run since their load was planned."""
    manager = scheduler.kv_cache_manager
    # vLLM delays the reuse of blocks that a step in flight may write, in case a load would overtake it.
    while scheduler.deferred_frees:
        _, blocks = scheduler.deferred_frees.popleft()
        manager.block_pool.free_blocks(reversed(blocks))
    for request in loaded:
        request.num_computed_tokens = 0
        manager.free(request)
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            scheduler.failed_recving_kv_req_ids.add(request.request_id)
