"""PyTorch versions of what SGLang's hybrid and MLA models lack on a plain CPU. They use SGLang's own pools."""

import types
from unittest import mock

import torch
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.attention.mamba import mamba
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod
from torch.nn import functional


def read_windows_from_their_pool(forward):
    """The back end writes a sliding layer at the window pool's slots, but reads it at those of the full pool."""

    def translated(self, q, k, v, layer, *others, **options):
        if not self.use_sliding_window_kv_pool or (layer.sliding_window_size or -1) < 0:
            return forward(self, q, k, v, layer, *others, **options)
        full = self.req_to_token_pool.req_to_token
        slots = self.runner_ids.ids_in(torch_native_backend.IdSpaceKind.SLIDING_WINDOW, full.flatten().long())
        with mock.patch.object(self, "req_to_token_pool", types.SimpleNamespace(req_to_token=slots.view_as(full))):
            return forward(self, q, k, v, layer, *others, **options)

    return translated


def convolve(channels_by_token, history, weights, bias):
    """Returns the activations, and leaves the last tokens in `history`."""
    window = torch.cat([history.to(channels_by_token.dtype), channels_by_token], dim=1)
    history.copy_(window[:, -history.shape[1] :])
    sums = (window.unfold(1, weights.shape[1], 1).float() * weights[:, None]).sum(-1)
    return functional.silu(sums + bias[:, None]).to(window.dtype)


def convolve_prompts(x, weights, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    results = []
    for request, slot in enumerate(cache_indices):
        if has_initial_state is None or not has_initial_state[request]:
            conv_states[slot] = 0
        prompt = x[:, query_start_loc[request] : query_start_loc[request + 1]]
        results.append(convolve(prompt, conv_states[int(slot)], weights, bias))
    return torch.cat(results, dim=1).T.contiguous().T


def convolve_steps(x, conv_states, weights, bias, _activation, *, conv_state_indices):
    rows = zip(x, conv_state_indices.tolist(), strict=True)
    return torch.stack([convolve(row[:, None], conv_states[slot], weights, bias)[:, 0] for row, slot in rows])


def advance(state, x, dt, decay, b, c, skip):
    """One token of Mamba 2. `state` is [head, dim, state], and `dt`, `decay` and `skip` have one value a head."""
    b, c = (each.float().repeat_interleave(len(x) // len(each), dim=0)[:, None] for each in (b, c))
    dt = functional.softplus(dt)[:, None, None]
    state.copy_(state * torch.exp(dt * decay[:, None, None]) + dt * x[..., None] * b)
    return (state * c).sum(-1) + x * skip[:, None]


def scan_prompts(x, dt, decay, b, c, *, D, dt_bias, cu_seqlens, initial_states, out, state_dtype, **_):
    shape = len(cu_seqlens) - 1, *x.shape[2:], b.shape[-1]
    states = torch.zeros(shape, dtype=state_dtype) if initial_states is None else initial_states.clone()
    for request, state in enumerate(states):
        for at in range(cu_seqlens[request], cu_seqlens[request + 1]):
            out[0, at] = advance(state, x[0, at], dt[0, at].float() + dt_bias, decay, b[0, at], c[0, at], D)
    return None, states, None


def scan_steps(states, x, dt, decay, b, c, skip, *, dt_bias, state_batch_indices, out, **_):
    for at, slot in enumerate(state_batch_indices.tolist()):
        step = dt[at, :, 0].float() + dt_bias[:, 0]
        out[at] = advance(states[slot], x[at], step, decay[:, 0, 0], b[at], c[at], skip[:, 0])


def install():
    backend = torch_native_backend.TorchNativeAttnBackend
    backend.forward_extend = read_windows_from_their_pool(backend.forward_extend)
    backend.forward_decode = read_windows_from_their_pool(backend.forward_decode)
    backend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = convolve_prompts
    mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = convolve_steps
    mamba.mamba_chunk_scan_combined = scan_prompts
    mamba.selective_state_update = scan_steps
    # The CPU's own takes only YaRN. The last argument is the device.
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
    # The back end attends only to what is in the pool, which is the latents.
    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
