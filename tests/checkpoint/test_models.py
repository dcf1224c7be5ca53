"""Real models against the safetensors package and transformers."""

import os
from pathlib import Path

import kvferry as kf
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    if request.param != "cpu" and not torch.cuda.is_available():
        assert os.environ.get("KVFERRY_REQUIRE_GPU") != "1", "there is no GPU"
        pytest.skip("there is no GPU")
    return request.param


def download(repository):
    try:
        return Path(snapshot_download(repository, allow_patterns=["config.json", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def assert_loads_as_safetensors_does(folder, device):
    ours, seen = kf.load(folder, device=device), set()
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "pt") as theirs:
            for name in theirs.keys():  # noqa: SIM118, it is not a mapping
                expected, tensor = theirs.get_tensor(name), torch.from_dlpack(ours[name])
                assert (tensor.dtype, tensor.shape, str(tensor.device)) == (expected.dtype, expected.shape, device)
                assert torch.equal(tensor.cpu().flatten().view(torch.uint8), expected.flatten().view(torch.uint8))
                seen.add(name)
    assert seen and seen == set(ours)


def assert_fills_as_from_pretrained_does(folder, device, dtype):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()
    # Built on the CPU like the reference: the rotary frequencies are not stored, and a GPU rounds them differently.
    model = transformers.AutoModelForCausalLM.from_config(reference.config, dtype=dtype).to(device).eval()
    prompt = torch.arange(100, 116, device=device)[None]
    with torch.no_grad():
        expected = reference(prompt).logits
        assert not torch.equal(model(prompt).logits, expected)
        # GPT-2's file holds the model without its head, which is tied to the embedding.
        filled = model.transformer if reference.config.model_type == "gpt2" else model
        kf.load_into(folder, dict(filled.named_parameters()))
        assert torch.equal(model(prompt).logits, expected)


@pytest.mark.parametrize("repository", [SMOL, GPT2])
def test_a_published_model_loads_byte_for_byte(repository, device):
    assert_loads_as_safetensors_does(download(repository), device)


@pytest.mark.parametrize(
    ("repository", "dtype"), [(SMOL, torch.bfloat16), (SMOL, torch.float32), (GPT2, torch.float32)]
)
def test_a_published_model_gives_the_same_logits(repository, dtype, device):
    assert_fills_as_from_pretrained_does(download(repository), device, dtype)


def test_a_sharded_model_with_seeded_weights_needs_no_download(tmp_path, device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=3,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path, max_shard_size="20MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_loads_as_safetensors_does(tmp_path, device)
    for dtype in (torch.float32, torch.bfloat16):
        assert_fills_as_from_pretrained_does(tmp_path, device, dtype)
