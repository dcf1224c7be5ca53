"""Lets SGLang's HiCache run without a GPU. Import it before SGLang.

It supplies what SGLang has only for a GPU: pinning, and the kernels that copy between its device pools and its
host pools. The scheduler, the radix tree, the controller and the pools are SGLang's own.
"""

import contextlib
import importlib.machinery
import os
import queue
import sys
import types
import warnings
from unittest import mock

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    # SGLang wants a list of cores for each rank, but pins nothing without its own kernels.
    SGLANG_CPU_OMP_THREADS_BIND="0|0|0|0",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
)

import torch
import transformers.utils


class AbsentPackages:
    """An importer of packages that SGLang imports whether or not it calls them, and that have no build to use here."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in ("sgl_kernel", "torchvision"):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


class AbsentModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if self.__name__.startswith("torchvision"):
            # SGLang asks it for constants while it is imported. The tests have no images.
            return mock.MagicMock()
        return mock.MagicMock(side_effect=NotImplementedError(f"{self.__name__}.{name} is not there on the CPU"))


def copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def load_layer_of_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


def save_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // len(dst_ptrs)
    for index, device in enumerate(src_ptrs):
        host, layer = dst_ptrs[index // layers], index % layers
        host[dst_indices // page_size, layer, dst_indices % page_size] = device[src_indices]


def unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def supply_what_needs_a_gpu():
    from sglang.srt.mem_cache.pool_host import common, mamba, mha, mla

    torch.tensor, torch.zeros, torch.empty = unpinned(torch.tensor), unpinned(torch.zeros), unpinned(torch.empty)
    torch.Tensor.pin_memory = lambda tensor: tensor
    common.ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.zeros(dims, dtype=dtype)
    for module in mamba, mha, mla:
        module.transfer_kv_direct = copy_rows
        module.transfer_kv_per_layer_direct_pf_lf = load_layer_of_pages
        module.transfer_kv_all_layer_direct_lf_pf = save_pages


@contextlib.contextmanager
def replicated_heads():
    """With more ranks than KV heads, the ranks share heads as on GPUs. On a CPU, SGLang pads them."""
    padding = "sglang.srt.model_executor.model_runner.adjust_config_with_unaligned_cpu_tp"
    with (
        mock.patch(padding, lambda config, *_: config),
        mock.patch("kvferry.sglang._server._pads_heads", lambda _: False),
    ):
        yield


class RestlessQueue(queue.Queue):
    def get(self, block=True, timeout=None):
        return super().get(block, timeout and min(timeout, 0.05))


def stop_storage_threads_sooner():
    """They look for a stop once a second, which each flush and each detach would wait for."""
    from sglang.srt.managers import cache_controller

    cache_controller.Queue = RestlessQueue


def probe_ports_on_loopback():
    from sglang.srt.utils import network

    addresses = network._get_addrinfos_for_bind
    network._get_addrinfos_for_bind = lambda host=None, port=0: addresses(host or "127.0.0.1", port)


warnings.filterwarnings("ignore", "Triton is not supported|Only CUDA, HIP and XPU support")
transformers.utils.logging.disable_progress_bar()
# The answer is remembered, so transformers goes on without it.
assert not transformers.utils.is_torchvision_available()
sys.meta_path.append(AbsentPackages())
torch.ops.sgl_kernel = AbsentModule("sgl_kernel")
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = mock.MagicMock()
supply_what_needs_a_gpu()
probe_ports_on_loopback()
stop_storage_threads_sooner()
