"""Views of one layer's pages that say what is known of their structure, and nothing that is not."""

import math
import platform
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, KVQuantMode, MambaSpec

# The axes of every view. A block of the scheduler's may be several of the attention kernel's.
AXES = "block token head token kv dim"

# In these back ends a page is what its shape says: for each head and token, a key and then a value.
_PLAIN_BACKENDS = {"FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"}
_PLAIN_MODES = {KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR}
_FP8_MODES = {KVQuantMode.FP8_PER_TENSOR, KVQuantMode.FP8_PER_TOKEN_HEAD}


class Heads(NamedTuple):
    """Where a rank's heads lie among the model's. It is a replica if a lower rank has the same."""

    first: int
    total: int
    is_replica: bool


@dataclass(frozen=True)
class Plane:
    """A part of a layer's pages that has one dtype and one sharding.

    Attributes:
        form: All that its bytes' order depends on. Only planes of the same form are exchanged.
        view: With the axes of `AXES`.
    """

    form: str
    view: torch.Tensor
    heads: Heads


class Pages:
    """Cuts the layers of one rank into planes."""

    def __init__(self, config: VllmConfig, blocks: int, models: list[torch.nn.Module]) -> None:
        parallel = config.parallel_config
        self._config, self._blocks = config, blocks
        self._ranks = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
        self._rank = parallel.rank % self._ranks
        self._shards_tokens = parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
        self._parents = {child: parent for model in models for parent in model.modules() for child in parent.children()}

    def planes_of(self, name: str, spec: KVCacheSpec, pages: torch.Tensor) -> list[Plane]:
        layer = self._config.compilation_config.static_forward_context.get(name)
        view = pages.unflatten(0, (self._blocks, -1)).unsqueeze(4)
        if isinstance(spec, AttentionSpec) and layer is not None:
            return [self._attention(layer, spec, view)]
        if isinstance(spec, MambaSpec) and _has_states(layer, spec):
            return self._states(layer, spec)
        return [self._under_own_sharding(self._opaque_form(type(spec).__name__, view), view)]

    def _attention(self, layer: Any, spec: AttentionSpec, view: torch.Tensor) -> Plane:
        backend = layer.get_attn_backend().get_name()
        if spec.kv_quant_mode in _FP8_MODES and view.dtype == torch.uint8:
            # Only so that it packs. Any byte comes back as it was.
            is_e5m2 = self._config.cache_config.cache_dtype == "fp8_e5m2"
            view = view.view(torch.float8_e5m2 if is_e5m2 else torch.float8_e4m3fn)

        has_plain_shape = (
            type(spec) is AttentionSpec
            and spec.kv_quant_mode in _PLAIN_MODES
            and spec.num_head_slots is None
            and spec.state_content_bytes is None
        )
        heads = None
        if has_plain_shape and backend in _PLAIN_BACKENDS:
            form, heads = "keys and values", self._kv_heads(layer, spec.num_kv_heads)
            if spec.head_size == spec.head_size_v:
                view = view.squeeze(4).unflatten(-1, (2, -1))
        elif spec.kv_quant_mode.is_per_token_head and backend == "TRITON_ATTN":
            form, heads = f"{spec.kv_quant_mode.name} rows with their scales", self._kv_heads(layer, view.shape[2])
        elif has_plain_shape and backend == "CPU_ATTN":
            # Heads lie apart, and each is packed for the processor's instructions.
            processor = f"{platform.machine()} with AMX" if torch.cpu._is_amx_tile_supported() else platform.machine()
            form, heads = f"{backend} heads of {view.shape[3]} for {processor}", self._kv_heads(layer, view.shape[2])
        else:
            form = self._opaque_form(f"{backend} {spec.kv_quant_mode.name}", view)
        if spec.max_tp_shards == 1:
            heads = self._replicated(view.shape[2])
        return self._plane(form, view, heads)

    def _kv_heads(self, layer: torch.nn.Module, count: int) -> Heads | None:
        """A spec has only this rank's count, which is 1 both for a head of its own and for a replica."""
        if self._ranks == 1:
            return Heads(0, count, False)
        siblings = self._parents[layer].children() if layer in self._parents else ()
        projections = [each for each in siblings if isinstance(_without_lora(each), QKVParallelLinear)]
        if len(projections) != 1:
            return None
        projection = _without_lora(projections[0])
        if projection.tp_size != self._ranks or projection.num_kv_heads != count:
            return None
        return self._sharded(projection.total_num_kv_heads)

    def _states(self, layer: Any, spec: MambaSpec) -> list[Plane]:
        states, parts = layer.kv_cache, _convolution_parts(layer, spec, self._ranks)
        if parts is None or self._shards_tokens:
            heads = self._replicated(1) if spec.tp_replicated else None
            planes = []
            for number, state in enumerate(states):
                form = f"state {number} of {type(layer).__name__} as {tuple(state.shape[1:])}"
                planes.append(self._plane(form, state.view(self._blocks, 1, 1, 1, 1, -1), heads))
            return planes

        convolution, recurrence = states
        taps = convolution.transpose(1, 2) if is_conv_state_dim_first() else convolution
        planes = [self._plane("recurrent state", recurrence[:, None, :, :, None], self._sharded(parts.state_heads))]
        start = 0
        for number, (total, width) in enumerate(parts.heads_and_widths):
            stop = start + max(total // self._ranks, 1) * width
            by_head = taps[:, :, start:stop].unflatten(2, (-1, width)).transpose(1, 2)
            planes.append(self._plane(f"convolution {number}", by_head[:, None, :, :, None], self._sharded(total)))
            start = stop
        return planes

    def _opaque_form(self, writer: str, view: torch.Tensor) -> str:
        """With one head, a page's bytes have the same order in every layout."""
        heads, tokens = view.shape[2:4]
        layout = f" in {self._config.cache_config.get_resolved_kv_cache_layout().name}" if heads > 1 else ""
        return f"{writer} pages of {tokens}{layout}"

    def _plane(self, form: str, view: torch.Tensor, heads: Heads | None) -> Plane:
        if heads is None or self._shards_tokens:
            return self._under_own_sharding(form, view)
        return Plane(form, view, heads)

    def _under_own_sharding(self, form: str, view: torch.Tensor) -> Plane:
        parallel, count = self._config.parallel_config, view.shape[2]
        form += f" on {self._ranks} ranks"
        if self._shards_tokens:
            sizes = parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size
            form += f", context parallel {sizes} by {parallel.cp_kv_cache_interleave_size}"
        return Plane(form, view, Heads(self._rank * count, self._ranks * count, False))

    def _sharded(self, total: int) -> Heads:
        """With fewer heads than ranks, neighbours have the same."""
        return Heads(self._rank * total // self._ranks, total, self._rank * total % self._ranks != 0)

    def _replicated(self, count: int) -> Heads:
        return Heads(0, count, self._rank > 0)


class _ConvolutionParts(NamedTuple):
    """The whole model's heads in the recurrent state, and in each part of a tap, which is sharded on its own."""

    state_heads: int
    heads_and_widths: list[tuple[int, int]]


def _convolution_parts(layer: Any, spec: MambaSpec, ranks: int) -> _ConvolutionParts | None:
    """For Mamba 2, a tap is [x | B | C], and for a gated delta net [Q | K | V]. Subclasses may differ."""
    kind = type(layer).__name__
    if kind == "MambaMixer2":
        # The layer's own count of groups includes their replicas.
        groups = (layer.norm.n_groups, layer.ssm_state_size)
        parts = _ConvolutionParts(layer.num_heads, [(layer.num_heads, layer.head_dim), groups, groups])
    elif kind == "QwenGatedDeltaNetAttention":
        keys = (layer.num_k_heads, layer.head_k_dim)
        parts = _ConvolutionParts(layer.num_v_heads, [keys, keys, (layer.num_v_heads, layer.head_v_dim)])
    else:
        return None
    if len(spec.shapes) != 2 or layer.tp_size != ranks:
        return None
    channels = spec.shapes[0][0 if is_conv_state_dim_first() else 1]
    expected = sum(max(heads // ranks, 1) * width for heads, width in parts.heads_and_widths)
    return parts if channels == expected and spec.shapes[1][0] * ranks == parts.state_heads else None


def _has_states(layer: Any, spec: MambaSpec) -> bool:
    """Whether the layer has a view of each of the spec's states."""
    states = getattr(layer, "kv_cache", None)
    sizes = [math.prod(shape) for shape in spec.shapes]
    return isinstance(states, tuple) and [math.prod(state.shape[1:]) for state in states] == sizes


def _without_lora(module: Any) -> Any:
    return getattr(module, "base_layer", module)
