"""--load-format kvferry in real engines: every parameter and buffer is the one that vLLM's own loader gives."""

import json
import re

import pytest
import torch
from rig import checkpoints, models
from rig.checks import PROMPT, save, shut_down, streamed
from rig.setups import PIPELINE, TENSOR, plain, setups
from safetensors.torch import save_file

exhaustive = pytest.mark.exhaustive

OURS = {"load_format": "kvferry"}
MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "self_attn.([qkvo])_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def bytes_of(weights):
    return sum(tensor.nbytes for tensor in weights.values())


@setups(
    {"one_rank": ("llama", {}), "two_ranks": ("llama", TENSOR)},
    plain("sliding", "shared_layers", "mamba", "mla") | {"mamba_on_two": ("mamba", TENSOR)},
)
def test_the_weights_are_those_of_the_default_loader(compare_loaders, copy_of, name, options):
    folder = copy_of(name)
    weights = checkpoints.take_weights(folder)
    ours = compare_loaders(checkpoints.save_shards(folder, checkpoints.split(weights, 3)), **options)
    assert streamed(ours) == [bytes_of(weights)] * options.get("tensor_parallel_size", 1)
    assert "with kvferry: 100% Completed | 3/3" in ours.log() and "Loading weights took" in ours.log()


@setups(
    {"fp8_on_two": ("fp8", TENSOR)},
    plain("fp8", "fp8_by_rows", "gptq", "awq")
    | {f"{kind}_on_two": (kind, TENSOR) for kind in ("fp8_by_rows", "gptq", "awq")},
)
def test_so_are_quantized_ones(compare_loaders, copy_of, name, options):
    assert streamed(compare_loaders(checkpoints.quantize(copy_of("llama"), name), {"window": "1MiB"}, **options))


@exhaustive
def test_the_comparison_notices_one_changed_value(start, model):
    engine = start(model("llama"), kv_transfer_config=None, **OURS)
    before = engine.on_workers("weight_digests")
    engine.on_workers("add_to_one_value", "lm_head.weight", 0.5)
    assert engine.on_workers("weight_digests") != before


@exhaustive
def test_a_pipeline_stage_streams_only_its_own_layers(compare_loaders, copy_of):
    folder = copy_of("llama")
    weights = checkpoints.take_weights(folder)
    stages = streamed(compare_loaders(checkpoints.save_shards(folder, [weights]), **PIPELINE))
    assert len(stages) == 2 and sum(stages) == bytes_of(weights)


@exhaustive
def test_a_model_with_a_vision_tower(compare_loaders, tmp_path):
    assert streamed(compare_loaders(models.save_vision_model(tmp_path / "model"), skip_tokenizer_init=False))


@exhaustive
def test_mistrals_consolidated_file_wins_over_the_usual_one(compare_loaders, copy_of):
    folder = copy_of("sliding_only")
    weights, renamed = checkpoints.take_weights(folder), {}
    for name, tensor in weights.items():
        for usual, mistrals in MISTRAL_NAMES.items():
            name = re.sub(usual, mistrals, name)
        renamed[name] = tensor
    save_file(renamed, folder / "consolidated.safetensors")
    save_file({"lm_head.weight": weights["lm_head.weight"] * 2}, folder / "model.safetensors")
    assert streamed(compare_loaders(folder)) == [bytes_of(weights)]


@exhaustive
def test_a_model_with_no_safetensors_is_left_to_vllm_with_a_warning(compare_loaders, copy_of):
    folder = copy_of("llama")
    torch.save(checkpoints.take_weights(folder), folder / "pytorch_model.bin")
    log = compare_loaders(folder).log()
    assert f"the engine's own loader reads '{folder}', since kvferry was given no safetensors" in log


@exhaustive
def test_a_reload_streams_the_new_weights(start, model, tmp_path):
    other = models.save("llama", tmp_path / "other", seed=1)
    ours, own = start(model("llama"), kv_transfer_config=None, **OURS), start(other, kv_transfer_config=None)
    ours.on_workers("reload_weights", weights_path=str(other))
    assert ours.on_workers("weight_digests") == own.on_workers("weight_digests")
    assert len(streamed(ours)) == 2


@exhaustive
def test_vllm_still_misses_a_weight_that_the_checkpoint_lacks(start, copy_of):
    folder = copy_of("llama")
    weights = checkpoints.take_weights(folder)
    del weights["model.norm.weight"]
    checkpoints.save_shards(folder, [weights])
    assert "not initialized from checkpoint: {'model.norm.weight'}" in start(folder, **OURS).failure_to_start()
    start(folder, model_loader_extra_config={"enable_weights_track": False}, **OURS).wait_for_start()


@exhaustive
def test_a_misspelt_setting_stops_the_start(start, model):
    misspelt = start(model("llama"), model_loader_extra_config={"windw": "1GiB"}, **OURS)
    assert "there is no setting 'windw'; did you mean \"window\"?" in misspelt.failure_to_start()


@exhaustive
def test_blocks_that_were_saved_with_the_default_loader_hit(start, store, model):
    first = start(model("llama"))
    local_hit = save(first)
    shut_down(first, store)
    assert start(model("llama"), model_loader_extra_config={"window": "8MiB"}, **OURS).generate(PROMPT) == local_hit


@exhaustive
def test_the_installed_command_takes_the_flag_and_a_name_on_the_hub(serve, smol):
    flags = ["--load-format", "kvferry", "--model-loader-extra-config", json.dumps({"window": "64MiB"})]
    ours = serve(smol, anew=True, flags=flags)
    tokens, _ = ours.complete("The capital of France is")
    assert tokens[0] == " Paris" and streamed(ours) == [2 * 134_515_008]
