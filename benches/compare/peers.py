"""Each way that PyTorch, kvbm-kernels and the driver's batch call have of moving the blocks. The fastest one counts.

Their pointer tables, index tensors and staging buffers are made beforehand and are not timed.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint, c_void_p

import torch
from pools import Layouts, Pools, finish

Ways = dict[str, Callable[[], object]]

BF16, NHD, BATCH_WITH_FALLBACK = 1, 0, 0
# The driver's CUmemcpySrcAccessOrder.
READ_IN_STREAM_ORDER, READ_IN_ANY_ORDER = 1, 3


def stream_wait() -> Callable[[], int]:
    """The driver's own wait, so that no peer is charged for PyTorch's wrapper around it."""
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    return functools.partial(ctypes.CDLL("libcuda.so.1").cuStreamSynchronize, stream)


def in_order(pools: Pools, to_universal: bool, *steps: Callable[[], object]) -> Callable[[], None]:
    """Runs the steps, which are listed from the paged side to the universal one, to completion."""
    ordered = steps if to_universal else steps[::-1]
    wait = stream_wait() if pools.device.type == "cuda" else lambda: 0

    def run() -> None:
        for step in ordered:
            step()
        if status := wait():
            raise RuntimeError(f"cuStreamSynchronize returned error {status}")

    return run


def pytorch_ways(pools: Pools, to_universal: bool) -> Ways:
    paged = pools.paged.permute(2, 4, 0, 1, 3, 5)
    universal = pools.universal
    paged_ids = pools.paged_ids.to(pools.device)
    universal_ids = pools.universal_ids.to(universal.device)

    def index() -> None:
        if to_universal:
            universal[universal_ids] = paged[paged_ids]
        else:
            paged[paged_ids] = universal[universal_ids]

    if not pools.crosses_link:
        return {"indexing": in_order(pools, to_universal, index)}

    staged = pools.empty(pools.moved).view(-1, *universal.shape[1:])
    pairs = list(zip(staged, (universal[i] for i in universal_ids.tolist()), strict=True))

    def permute() -> None:
        if to_universal:
            staged.copy_(paged[paged_ids])
        else:
            paged[paged_ids] = staged

    def carry() -> None:
        for on_gpu, on_host in pairs:
            dst, src = (on_host, on_gpu) if to_universal else (on_gpu, on_host)
            dst.copy_(src, non_blocking=True)

    return {"indexing, then a copy a block": in_order(pools, to_universal, permute, carry)}


class Kvbm:
    """The C entry points of kvbm-kernels."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)

        def entry(name: str, *types: type) -> Callable[..., int]:
            function = getattr(library, f"kvbm_kernels_{name}")
            function.argtypes = [c_void_p, c_void_p, *types, c_void_p]
            return function

        geometry = [c_size_t] * 6 + [c_int] * 2
        self.to_universal = entry("launch_universal_from_block", *geometry)
        self.from_universal = entry("launch_block_from_universal", *geometry)
        self.batch = entry("memcpy_batch", c_size_t, c_size_t, c_int)
        self.vectorized = entry("launch_vectorized_copy", c_size_t, c_int)

    def ways(self, pools: Pools, to_universal: bool) -> Ways:
        s, count = pools.shape, pools.moved
        stream = torch.cuda.current_stream().cuda_stream

        def step(function: Callable[..., int], *tables: torch.Tensor, rest: tuple[int, ...]) -> Callable[[], object]:
            arguments = (*(table.data_ptr() for table in tables), *rest, stream)

            def call() -> object:
                if status := function(*arguments):
                    raise RuntimeError(f"kvbm-kernels returned CUDA error {status}")
                return tables  # Named here to keep them alive.

            return call

        regions = torch.arange(s.layers * s.kv) * pools.paged.stride(1)
        offsets = pools.paged_ids[:, None] * pools.paged.stride(2) + regions
        chunks = (pools.paged.data_ptr() + 2 * offsets).cuda()
        blocks = pools.universal.data_ptr() + pools.universal_ids * s.bytes

        def permute(table: torch.Tensor) -> Callable[[], object]:
            function = self.to_universal if to_universal else self.from_universal
            geometry = (count, s.heads, s.layers, s.kv, s.tokens, s.dim, BF16, NHD)
            return step(function, table.cuda(), chunks, rest=geometry)

        ways: Ways = {"permute kernel": in_order(pools, to_universal, permute(blocks))}
        if pools.crosses_link:
            self.staging = pools.empty(count)
            staged = self.staging.data_ptr() + torch.arange(count) * s.bytes
            src, dst = (staged, blocks) if to_universal else (blocks, staged)
            batch = step(self.batch, src, dst, rest=(s.bytes, count, BATCH_WITH_FALLBACK))
            ways["permute kernel and batch copy"] = in_order(pools, to_universal, permute(staged), batch)
            kernel = step(self.vectorized, src.cuda(), dst.cuda(), rest=(s.bytes, count))
            ways["permute and copy kernels"] = in_order(pools, to_universal, permute(staged), kernel)
        finish(pools.device)
        return ways


class CopyAttributes(ctypes.Structure):
    """The driver's CUmemcpyAttributes."""

    _fields_ = (("source_order", c_uint), ("location_hints", c_uint * 4), ("flags", c_uint))


class DriverBatch:
    """One cuMemcpyBatchAsync for a transfer, as the CPU offloading of vLLM 0.35 makes it.

    The layouts are vLLM's defaults, so a piece is one layer of one block, and nothing is permuted.
    vLLM loads pieces under 28 KiB with a Triton kernel instead, which is not compared.
    """

    layouts = Layouts("layer block token head kv dim", "block layer token head kv dim")

    @staticmethod
    def available() -> bool:
        return hasattr(ctypes.CDLL("libcuda.so.1"), "cuMemcpyBatchAsync")

    def __init__(self) -> None:
        self.copy = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync
        self.copy.argtypes = [c_void_p] * 3 + [c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p]

    def ways(self, pools: Pools, to_universal: bool) -> Ways:
        s = pools.shape
        piece, layers = s.bytes // s.layers, torch.arange(s.layers)[:, None]
        on_gpu = pools.paged.data_ptr() + (layers * pools.blocks + pools.paged_ids) * piece
        on_host = pools.universal.data_ptr() + (pools.universal_ids * s.layers + layers) * piece
        dst, src = (on_host, on_gpu) if to_universal else (on_gpu, on_host)
        tables = dst, src, torch.full_like(src, piece)
        attributes = CopyAttributes(READ_IN_STREAM_ORDER if to_universal else READ_IN_ANY_ORDER)
        first_piece, failed_piece = c_size_t(0), c_size_t(0)
        pieces = (*(table.data_ptr() for table in tables), src.numel())
        options = ctypes.byref(attributes), ctypes.byref(first_piece), 1, ctypes.byref(failed_piece)
        arguments = (*pieces, *options, torch.cuda.current_stream().cuda_stream)

        def call() -> object:
            if status := self.copy(*arguments):
                raise RuntimeError(f"cuMemcpyBatchAsync returned error {status} for piece {failed_piece.value}")
            return tables  # Named here to keep them alive.

        return {"a piece for each layer of a block": in_order(pools, to_universal, call)}
