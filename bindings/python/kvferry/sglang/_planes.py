"""Describes SGLang's host pools as arrays with named axes, in which a block is a page."""

import math
from dataclasses import dataclass
from typing import Any

from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from ._server import ModelShape, StateShape

# By --hicache-mem-layout. "slot" counts tokens through all the pages.
_MHA_AXES = {
    "layer_first": "kv layer slot head dim",
    "page_first": "kv slot layer head dim",
    "page_first_direct": "kv block layer token head dim",
    "page_head": "kv block head token layer dim",
    "page_unified": "block head layer kv token head dim",
}
_MLA_AXES = {
    "layer_first": "layer slot head dim",
    "page_first": "slot layer head dim",
    "page_first_direct": "block layer token head dim",
    "page_unified": "block layer token dim",
}
# A page of the indexer has all its tokens' values and then all their scales, so it stays one row.
_INDEXER_AXES = {
    "layer_first": "layer block dim",
    "page_first": "block layer head dim",
    "page_first_direct": "block layer head dim",
    "page_unified": "block layer head dim",
}


@dataclass(frozen=True)
class Plane:
    """One array of a pool, with a single dtype and geometry.

    Attributes:
        total_heads: How many the whole model has: 1 if every rank has the same bytes, and None if it is not known how
            the ranks divide them.
    """

    name: str
    array: Any
    axes: str
    total_heads: int | None


def planes_of(name: str, pool: Any, model: ModelShape, is_replicated: bool) -> list[Plane] | None:
    """None for a pool whose structure is not known. A subclass may hold more than its base, so it is not known.

    Args:
        is_replicated: SGLang says that every rank has the same bytes in this pool.
    """
    kind, replicated_heads = type(pool), 1 if is_replicated else None
    if kind is MHATokenToKVPoolHost and pool.layout in _MHA_AXES:
        return [_paged("values", pool, pool.kv_buffer, _MHA_AXES[pool.layout], _kv_heads(name, pool, model))]
    if kind is AsymmetricMHATokenToKVPoolHost and pool.layout in _MHA_AXES:
        axes, heads = _MHA_AXES[pool.layout].removeprefix("kv "), _kv_heads(name, pool, model)
        return [_paged("keys", pool, pool.k_buffer, axes, heads), _paged("values", pool, pool.v_buffer, axes, heads)]
    if kind is MLATokenToKVPoolHost and pool.layout in _MLA_AXES:
        return [_paged("latents", pool, pool.kv_buffer, _MLA_AXES[pool.layout], replicated_heads)]
    if kind is DSAIndexerPoolHost and pool.layout in _INDEXER_AXES and pool.storage_pages_per_key == 1:
        return [Plane("index", pool.index_k_with_scale_buffer, _INDEXER_AXES[pool.layout], replicated_heads)]
    if kind is MambaPoolHost and model.state is not None:
        return _state_planes(pool, model.state)
    return None


def byte_order_of(pool: Any) -> str:
    """Names all that decides where a value lies in a page."""
    words = [type(pool).__name__, pool.layout, getattr(pool, "storage_format_tag", None), *_device_layouts(pool)]
    return " ".join(word for word in words if word)


def _device_layouts(pool: Any) -> list[str]:
    if not isinstance(pool, MHATokenToKVPoolHost):
        return []
    return sorted({info.buffers.layout.value for info in pool._buffer_infos})


def _paged(name: str, pool: Any, array: Any, axes: str, total_heads: int | None) -> Plane:
    if "slot" in axes:
        array = array.unflatten(axes.split().index("slot"), (-1, pool.page_size))
    return Plane(name, array, axes.replace("slot", "block token"), total_heads)


def _kv_heads(name: str, pool: Any, model: ModelShape) -> int | None:
    # A host page keeps the order of the device's bytes, whatever its shape says, and a draft model has its own heads.
    if pool.storage_format_tag or _device_layouts(pool) != ["nhd"] or pool.layer_num != pool.target_layer_num:
        return None
    return {"kv": model.kv_heads, "swa": model.window_kv_heads}.get(name)


def _state_planes(pool: Any, shape: StateShape) -> list[Plane] | None:
    """Cuts the recurrent state and each run of the convolution's channels into the same number of heads."""
    if pool.slot_state_buffers or pool.mtp_draft_buffer_infos or len(pool.conv_buffer) != 1:
        return None
    # Each is [slot, layer, 1, ...].
    recurrent, conv = pool.temporal_buffer[:, :, 0], pool.conv_buffer[0][:, :, 0]
    if recurrent.ndim != 5 or conv.ndim != 4 or not recurrent.numel():
        return None
    total_heads, ranks = math.gcd(shape.heads, *shape.conv_groups), shape.heads // recurrent.shape[2]
    channel_axis = 2 + shape.channel_axis
    if ranks * recurrent.shape[2] != shape.heads or ranks * conv.shape[channel_axis] != sum(shape.conv_groups):
        return None
    if total_heads % ranks:
        return None

    heads = total_heads // ranks
    planes = [Plane("recurrent", recurrent.unflatten(2, (heads, -1)).flatten(3), "block layer head dim", total_heads)]
    axes = "block layer head dim dim" if shape.channel_axis == 0 else "block layer dim head dim"
    for index, run in enumerate(conv.split([width // ranks for width in shape.conv_groups], dim=channel_axis)):
        planes.append(Plane(f"conv {index}", run.unflatten(channel_axis, (heads, -1)), axes, total_heads))
    return planes
