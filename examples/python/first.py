"""Offloads blocks of an engine's KV cache into another layout, wipes them, and restores them."""

import kvferry as kf
import numpy as np

# Four layers of [kv, block, token, head, dim]. PyTorch, CuPy and JAX arrays work too, on the GPU or not.
engine_kv = [np.random.rand(2, 64, 16, 8, 128).astype(np.float16) for _ in range(4)]
engine = kf.wrap(engine_kv, "layer kv block token head dim")
tier = "pinned" if kf.has_gpu() else "system"
pool = kf.allocate("block head layer kv token dim", like=engine, blocks=256, tier=tier)

blocks, saved = [7, 3, 12], [0, 1, 2]
before = kf.checksum(engine, blocks)
kf.copy(engine, pool, blocks, saved).wait()
assert kf.checksum(pool, saved) == before

for layer in engine_kv:
    layer[:] = 0
kf.copy(pool, engine, saved, blocks).wait()
assert kf.checksum(engine, blocks) == before
print(f"restored blocks {blocks} from {pool}")
