"""SGLang's HiCache kernels, called through sglang.cu. As for the other peers, making the tables is not timed."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_void_p

import torch
from peers import Ways, in_order
from pools import Layouts, Pools, Shape, finish

COUNTS = ("blocks", "layers", "kv", "tokens", "row", "moved", "staging_blocks")
ARRAYS = ("gpu", "host", "staging", "layer_table", "gpu_slots", "host_slots", "first_gpu_slots", "host_slots_on_host")


class Job(ctypes.Structure):
    """See sglang.cu."""

    _fields_ = (*((name, c_int64) for name in COUNTS), *((name, c_void_p) for name in ARRAYS))


def staging_blocks(shape: Shape) -> int:
    """How many pages SGLang saves at a time: 64, or with separate K and V as many as 4,096 tokens and 64 MiB allow."""
    if shape.kv == 1:
        return 64
    return max(64, min(4096 // shape.tokens, (64 << 20) // shape.bytes))


def token_slots(ids: torch.Tensor, tokens: int) -> torch.Tensor:
    return (ids[:, None] * tokens + torch.arange(tokens)).view(-1)


class HiCache:
    # The host's is what SGLang calls page_first.
    layouts = Layouts("layer kv block token head dim", "kv block token layer head dim")

    @staticmethod
    def available() -> bool:
        """Whether this GPU runs what build_sglang compiles."""
        return torch.cuda.get_device_capability() >= (9, 0)

    def __init__(self, path: str) -> None:
        self.library = library = ctypes.CDLL(path)
        library.queue_transfer.argtypes = [c_void_p, c_int, c_void_p, c_void_p]
        library.queue_transfer.restype = library.load_kernel_name.restype = c_char_p
        self.load_stream = torch.cuda.Stream()

    def ways(self, pools: Pools, to_universal: bool, by_layer: bool) -> Ways:
        """SGLang always loads layer by layer. With `by_layer` it has its own stream, and the current one waits."""
        s, staged = pools.shape, staging_blocks(pools.shape)
        layer_table = [pools.paged[layer, kv].data_ptr() for kv in range(s.kv) for layer in range(s.layers)]
        host_slots = token_slots(pools.universal_ids, s.tokens)
        arrays = {
            "gpu": pools.paged,
            "host": pools.universal,
            "staging": pools.empty(staged),
            "layer_table": torch.tensor(layer_table).cuda(),
            "gpu_slots": token_slots(pools.paged_ids, s.tokens).cuda(),
            "host_slots": host_slots.cuda(),
            "first_gpu_slots": (pools.paged_ids * s.tokens).cuda(),
            "host_slots_on_host": host_slots,
        }
        counts = pools.blocks, s.layers, s.kv, s.tokens, s.heads * s.dim, pools.moved, staged
        job = ctypes.byref(Job(*counts, **{name: array.data_ptr() for name, array in arrays.items()}))
        model_stream = torch.cuda.current_stream().cuda_stream
        stream = self.load_stream.cuda_stream if by_layer else model_stream
        queue_transfer = self.library.queue_transfer

        def call() -> object:
            if failure := queue_transfer(job, to_universal, stream, model_stream):
                raise RuntimeError(f"SGLang: {failure.decode()}")
            return arrays  # Named here to keep them alive.

        finish(pools.device)
        way = "staged write-back" if to_universal else f"{self.library.load_kernel_name(job).decode()}, by layer"
        return {way: in_order(pools, to_universal, call)}
