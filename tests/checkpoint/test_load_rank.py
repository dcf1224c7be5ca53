"""What examples/cpp/load_rank.cpp loads, against PyTorch's slices. KVFERRY_LOAD_RANK names the built program."""

import json
import os
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_models import SMOL, download

SIMULATED_DRIVER = os.environ.get("KVFERRY_SIMGPU")
HEADS, KV_HEADS = 8, 2


@pytest.fixture(params=["own driver", "simulated"] if SIMULATED_DRIVER else ["own driver"])
def load_rank(request):
    environment = dict(os.environ)
    if request.param == "simulated":
        environment.update(LD_LIBRARY_PATH=SIMULATED_DRIVER, KVFERRY_REQUIRE_GPU="1")

    def run(*arguments, status=0):
        command = [os.environ["KVFERRY_LOAD_RANK"], *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == status, result.stderr
        if status == 0 and environment.get("KVFERRY_REQUIRE_GPU") == "1":
            assert "device memory" in result.stdout
        return result.stderr

    return run


def parameters_of(weights, config, rank, ranks):
    def part(name, axis):
        return weights[f"{name}.weight"].chunk(ranks, axis)[rank]

    def kv_part(name):
        """The KV heads that this rank's query heads attend to."""
        query_heads = torch.arange(config.num_attention_heads).chunk(ranks)[rank]
        kv_heads = (query_heads // (config.num_attention_heads // config.num_key_value_heads)).unique()
        return weights[f"{name}.weight"].unflatten(0, (config.num_key_value_heads, -1))[kv_heads].flatten(0, 1)

    parameters = {"embedding": part("model.embed_tokens", 0), "norm": weights["model.norm.weight"]}
    if not config.tie_word_embeddings:
        parameters["head"] = part("lm_head", 0)
    for number in range(config.num_hidden_layers):
        layer = f"model.layers.{number}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        qkv = [part(f"{attention}.q_proj", 0), kv_part(f"{attention}.k_proj"), kv_part(f"{attention}.v_proj")]
        parameters |= {
            f"{number}.attention_norm": weights[f"{layer}.input_layernorm.weight"],
            f"{number}.qkv": torch.cat(qkv),
            f"{number}.o": part(f"{attention}.o_proj", 1),
            f"{number}.mlp_norm": weights[f"{layer}.post_attention_layernorm.weight"],
            f"{number}.gate_up": torch.cat([part(f"{mlp}.gate_proj", 0), part(f"{mlp}.up_proj", 0)]),
            f"{number}.down": part(f"{mlp}.down_proj", 1),
        }
    return parameters


def assert_every_rank_loads(load_rank, folder, weights, ranks, scratch):
    config = transformers.AutoConfig.from_pretrained(folder)
    for rank in range(ranks):
        assert load_rank(folder, config.num_attention_heads, rank, ranks, scratch) == ""
        expected = parameters_of(weights, config, rank, ranks)
        assert {path.name for path in scratch.iterdir()} == set(expected)
        for name, tensor in expected.items():
            loaded = torch.frombuffer(bytearray((scratch / name).read_bytes()), dtype=torch.int16)
            assert torch.equal(loaded, tensor.half().flatten().view(torch.int16)), f"{name} of rank {rank}"
            (scratch / name).unlink()


def save_fp8_model(folder):
    """Saves a seeded model with a scale of each kind, and gives the real values of its weights."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=256,
        intermediate_size=576,
        num_hidden_layers=3,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        tie_word_embeddings=False,
    )
    stored, real = {}, {}
    for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items():
        if "_proj" not in name:
            stored[name] = real[name] = torch.randn(tensor.shape).bfloat16()
            continue
        rows, columns = tensor.shape
        stored[name] = (torch.randn(rows, columns) * 50).to(torch.float8_e4m3fn)
        if ".layers.0." in name:
            scale = stored[f"{name}_scale_inv"] = torch.rand(-(-rows // 128), -(-columns // 128))
            scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        else:
            scale = stored[f"{name}_scale"] = torch.rand((rows, 1) if ".layers.1." in name else ())
        real[name] = stored[name].float() * scale
    config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    return real


def test_three_ranks_of_a_published_model(load_rank, tmp_path):
    folder = download(SMOL)
    assert_every_rank_loads(load_rank, folder, load_file(folder / "model.safetensors"), 3, tmp_path)


@pytest.mark.parametrize("ranks", [1, KV_HEADS, HEADS])
def test_every_rank_of_an_fp8_model(load_rank, tmp_path, ranks):
    assert_every_rank_loads(load_rank, tmp_path, save_fp8_model(tmp_path), ranks, tmp_path / "loaded")


def test_what_is_amiss_is_said(load_rank, tmp_path):
    save_fp8_model(tmp_path)
    assert "not a multiple of the ranks" in load_rank(tmp_path, HEADS, 0, 16, status=1)
    assert "must be numbers" in load_rank(tmp_path, HEADS, -1, 2, status=1)
    assert "below RANKS" in load_rank(tmp_path, HEADS, 2, 2, status=1)
    assert "that many heads" in load_rank(tmp_path, 6, 0, 2, status=1)

    stored = load_file(tmp_path / "model.safetensors")
    save_file(stored | {"model.layers.0.self_attn.q_proj.bias": torch.ones(256)}, tmp_path / "biased.safetensors")
    assert "no place for 1 of" in load_rank(tmp_path / "biased.safetensors", HEADS, 0, 2)

    del stored["model.layers.2.mlp.up_proj.weight_scale"]
    save_file(stored, tmp_path / "unscaled.safetensors")
    assert "up_proj.weight is FP8" in load_rank(tmp_path / "unscaled.safetensors", HEADS, 0, 2, status=1)

    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "gone.safetensors"}}))
    assert "seems stale" in load_rank(tmp_path, HEADS, 0, 2)
