"""Caches that no engine can run here, from vLLM's own specs, views and layers, between ranks through a store."""

import types

import kvferry as kf
import pytest
import torch

BLOCKS, LAYERS, KEY = 4, 2, [b"key"]


@pytest.fixture
def bound(tmp_path):
    """Binds one rank. `layers` has the spec and the module of each, and `memory` is filled with noise."""
    from kvferry.vllm._caches import caches_of
    from kvferry.vllm._pages import Pages
    from kvferry.vllm._spaces import Shape, Space
    from vllm.config import CacheConfig, ParallelConfig
    from vllm.v1.kv_cache_interface import KVCacheTensor, create_kv_cache_views
    from vllm.v1.kv_cache_layout import KVCacheLayout

    def bound(layers, rank=0, ranks=1, layout="LBHNC", **parallel):
        tensors, pages = {}, {}
        for name, (spec, module) in layers.items():
            page = spec.page_size_bytes
            pages[name] = torch.randint(-128, 128, (BLOCKS, page), dtype=torch.int8)
            placement = KVCacheTensor(BLOCKS * page, [name], BLOCKS * page, page)
            (tensors[name],) = create_kv_cache_views(
                pages[name].view(-1), spec, BLOCKS, KVCacheLayout[layout], placement
            )
            module.bind_kv_cache(tensors[name])
        cache_config, parallel_config = CacheConfig(), ParallelConfig()
        cache_config.kv_cache_layout = layout
        vars(parallel_config).update(rank=rank, tensor_parallel_size=ranks, **parallel)
        modules = types.SimpleNamespace(static_forward_context={name: module for name, (_, module) in layers.items()})
        config = types.SimpleNamespace(
            cache_config=cache_config, parallel_config=parallel_config, compilation_config=modules
        )
        group = types.SimpleNamespace(kv_cache_specs={name: spec for name, (spec, _) in layers.items()})
        own = caches_of(group, tensors, Pages(config, BLOCKS, []))
        space = Space("policy", True, [{name: Shape.of(cache) for name, cache in own.items()}])
        return types.SimpleNamespace(kv=space.bind(store, "model", own, 0), pages=pages, own=own)

    with kf.open_store(tmp_path / "store", 64 << 20) as store:
        yield bound


class Attention(torch.nn.Module):
    """All that the connector asks of an attention layer."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def get_attn_backend(self):
        return types.SimpleNamespace(get_name=lambda: self.backend)

    def bind_kv_cache(self, pages):
        self.kv_cache = pages


def mla_with_indexer(**sparse):
    """DeepSeek V3.2 by default. The indexer's pages are planar, and so are those of V4."""
    from vllm.v1.kv_cache_interface import KVQuantMode, MLAAttentionSpec

    common = {"block_size": 256, "num_kv_heads": 1, "max_tp_shards": 1, "dtype": torch.uint8}
    options = {"head_size": 576, "state_content_bytes": 656, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR} | sparse
    indexer = {name: sparse[name] for name in ("tokens_per_state", "alignment") if name in sparse}
    layers = {}
    for layer in range(LAYERS):
        layers[f"{layer}.attn"] = MLAAttentionSpec(**common, **options), Attention("FLASHMLA_SPARSE")
        layers[f"{layer}.indexer"] = MLAAttentionSpec(**common, **indexer, head_size=132), Attention("INDEXER")
    return layers


def nvfp4(heads):
    from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

    shape = {"num_kv_heads": heads, "head_size": 128, "num_head_slots": 2 * heads, "state_content_bytes": 72}
    spec = AttentionSpec(block_size=16, dtype=torch.uint8, kv_quant_mode=KVQuantMode.NVFP4, **shape)
    return {f"{layer}.attn": (spec, Attention("FLASHINFER")) for layer in range(LAYERS)}


def plain(backend, heads):
    from vllm.v1.kv_cache_interface import AttentionSpec

    spec = AttentionSpec(block_size=16, dtype=torch.bfloat16, num_kv_heads=heads, head_size=64)
    return {f"{layer}.attn": (spec, Attention(backend)) for layer in range(LAYERS)}


def assert_loads(rank, saver, layers):
    """The page's contents arrive, and neither its padding nor another block is written."""
    expected = {name: pages.clone() for name, pages in rank.pages.items()}
    for name, (spec, _) in layers.items():
        expected[name][3, : spec.unpadded_page_size_bytes] = saver.pages[name][1, : spec.unpadded_page_size_bytes]
    rank.kv.get(KEY, [3]).wait()
    assert all(torch.equal(rank.pages[name], expected[name]) for name in layers)


@pytest.mark.parametrize("sparse", [{}, {"state_content_bytes": 584, "tokens_per_state": 4, "alignment": 576}])
def test_mla_and_its_indexer_are_saved_by_one_rank_for_any_other(bound, sparse):
    layers = mla_with_indexer(**sparse)
    saver, second = bound(layers, 0, 2), bound(layers, 1, 2)
    assert [own.heads.is_replica for own in [*saver.own.values(), *second.own.values()]] == [False, False, True, True]
    saver.kv.put(KEY, [1]).wait()
    for rank in second, bound(layers), bound(layers, 3, 4, "LBNHC"):
        assert_loads(rank, saver, layers)


UNKNOWN = {
    "nvfp4": nvfp4,
    "another_back_end": lambda heads: plain("ROCM_ATTN", heads),
}


@pytest.mark.parametrize("layers_with", UNKNOWN.values(), ids=UNKNOWN)
def test_pages_of_unknown_structure_hit_only_under_the_same_sharding_and_layout(bound, layers_with):
    savers = [bound(layers_with(2), rank, 2) for rank in range(2)]
    for saver in savers:
        assert saver.kv.match(KEY) == 0
        saver.kv.put(KEY, [1]).wait()
    for rank, saver in enumerate(savers):
        assert_loads(bound(layers_with(2), rank, 2), saver, layers_with(2))
    for other in bound(layers_with(4)), bound(layers_with(1), 0, 4), bound(layers_with(2), 0, 2, "LBNHC"):
        assert other.kv.match(KEY) == 0


def test_a_head_that_may_be_a_replica_is_not_taken_for_one(bound):
    """Nothing here says how many heads the model has."""
    savers = [bound(plain("FLASH_ATTN", 1), rank, 2) for rank in range(2)]
    for saver in savers:
        saver.kv.put(KEY, [1]).wait()
    assert_loads(bound(plain("FLASH_ATTN", 1), 1, 2), savers[1], plain("FLASH_ATTN", 1))
    assert [bound(plain("FLASH_ATTN", heads)).kv.match(KEY) for heads in (1, 2)] == [0, 0]


def test_ranks_that_share_out_the_tokens_each_keep_their_own(bound):
    layers = mla_with_indexer()
    savers = [bound(layers, rank, 2, decode_context_parallel_size=2) for rank in range(2)]
    for saver in savers:
        saver.kv.put(KEY, [1]).wait()
    assert_loads(bound(layers, 1, 2, decode_context_parallel_size=2), savers[1], layers)
    assert bound(layers, 1, 2).kv.match(KEY) == 0
    assert bound(layers, 1, 2, decode_context_parallel_size=2, cp_kv_cache_interleave_size=4).kv.match(KEY) == 0


@pytest.mark.parametrize(("backend", "hits"), [("FLASHINFER", 1), ("TRITON_ATTN", 1), ("CPU_ATTN", 0)])
def test_back_ends_with_plain_pages_share_blocks(bound, backend, hits):
    bound(plain("FLASH_ATTN", 2)).kv.put(KEY, [1]).wait()
    assert bound(plain(backend, 2)).kv.match(KEY) == hits


@pytest.fixture
def delta_net(tmp_path, monkeypatch):
    """Builds vLLM's gated delta net for one rank. It also gives the model's number for each of its channels."""
    import transformers
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    dims = {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "hidden_size": 64}
    transformers.Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"], **heads, **dims).save_pretrained(tmp_path)
    model = ModelConfig(str(tmp_path), skip_tokenizer_init=True, dtype="float32", max_model_len=512)
    channels = torch.arange(2 * 4 * 8 + 8 * 16.0)

    def delta_net(rank, ranks):
        monkeypatch.setattr(parallel_state, "_TP", types.SimpleNamespace(world_size=ranks, rank_in_group=rank))
        config = VllmConfig(model_config=model)
        config.cache_config.mamba_block_size = 16
        with set_current_vllm_config(config):
            layer = QwenGatedDeltaNetAttention(model.hf_config, config, "layers.0.linear_attn")
        weight = layer.conv1d.weight
        weight.weight_loader(weight, channels[:, None, None].expand(-1, *weight.shape[1:]))
        return layer, {"layer": (layer.get_kv_cache_config(config).spec, layer)}, weight.data[:, 0, 0].long()

    return delta_net


@pytest.mark.parametrize(("saving", "loading"), [(1, 2), (2, 4), (4, 1)])
def test_a_gated_delta_nets_state_crosses_tensor_parallel_sizes(bound, delta_net, saving, loading):
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    taps, recurrence = torch.randn(192, 3), torch.randn(8, 16, 8)

    def rank_and_share(rank, ranks):
        layer, layers, channels = delta_net(rank, ranks)
        own_taps = taps[channels] if is_conv_state_dim_first() else taps[channels].T
        return bound(layers, rank, ranks).kv, layer.kv_cache, (own_taps, recurrence.chunk(ranks)[rank])

    for rank in range(saving):
        kv, states, shares = rank_and_share(rank, saving)
        for state, share in zip(states, shares, strict=True):
            state[1] = share
        kv.put(KEY, [1]).wait()
    for rank in range(loading):
        kv, states, shares = rank_and_share(rank, loading)
        kv.get(KEY, [3]).wait()
        assert all(torch.equal(state[3], share) for state, share in zip(states, shares, strict=True))
