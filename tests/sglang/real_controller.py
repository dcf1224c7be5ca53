"""A server's ranks in this one process, each with SGLang's real pools, controller and back-end factory."""

import contextlib
import hashlib
import threading
import time
from types import SimpleNamespace
from unittest import mock

import torch
from kvferry.sglang import _identity, _server
from real_server import backend_settings, command_line
from sglang.srt.arg_groups.lora_hook import check_lora_server_args
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish, reset_context
from sglang.srt.server_args import prepare_server_args


def hashes(count, name="prompt"):
    return [hashlib.sha256(f"{name} {index}".encode()).hexdigest() for index in range(count)]


def resolve(model, **options):
    defaults = {"hicache_io_backend": "kernel", "hicache_mem_layout": "page_first"}
    # SGLang would take pytest's handlers off the log.
    with mock.patch("logging.basicConfig"):
        arguments = prepare_server_args(command_line(model, **defaults | options))
    arguments.resolve_once()
    check_lora_server_args(arguments)
    return arguments


@contextlib.contextmanager
def acting_as(arguments, world_rank=0, **parallel):
    """Until the end, this process is a scheduler that has just started."""
    reset_context()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank))
    with get_parallel().override(**parallel), mock.patch.object(_identity, "process_start_time", time.time):
        yield


def world(gather=lambda value: [value]):
    """Stands for the group of all a server's ranks."""
    return SimpleNamespace(all_gather_object=gather)


class Rank:
    def __init__(self, pools):
        self.pools = {name: host for name, (_, host) in pools.items()}
        self.main = self.pools["kv"]
        self.entries = [PoolEntry(name, host, device, None, name == "kv") for name, (device, host) in pools.items()]
        device, page = pools["kv"][0], self.main.page_size
        allocator = PagedTokenToKVPoolAllocator(device.size, page, device.dtype, "cpu", device, need_sort=False)
        alone = torch.distributed.group.WORLD
        self.controller = HybridCacheController(allocator, HostPoolGroup(self.entries), page, alone, threading.Event())

    @property
    def backend(self):
        return self.controller.storage_backend

    def slots(self, pages, pool="kv"):
        size = self.pools[pool].page_size
        return (torch.tensor(list(pages))[:, None] * size + torch.arange(size)).flatten()

    def transfer(self, pool, keys, pages, policy=PoolHitPolicy.ALL_PAGES):
        return PoolTransfer(pool, self.slots(pages, pool), keys=keys, hit_policy=policy)

    def save(self, keys, pages, *others, earlier=None):
        """Through the controller's backup thread. Returns how many pages it counts as saved."""
        self.controller.write_storage(self.slots(pages), [], keys, earlier, list(others) or None)
        return self.controller.ack_backup_queue.get().completed_tokens // self.main.page_size

    def load(self, keys, pages, pool="kv"):
        if pool == "kv":
            return self.backend.batch_get_v1(keys, self.slots(pages))
        return self.backend.batch_get_v2([self.transfer(pool, keys, pages)])[pool]


def start_ranks(make_pools, model, store, *, settings=None, places=None, **options):
    """`places` has for each rank what SGLang would refuse on a CPU, as overrides of its parallel context."""
    arguments = resolve(model, **options)
    places = places or [{}] * (options.get("tp_size", 1) * options.get("pp_size", 1))
    ranks, peers, sent = [], [], []
    for index, place in enumerate(places):
        with acting_as(arguments, index, **place):
            ranks.append(Rank(make_pools()))
            peers.append(_server.own_rank(ranks[-1].main))

    def gather(value):
        """A rank that has not started yet is taken to agree with this one."""
        sent.append(value)
        return sent + [(peer, *value[1:]) for peer in peers[len(sent) :]]

    for index, (rank, place) in enumerate(zip(ranks, places, strict=True)):
        with acting_as(arguments, index, world_group=world(gather), **place):
            config = backend_settings(store, **settings or {})
            rank.controller.attach_storage_backend("dynamic", 1, str(model), config, rank.entries)
    return ranks
