"""Folders that transformers' own `save_pretrained` wrote, each save over the one before."""

import itertools
import warnings
from pathlib import Path

import kvferry as kf
import pytest
import torch
import transformers

SHARD_SIZES = {"single": "1GB", "sharded": "8KB", "finely sharded": "3KB"}
CONFIG = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
)
Weights = dict[str, torch.Tensor]


def save(folder: Path, form: str, variant: str | None = None) -> Weights:
    """Saves a model whose every tensor differs from those of earlier saves."""
    model = transformers.LlamaForCausalLM(CONFIG)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained(folder, max_shard_size=SHARD_SIZES[form], variant=variant)
    return model.state_dict()


def assert_gives(folder: Path, variant: str | None, expected: Weights) -> tuple[str, ...]:
    """Returns the warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kf.CheckpointWarning)
        checkpoint = kf.Checkpoint(folder, variant=variant)
    loaded = {name: torch.from_dlpack(tensor) for name, tensor in kf.load(checkpoint).items()}
    torch.testing.assert_close(loaded, dict(expected), rtol=0, atol=0)
    return checkpoint.warnings


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("forms", list(itertools.product(SHARD_SIZES, repeat=3)), ids=", ".join)
def test_the_last_save_is_loaded(tmp_path: Path, forms: tuple[str, ...], variant: str | None) -> None:
    suffix = f".{variant}" if variant else ""
    single, index = f"model{suffix}.safetensors", f"model.safetensors.index{suffix}.json"
    for form in forms:
        lines = assert_gives(tmp_path, variant, save(tmp_path, form, variant))
        has_leftover = (tmp_path / single).exists() and (tmp_path / index).exists()
        assert [single in line and index in line for line in lines] == [True] * has_leftover


@pytest.mark.parametrize("plain_form", ["single", "sharded"])
@pytest.mark.parametrize("variant_form", ["single", "sharded"])
def test_a_variant_beside_the_plain_weights(tmp_path: Path, plain_form: str, variant_form: str) -> None:
    plain, variant = save(tmp_path, plain_form), save(tmp_path, variant_form, "fp16")
    assert assert_gives(tmp_path, None, plain) == assert_gives(tmp_path, "fp16", variant) == ()


@pytest.mark.parametrize("plain_form", ["single", "sharded"])
def test_a_plain_save_deletes_a_variants_shards(tmp_path: Path, plain_form: str) -> None:
    assert_gives(tmp_path, None, save(tmp_path, "sharded", "fp16"))
    assert assert_gives(tmp_path, None, save(tmp_path, plain_form)) == ()
    with pytest.raises(OSError, match=r"model\.fp16-0000"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, variant="fp16")
    with pytest.raises(kf.MissingFileError, match=r"model\.fp16-00001-of-.* is missing"):
        kf.Checkpoint(tmp_path, variant="fp16")


def test_the_configuration_names_the_weights_as_it_does_for_transformers(tmp_path: Path) -> None:
    named = save(tmp_path, "single", "named")
    save(tmp_path, "single")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("{", '{"transformers_weights": "model.named.safetensors",', 1))
    torch.testing.assert_close(transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), named)
    assert_gives(tmp_path, None, named)
