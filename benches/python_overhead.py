"""Prints what Python adds to the C call in a one-block copy, as one JSON line a case.

Both ways submit the same copy and free its handle, in turns, with an untimed wait between the two steps. The C call
is made through ctypes with arguments that were built beforehand, and the cost of ctypes itself, measured on a function
that does nothing, is taken off it. So all of ctypes counts against the package.
"""

import ctypes
import importlib.util
import json
import statistics
import sys
from time import perf_counter_ns as now
from typing import Any

import kvferry as kf
from kvferry import _abi as abi
from kvferry._library import lib, sized

ROUNDS = 5000
LIMIT_US = 10
SEPARATE_LAYERS = 32
AXES = "block layer kv token head dim"
GEOMETRY = kf.Geometry(blocks=4, layers=2, kv=2, tokens=16, heads=2, dim=64)


def doing_nothing(function: Any) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *function.argtypes)(("kvf_library_version", lib))


def measure(case: str, src: kf.Cache, dst: kf.Cache) -> None:
    kf.fill(src, pattern="random", value=1).wait()
    context = kf.default_context(src.device)._open()
    ids = [(ctypes.c_int64 * 1)(block) for block in (1, 3)]
    sides = [
        sized(abi.kvf_side, cache=cache._open(), ids=ctypes.addressof(each), id_count=1, id_dtype=abi.KVF_DTYPE_I64)
        for cache, each in zip((src, dst), ids, strict=True)
    ]
    packed = sized(abi.kvf_copy, src=ctypes.addressof(sides[0]), dst=ctypes.addressof(sides[1]))
    order = (abi.KVF_ORDER_NONE, None) if src.device is None else (abi.KVF_ORDER_ON_STREAM, kf.STREAM_LEGACY)
    handle = ctypes.c_void_p()
    arguments = context, ctypes.byref(packed), 1, *order, None, ctypes.byref(handle), None

    def through_ctypes(submit: Any, free: Any, wait: Any) -> int:
        started = now()
        submit(*arguments)
        taken = now() - started
        wait(handle, abi.KVF_FOREVER, None)
        started = now()
        free(handle)
        return taken + now() - started

    def through_package() -> int:
        started = now()
        transfer = kf.copy(src, dst, [1], [2])
        taken = now() - started
        transfer.wait()
        started = now()
        del transfer
        return taken + now() - started

    real = lib.kvf_transfer_submit, lib.kvf_transfer_free, lib.kvf_transfer_wait
    idle = [doing_nothing(function) for function in real]
    rounds = [(through_package(), through_ctypes(*real), through_ctypes(*idle)) for _ in range(ROUNDS)]
    package, direct, empty = (statistics.median(column) / 1000 for column in zip(*rounds, strict=True))

    def block(cache: kf.Cache, index: int) -> bytearray:
        data, layers = bytearray(cache.layout.block_bytes), cache.geometry.layers
        size = len(data) // layers
        for layer in range(layers):
            kf.copy_bytes(cache.locate(index, layer), data, size, dst_offset=layer * size).wait()
        return data

    wrong = sum(a != b for index in (2, 3) for a, b in zip(block(src, 1), block(dst, index), strict=True))
    figures = {"python_us": package, "c_us": direct - empty, "added_us": package - direct + empty}
    rounded = {name: round(value, 2) for name, value in figures.items()}
    print(json.dumps({"case": case, **rounded, "limit_us": LIMIT_US, "wrong_bytes": wrong}), flush=True)
    if wrong:
        sys.exit(f"{case}: {wrong} bytes are wrong")


def main() -> None:
    layout = kf.Layout(AXES, dtype="BF16", **GEOMETRY._asdict())
    measure("python_overhead_cpu", kf.allocate(layout), kf.allocate(layout))
    if not kf.has_gpu():
        print(json.dumps({"case": "python_overhead", "skipped": "there is no GPU"}))
        return
    caches = [kf.allocate(layout, tier="device") for _ in range(2)]
    if importlib.util.find_spec("torch"):
        import torch

        # With PyTorch's tensors, each call also asks for its current stream.
        if torch.cuda.is_available():
            caches = [kf.wrap(torch.zeros(GEOMETRY, dtype=torch.bfloat16, device="cuda"), AXES) for _ in range(2)]
            # And it checks that the storage of each tensor has not moved.
            shape = GEOMETRY.blocks, *GEOMETRY[2:]
            layers = [torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for _ in range(SEPARATE_LAYERS)]
            engine = kf.wrap(layers, "layer block kv token head dim")
            measure("python_overhead_layers", engine, kf.allocate(AXES, like=engine, tier="device"))
    measure("python_overhead", *caches)


if __name__ == "__main__":
    main()
