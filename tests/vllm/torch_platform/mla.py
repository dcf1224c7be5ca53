"""Latent attention on the cache of vLLM's MLA back ends: [block, token, latent and rotary part], in any layout."""

import torch
from vllm import _cpu_ops
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl


def read(cache, blocks, start, end):
    positions = torch.arange(start, end)
    return cache[blocks[positions // cache.shape[1]], positions % cache.shape[1]]


def gather_context(*, src_cache, dst, block_table, starts, cu_seq_lens):
    for row, (start, length) in enumerate(zip(starts.tolist(), cu_seq_lens.diff().tolist(), strict=False)):
        dst[cu_seq_lens[row] : cu_seq_lens[row + 1]] = read(src_cache, block_table[row], start, start + length)


# vLLM's own needs each layer's blocks to be contiguous.
_cpu_ops.gather_mla_context_cache_cpu = gather_context


class Mla(CPUMLAImpl):
    def do_kv_cache_update(self, latents, rotary, cache, slots, *quantization, **named):
        slots = slots.flatten()
        tokens = torch.nonzero(slots >= 0).flatten()
        blocks, offsets = slots[tokens] // cache.shape[1], slots[tokens] % cache.shape[1]
        cache[blocks, offsets] = torch.cat([latents, rotary.squeeze(1)], dim=-1)[tokens]

    def forward_mqa(self, queries, cache, batch, layer):
        queries = torch.cat(queries, dim=-1)
        outputs = []
        for query, blocks, length in zip(queries, batch.decode.block_table, batch.decode.seq_lens, strict=False):
            cached = read(cache, blocks, 0, length).float()
            weights = torch.softmax(query.float() @ cached.T * self.scale, dim=-1)
            outputs.append(weights @ cached[:, : self.kv_lora_rank])
        return torch.stack(outputs).to(queries.dtype), None


class MlaBackend(CPUMLABackend):
    @staticmethod
    def get_impl_cls():
        return Mla
