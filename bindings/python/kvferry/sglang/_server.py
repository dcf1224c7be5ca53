"""Reads from SGLang what it does not pass to a back end: its options, its model's shape, and its other ranks."""

from dataclasses import dataclass
from typing import Any, TypeVar

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_context, get_parallel, get_server_args

from ._ranks import Rank

T = TypeVar("T")

# The models whose state is that of SGLang's MambaMixer2. Others use the same shape class for other contents.
_MAMBA2_MODELS = ("falcon_h1", "granitemoehybrid", "mamba2", "nemotron_h")


@dataclass(frozen=True)
class StateShape:
    """How tensor parallelism divides the state of a Mamba or linear-attention layer.

    Attributes:
        heads: Of the recurrent state.
        conv_groups: The widths of the runs of channels in the convolution's state. Each is divided on its own.
        channel_axis: Which of that state's two axes has the channels.
    """

    heads: int
    conv_groups: tuple[int, ...]
    channel_axis: int


@dataclass(frozen=True)
class ModelShape:
    """The whole model's counts, before any rank takes its share. None stands for what is not known."""

    layers: int | None
    kv_heads: int | None
    window_kv_heads: int | None
    state: StateShape | None


UNKNOWN_MODEL = ModelShape(None, None, None, None)


def is_running() -> bool:
    """False in a program that builds pools and a back end by itself. The other functions here need a server."""
    try:
        return get_server_args() is not None and get_parallel().world_group is not None
    except (RuntimeError, ValueError):
        return False


def option(name: str) -> Any:
    """A server option, as SGLang has resolved it."""
    return get_context().config_leaf(name)


def gather(value: T) -> list[T]:
    """The values of all the server's ranks, in their order. Every rank must call it."""
    values: list[T] = get_parallel().world_group.all_gather_object(value)
    return values


def own_rank(main_pool: Any) -> Rank:
    parallel = get_parallel()
    return Rank(
        node=parallel.node_rank,
        replica=parallel.attn_dp_rank,
        tp_rank=parallel.attn_tp_rank,
        tp_size=parallel.attn_tp_size,
        cp_rank=parallel.attn_cp_rank,
        cp_size=parallel.attn_cp_size,
        pp_rank=parallel.pp_rank,
        pp_size=parallel.pp_size,
        layers=range(main_pool.start_layer or 0, main_pool.end_layer or 0),
        pool_layers=main_pool.layer_num,
    )


def model_shape() -> ModelShape:
    model = model_config_of(get_server_args())
    # That file has KV scales for each rank, so no two ranks' heads are alike.
    if option("quantization_param_path") or _pads_heads(model):
        return ModelShape(model.num_hidden_layers, None, None, None)
    window_heads = model.get_swa_num_kv_heads(1) if model.is_hybrid_swa else None
    return ModelShape(model.num_hidden_layers, model.get_num_kv_heads(1), window_heads, _state_shape(model))


def _pads_heads(model: Any) -> bool:
    """Where a GPU's ranks would replicate heads, a CPU's get empty ones."""
    counts = model.num_attention_heads, model.get_total_num_kv_heads()
    return option("device") == "cpu" and any(count % get_parallel().tp_size for count in counts)


def _state_shape(model: Any) -> StateShape | None:
    config = mambaish_config(model)
    if config is None:
        return None
    shape = config.mamba2_cache_params.shape
    groups = getattr(shape, "conv_shard_groups", None)
    if groups is None and config.model_type in _MAMBA2_MODELS:
        b_or_c = (shape.conv_dim - shape.intermediate_size) // 2
        groups = shape.intermediate_size, b_or_c, b_or_c
    if groups is None:
        return None
    return StateShape(shape.num_heads, tuple(groups), getattr(shape, "conv_slice_axis", 0))
