"""SGLang's real host pools at tiny sizes, and their contents in one order whatever the layout."""

import torch
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.hybrid_cache.host_pool_config import prepare_host_pool_config
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.runtime_context import get_parallel, get_schedule
from tiny_models import PAGE

DEVICE_PAGES, LAYERS, DIM = 16, 4, 32


def own_layers():
    count = LAYERS // get_parallel().pp_size
    return range(get_parallel().pp_rank * count, (get_parallel().pp_rank + 1) * count)


def _sizes(**others):
    page, layers = get_schedule().page_size, own_layers()
    place = {"layer_num": len(layers), "start_layer": layers.start, "end_layer": layers.stop}
    return (
        {"size": DEVICE_PAGES * page, "page_size": page, "device": "cpu", "enable_memory_saver": False} | place | others
    )


def _with_host(device):
    return device, assembler.build_kv_host_pool(kv_pool=device, page_size=device.page_size)


def attention(total_heads=2, dtype=torch.bfloat16, **others):
    heads = max(1, total_heads // get_parallel().attn_tp_size)
    device = MHATokenToKVPool(**_sizes(dtype=dtype, head_num=heads, head_dim=DIM, enable_alt_stream=False, **others))
    return {"kv": _with_host(device)}


def unified_attention():
    """SGLang builds this layout only for back ends of its own."""
    device, _ = attention()["kv"]
    place = {"device_capacity_tokens": device.size, "start_layer": 0, "end_layer": LAYERS}
    info = device.get_device_pool_infos()[0].buffer_info
    return MHATokenToKVPoolHost(info, 2, 0, PAGE, "page_unified", head_group_num=device.head_num, **place)


def latent():
    return {"kv": _with_host(MLATokenToKVPool(**_sizes(dtype=torch.bfloat16, kv_lora_rank=64, qk_rope_head_dim=16)))}


def latent_with_indexer():
    shape = {"kv_lora_rank": 128, "qk_rope_head_dim": 16, "kv_cache_dim": 144, "index_head_dim": 128}
    device = DSATokenToKVPool(**_sizes(dtype=torch.bfloat16, **shape))
    layers = {layer: layer for layer in range(device.layer_num)}
    config = prepare_host_pool_config(
        root=device, full_layer_mapping=layers, transfer_layer_id_max=len(layers), transfer_page_size=device.page_size
    )
    return {entry.name: (device, entry.host_pool) for entry in assembler.build_host_pool_group(config=config).entries}


def attention_with_state(recurrent, conv, extra=()):
    """The shapes are those of one layer's state on this rank."""
    info = MambaStateBufferInfo(
        temporal=torch.zeros(2, DEVICE_PAGES, *recurrent),
        conv=(torch.zeros(2, DEVICE_PAGES, *conv, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=tuple(torch.zeros(DEVICE_PAGES, *shape) for shape in extra),
    )
    return attention() | {"mamba": (None, MambaPoolHost(info, 2, 0, device_capacity=DEVICE_PAGES, layout="page_first"))}


def compressed(layout):
    """As DeepSeek V4 has them: a main pool with no bytes, and pools of packed pages beside it."""
    device, _ = latent()["kv"]
    layers = [torch.zeros(DEVICE_PAGES, 600, dtype=torch.uint8) for _ in range(LAYERS)]
    pages = DeepSeekV4PagedHostPool("c4", layers, 600, 2 * DEVICE_PAGES, PAGE, layout)
    return {"kv": (device, LogicalHostPool(2 * DEVICE_PAGES * PAGE, PAGE, layout)), "deepseek_v4_c4": (None, pages)}


def arrays_of(pool):
    found = pool.index_k_with_scale_buffer if hasattr(pool, "index_k_with_scale_buffer") else pool.kv_buffer
    return [found] if isinstance(found, torch.Tensor) else list(found or ())


def scramble(pool, seed):
    generator = torch.Generator().manual_seed(seed)
    for array in arrays_of(pool):
        array.view(torch.uint8).random_(generator=generator)


def _in_order(array, pool):
    """One of K and V, or the latents, as [page, layer, token, head, dim]."""
    if pool.layout == "layer_first":
        return array.unflatten(1, (-1, pool.page_size)).permute(1, 0, 2, 3, 4)
    if pool.layout == "page_first":
        return array.unflatten(0, (-1, pool.page_size)).permute(0, 2, 1, 3, 4)
    if pool.layout == "page_head":
        return array.permute(0, 3, 2, 1, 4)
    assert pool.layout == "page_first_direct"
    return array


def values_of(pool, pages):
    """The bytes of K and V side by side, or of the latents, as [page, layer, token, head, bytes]."""
    if not isinstance(pool, MHATokenToKVPoolHost):
        halves = [_in_order(pool.kv_buffer, pool)]
    elif pool.layout == "page_unified":
        halves = pool.kv_buffer.permute(3, 0, 2, 4, 1, 5, 6).flatten(4, 5)
    else:
        halves = [_in_order(half, pool) for half in (pool.k_buffer, pool.v_buffer)]
    return torch.cat([half[list(pages)].contiguous().view(torch.uint8) for half in halves], dim=-1)


def bytes_of(pool, pages):
    """Pages as SGLang itself gives them to a back end."""
    return torch.stack([pool.get_data_page(page * pool.page_size).view(torch.uint8) for page in pages])
