"""--load-format kvferry in SGLang's real server: every parameter and buffer is the one that its own loader gives."""

import contextlib
import json
import re
import shutil
from unittest import mock

import kvferry as kf
import pytest
import torch
from kvferry.sglang import KvferryLoader
from real_server import HICACHE, ServerEnded, offline_answer
from safetensors.torch import load_file, save_file
from test_server import NEEDS, PROMPT, crash, hit, save
from tiny_models import let_files_age, write_adapter

exhaustive = pytest.mark.exhaustive

OURS = {"load_format": "kvferry"}
NO_BACK_END = dict.fromkeys(HICACHE)


@pytest.fixture
def compare(serve):
    """Starts a server with each loader and no back end, compares their weights, and gives the one with ours."""

    def compare(folder, settings=None, **options):
        own = serve(folder, **NO_BACK_END, **options)
        ours = serve(folder, model_loader_extra_config=json.dumps(settings or {}), **OURS, **NO_BACK_END, **options)
        assert digests(ours) == digests(own)
        assert not streamed(own)
        return ours

    return compare


@pytest.fixture
def emptied(checkpoint, tmp_path):
    """A copy of the Llama's folder with no weights, and the weights."""
    folder = shutil.copytree(checkpoint(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    return folder, load_file(checkpoint() / "model.safetensors")


def fp8_left_as_loaded():
    """On a CPU, SGLang goes on to repack FP8 weights with kernels that the tests lack."""
    return mock.patch("sglang.srt.layers.quantization.fp8.Fp8LinearMethod.process_weights_after_loading")


def logged_windows():
    def stream(*arguments, **options):
        print(f"a window of {options['window_bytes']}", flush=True)
        return kf.stream(*arguments, **options)

    return mock.patch("kvferry._plugins.loading.stream", stream)


@contextlib.contextmanager
def logged_drops():
    def stream(*arguments, **options):
        assert not options["release_page_cache"] and not options["bypass_page_cache"]
        return kf.stream(*arguments, **options)

    def drop(path):
        print(f"dropped {path}", flush=True)

    with (
        mock.patch("kvferry._plugins.loading.stream", stream),
        mock.patch("sglang.srt.model_loader.weight_utils._drop_file_cache_after_load", drop),
    ):
        yield


def digests(server):
    """SGLang's own SHA-256 of each parameter and buffer, on each rank."""
    reply = server.call("weights_checker", action="raw_checksum")
    assert reply.ok, reply.text
    ranks = [rank["checksums"] for rank in reply.json()["ranks"]]
    assert ranks and all(ranks)
    return ranks


def streamed(server):
    """The bytes that each load of each rank has streamed."""
    return [int(count.replace(",", "")) for count in re.findall(r"kvferry: streamed ([0-9,]+) bytes", server.log())]


def bytes_in(folder):
    return sum(tensor.nbytes for file in folder.glob("*.safetensors") for tensor in load_file(file).values())


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("llama", 2), *(pytest.param(kind, 1, marks=exhaustive) for kind in ("llama", "window", "mamba", "mla"))],
)
def test_the_weights_are_those_of_the_default_loader(compare, checkpoint, kind, ranks):
    ours = compare(checkpoint(kind), tp_size=ranks, **NEEDS.get(kind, {}))
    assert streamed(ours) == [bytes_in(checkpoint(kind))] * ranks
    assert ours.call("model_info", "GET").json()["load_format"] == "kvferry"


@exhaustive
@pytest.mark.parametrize("ranks", [1, 2])
def test_so_are_quantized_ones(compare, emptied, ranks):
    folder, weights = emptied
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale, layer = weights[name].float().abs().max() / 448, name.removesuffix(".weight")
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": scale * 30}
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
    (folder / "config.json").write_text(json.dumps(config))
    ours = compare(folder, {"window": "1MiB"}, tp_size=ranks, patch=fp8_left_as_loaded)
    assert streamed(ours) == [bytes_in(folder)] * ranks


@exhaustive
def test_a_stale_copy_in_a_later_shard_wins_as_by_default(compare, emptied):
    folder, weights = emptied
    save_file(weights, folder / "model-00001-of-00002.safetensors")
    save_file({"lm_head.weight": weights["lm_head.weight"] * 2}, folder / "model-00002-of-00002.safetensors")
    assert streamed(compare(folder)) == [bytes_in(folder)]


@exhaustive
def test_mistrals_consolidated_file_is_chosen_as_by_default_and_keeps_its_pages(serve, emptied, store):
    folder, weights = emptied
    save_file(weights, folder / "consolidated.safetensors")
    save_file({"lm_head.weight": weights["lm_head.weight"] * 2}, folder / "stray.safetensors")
    let_files_age()
    own = serve(folder)
    expected_digests, expected = digests(own), save(own)
    crash(own, store)
    ours = serve(folder, **OURS)
    assert digests(ours) == expected_digests and hit(ours) == expected


@exhaustive
def test_a_pipeline_stage_streams_only_its_own_layers(compare, checkpoint):
    stages = streamed(compare(checkpoint(), pp_size=2))
    assert len(stages) == 2 and max(stages) < 0.6 * bytes_in(checkpoint())


@exhaustive
def test_a_model_with_no_safetensors_is_left_to_sglang_with_a_warning(compare, emptied):
    folder, weights = emptied
    torch.save(weights, folder / "pytorch_model.bin")
    assert f"the engine's own loader reads '{folder}', since kvferry was given no safetensors" in compare(folder).log()


@exhaustive
def test_an_update_from_disk_streams_the_new_weights_with_the_same_settings(serve, checkpoint):
    ours = serve(checkpoint(), model_loader_extra_config='{"window": "3MiB"}', patch=logged_windows, **OURS)
    before = digests(ours)
    assert ours.call("update_weights_from_disk", model_path=str(checkpoint(seed=1))).ok
    assert digests(ours) == digests(serve(checkpoint(seed=1))) != before
    assert ours.log().count(f"a window of {3 << 20}") == 2


@exhaustive
def test_pages_that_were_saved_with_the_default_loader_hit_also_for_an_adapter(serve, checkpoint, store, tmp_path):
    options = {"lora_paths": f"tuned={write_adapter(tmp_path / 'adapter', seed=1)}", "lora_backend": "torch_native"}
    let_files_age()
    own = serve(checkpoint(), **options)
    expected = save(own, lora_path="tuned")
    crash(own, store)
    ours = serve(checkpoint(), model_loader_extra_config='{"window": "8MiB"}', **OURS, **options)
    assert hit(ours, lora_path="tuned") == expected


@exhaustive
def test_a_misspelt_setting_stops_the_start(serve, checkpoint):
    with pytest.raises(ServerEnded, match="there is no setting 'windw'; did you mean \"window\""):
        serve(checkpoint(), model_loader_extra_config='{"windw": "1GiB"}', **OURS)


@exhaustive
@pytest.mark.parametrize("load_format", [KvferryLoader, "kvferry"])
def test_an_offline_engine_takes_the_class_or_the_name(checkpoint, tmp_path_factory, load_format):
    ours, log = offline_answer(tmp_path_factory.mktemp("ours"), checkpoint(), PROMPT, load_format=load_format)
    own, _ = offline_answer(tmp_path_factory.mktemp("own"), checkpoint(), PROMPT)
    assert ours == own and f"kvferry: streamed {bytes_in(checkpoint()):,} bytes" in log


@exhaustive
def test_dropping_the_cache_reads_through_it_and_drops_each_file_afterwards(serve, checkpoint):
    ours = serve(checkpoint(), weight_loader_drop_cache_after_load=True, patch=logged_drops, **OURS, **NO_BACK_END)
    assert streamed(ours) and f"dropped {checkpoint() / 'model.safetensors'}" in ours.log()
