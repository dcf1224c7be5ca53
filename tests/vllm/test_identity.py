"""What goes into the identity, from vLLM's real configurations."""

import pytest
from rig import models

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}


@pytest.fixture
def config_of(model):
    from vllm import EngineArgs

    def config_of(folder=None, **options):
        return EngineArgs(str(folder or model("llama")), skip_tokenizer_init=True, **options).create_engine_config()

    return config_of


def depends_on_length(config_of, *folder, **options):
    from kvferry.vllm._identity import options_of

    short, long = (options_of(config_of(*folder, max_model_len=length, **options)) for length in (128, 512))
    return short != long


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 2.0}, LONG_ROPE], ids=["dynamic", "longrope"])
def test_the_longest_sequence_counts_where_rope_depends_on_it(config_of, rope):
    parameters = {"rope_theta": 1e4, "original_max_position_embeddings": 256, **rope}
    assert depends_on_length(config_of, hf_overrides={"rope_parameters": parameters})


def test_it_does_not_count_for_dynamic_quantization(config_of, tmp_path):
    assert not depends_on_length(config_of, models.save_with_kv_scale(tmp_path, 1.0))


def test_simulated_routing_of_experts_counts(config_of, monkeypatch):
    from kvferry.vllm._identity import options_of

    real = options_of(config_of())
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    assert options_of(config_of()) != real


def test_data_parallel_ranks_have_one_identity(config_of, tmp_path):
    from kvferry.vllm._identity import identity_of
    from vllm.v1.engine.utils import _apply_dp_identity_suffix

    first, second = config_of(), config_of()
    _apply_dp_identity_suffix(second, 1)
    assert identity_of(first, "", str(tmp_path)) == identity_of(second, "", str(tmp_path))


def test_our_loader_and_its_settings_do_not_count(config_of, tmp_path):
    from kvferry.vllm._identity import identity_of, options_of

    configs = config_of(), config_of(load_format="kvferry", model_loader_extra_config={"window": "8MiB"})
    assert len({identity_of(config, options_of(config), str(tmp_path)) for config in configs}) == 1
