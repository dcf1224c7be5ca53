"""Paged attention on the cache of vLLM's Triton back end: [block, head, token, key and value], in any layout."""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from .batch_ops import token_slices

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


def encode(values, cache_dtype, layer_scale):
    """Keys or values [token, head, dim] as the cache holds them."""
    if cache_dtype == "fp8":
        return (values.float() / layer_scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
    if cache_dtype == "fp8_per_token_head":
        scales = values.float().abs().amax(dim=-1, keepdim=True) / FP8_MAX
        return torch.cat([encode(values, "fp8", scales), scales.view(torch.uint8)], dim=-1)
    assert cache_dtype == "auto"
    return values


def decode(cached, cache_dtype, layer_scale):
    if cache_dtype == "fp8":
        return cached.view(FP8).float() * layer_scale
    if cache_dtype == "fp8_per_token_head":
        return decode(cached[..., :-4], "fp8", cached[..., -4:].contiguous().view(torch.float32))
    return cached.float()


class Attention(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, window, cache_dtype, *others, **named):
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.window = window
        self.kv_cache_dtype = cache_dtype

    def do_kv_cache_update(self, layer, keys, values, cache, slots):
        keys = encode(keys, self.kv_cache_dtype, layer._k_scale_float)
        values = encode(values, self.kv_cache_dtype, layer._v_scale_float)
        block_size = cache.shape[2]
        tokens = torch.nonzero(slots >= 0).flatten()
        blocks, offsets = slots[tokens] // block_size, slots[tokens] % block_size
        cache[blocks, :, offsets] = torch.cat([keys, values], dim=-1)[tokens]

    def forward(self, layer, queries, keys, values, cache, batch, output, **output_scales):
        if batch is None:
            return output
        for row, tokens in enumerate(token_slices(batch.query_start_loc)):
            blocks, length = batch.block_table_tensor[row], int(batch.seq_lens[row])
            output[tokens] = self.attend(layer, queries[tokens], cache, blocks, length)
        return output

    def attend(self, layer, queries, cache, blocks, length):
        """Reads only the tokens that some query sees, since the rest of the cache may hold anything."""
        first_query = length - len(queries)
        window = self.window or length
        positions = torch.arange(max(0, first_query - window + 1), length)
        block_size = cache.shape[2]
        keys, values = cache[blocks[positions // block_size], :, positions % block_size].chunk(2, dim=-1)
        keys = decode(keys, self.kv_cache_dtype, layer._k_scale_float)
        values = decode(values, self.kv_cache_dtype, layer._v_scale_float)
        ages = torch.arange(first_query, length)[:, None] - positions
        by_head = [each.transpose(0, 1)[None] for each in (queries.float(), keys, values)]
        visible = (ages >= 0) & (ages < window)
        return scaled_dot_product_attention(*by_head, visible, scale=self.scale, enable_gqa=True)[0].transpose(0, 1)


class MetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Backend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        """With TORCH_PLATFORM_SPLIT_BLOCKS set, vLLM has to split each of its blocks into blocks of 16 tokens."""
        return [16] if "TORCH_PLATFORM_SPLIT_BLOCKS" in os.environ else [MultipleOf(16)]
