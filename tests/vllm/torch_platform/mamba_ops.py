"""Stand-ins for the kernels of a Mamba-2 layer. They read and write the state in vLLM's own pages."""

import os

import torch
from torch.nn.functional import silu, softplus
from vllm import _cpu_ops
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops import ssd_combined

from .batch_ops import token_slices


def advance(state, x, dt, a, b, c, d):
    """Feeds one token into `state` [head, dim, state], in place, and returns the output [head, dim].

    `x`, `dt` and `d` broadcast to [head, dim], and `a` to the state. `b` and `c` are [group, state].
    """
    b, c = (each.float().repeat_interleave(len(state) // len(each), dim=0)[:, None] for each in (b, c))
    state[:] = state * torch.exp(dt[..., None] * a) + (dt * x)[..., None] * b
    return (state * c).sum(dim=-1) + d * x


def scan(x, dt, a, b, c, chunk_size, output, *, D, dt_bias, initial_states, state_dtype, **chunks):
    """A prefill. Returns the state after each chunk, or after each request's last. A chunk is of one request."""
    dt = softplus(dt.float() + dt_bias)
    last_chunks = chunks["last_chunk_indices"]
    states = torch.zeros(len(last_chunks), *x.shape[1:], b.shape[-1])
    if initial_states is not None:
        states[:] = initial_states
    chunk_states = []
    for row, tokens in zip(chunks["seq_idx"], token_slices(chunks["cu_chunk_seqlens"]), strict=True):
        for i in range(tokens.start, tokens.stop):
            output[i] = advance(states[row], x[i], dt[i, :, None], a[:, None, None], b[i], c[i], D[:, None])
        chunk_states.append(states[row].clone())
    return (torch.stack(chunk_states) if chunks["return_intermediate_states"] else states).to(state_dtype)


def export_checkpoints(exporter, checkpoints, *, raw_qkv, conv_state, cu_seqlens, **recurrent):
    """Writes the states that a prefill passed at its last block boundary into the blocks that will be cached."""
    for row, (offset, block) in enumerate(zip(checkpoints.offsets, checkpoints.state_indices, strict=True)):
        if offset > 0:
            end = cu_seqlens[row] + offset
            conv_state[block] = raw_qkv[end - conv_state.shape[-1] : end].T
            recurrent["recurrent_state"][block] = recurrent["recurrent_checkpoint"][recurrent["recurrent_rows"][row]]


def selective_state_update_cpu(
    states, x, dt, a, b, c, d, gate, dt_bias, dt_softplus, sources, destinations, null_block, output, *drafts
):
    assert gate is None and dt_softplus
    if destinations is None:
        destinations = sources
    for i, (source, destination) in enumerate(zip(sources.flatten(), destinations.flatten(), strict=True)):
        state = states[source].float().clone()
        output[i] = advance(state, x[i], softplus(dt[i].float() + dt_bias), a, b[i], c[i], d)
        states[destination] = state


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, blocks, starts, null_block):
    assert activation == "silu"
    output = torch.empty_like(x)
    for i, block in enumerate(blocks.flatten()):
        window = torch.cat([states[block], x[i, :, None].to(states.dtype)], dim=-1)
        states[block] = window[:, 1:]
        output[i] = silu((window.float() * weight).sum(dim=-1) + (0 if bias is None else bias))
    return output


def checkpoint_alignment(layer):
    """With TORCH_PLATFORM_NO_CHECKPOINTS set, the scheduler splits a prefill instead, as it does for some kernels."""
    return None if "TORCH_PLATFORM_NO_CHECKPOINTS" in os.environ else 1


def install():
    torch.ops._C.selective_state_update_cpu = selective_state_update_cpu
    torch.ops._C.causal_conv1d_update_cpu_vec = causal_conv1d_update_cpu_vec
    # vLLM's scan for a CPU lacks the checkpoints that its scheduler counts on.
    ssd_combined._mamba_chunk_scan_combined_fwd = scan
    MambaPrefillCheckpointExporter.export = export_checkpoints
    MambaMixer2.get_cache_checkpoint_alignment = checkpoint_alignment
    # Where this exists, vLLM repacks a convolution's weights for its C++ kernel.
    del _cpu_ops.causal_conv1d_weight_pack
