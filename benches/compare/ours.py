"""kvferry, called through ours.c."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch
from pools import Pools, tensor_at


def check(failure: bytes | None) -> None:
    if failure:
        raise RuntimeError(f"kvferry: {failure.decode()}")


class Kvferry:
    def __init__(self, path: str, device: torch.device, pinned_bytes: int) -> None:
        self.library = library = ctypes.CDLL(path)
        library.start.argtypes = [c_int, c_uint64, c_void_p]
        library.bind_pools.argtypes = [c_void_p, c_void_p, c_void_p, c_uint64]
        library.move.argtypes = [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p]
        library.start.restype = library.bind_pools.restype = library.move.restype = c_char_p
        on_gpu = device.type == "cuda"
        self.stream = torch.cuda.current_stream().cuda_stream if on_gpu else None
        address = c_void_p()
        check(library.start(device.index if on_gpu else -1, pinned_bytes, ctypes.byref(address)))
        self.pinned = tensor_at(address.value, pinned_bytes) if address.value else None

    def way(self, pools: Pools, to_universal: bool, by_layer: bool = False) -> Callable[[], None]:
        s, blocks = pools.shape, len(pools.universal)
        geometry = (c_uint64 * 6)(blocks, s.layers, s.kv, s.tokens, s.heads, s.dim)
        layers = (c_void_p * s.layers)(*(layer.data_ptr() for layer in pools.paged))
        check(self.library.bind_pools(geometry, layers, pools.universal.data_ptr(), blocks * s.bytes))
        ids = pools.paged_ids.data_ptr(), pools.universal_ids.data_ptr()
        move, arguments = self.library.move, (*ids, pools.moved, to_universal, by_layer, self.stream)
        return lambda: check(move(*arguments))
