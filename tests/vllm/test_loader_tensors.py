"""What a model is given by our loader and by vLLM's default one, tensor by tensor, with no engine around them."""

import logging
import os
from collections import deque
from pathlib import Path

import kvferry as kf
import pytest
import torch
from rig import checkpoints
from rig.environment import ON_GPU
from rig.process import wait_until
from safetensors.torch import save_file

pytestmark = pytest.mark.filterwarnings("error::kvferry.CheckpointWarning")

MIB = 1 << 20
DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)
DEVICES = ["cpu", "pinned", "cuda"] if ON_GPU else ["cpu"]


@pytest.fixture(autouse=True)
def log(caplog, monkeypatch):
    """vLLM keeps its log from the root logger, where pytest listens."""
    import vllm.logger  # noqa: F401

    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    if ON_GPU:
        torch.cuda.init()
    return caplog


def our_loader(settings=None, **options):
    from kvferry.vllm._loader import KvferryLoader
    from vllm.config import LoadConfig

    return KvferryLoader(LoadConfig("kvferry", model_loader_extra_config=settings or {}, **options))


def own_loader():
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import DefaultModelLoader

    return DefaultModelLoader(LoadConfig())


class Model(torch.nn.Module):
    """Has what loaders ask a model for, and stands for its configuration too."""

    def __init__(self, folder, **attributes):
        super().__init__()
        vars(self).update(model=str(folder), revision=None, **attributes)

    def weights(self, loader):
        return loader.get_all_weights(self, self)


def facts(weights):
    return [
        (name, tensor.dtype, tensor.shape, tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
        for name, tensor in weights
    ]


def assert_same(model, settings=None):
    ours = facts(model.weights(our_loader(settings)))
    assert ours == facts(model.weights(own_loader()))
    return [name for name, *_ in ours]


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def layers(folder, count, nbytes=MIB):
    weights = {f"layers.{number:02}.weight": noise(nbytes) for number in range(count)}
    return Model(checkpoints.save_shards(folder, checkpoints.split(weights, 2)))


@pytest.mark.parametrize("device", DEVICES)
def test_every_dtype_and_shape_comes_alike_and_in_the_same_order(tmp_path, log, device):
    weights = {"scalar": torch.tensor(0.5), "empty": torch.zeros(0, 3), "empty.too": torch.zeros(2, 0).bfloat16()}
    for name in DTYPES.split():
        weights[name] = (noise(3, 16) % (2 if name == "bool" else 255)).view(getattr(torch, name))
    save_file(weights, tmp_path / "model.safetensors")
    assert assert_same(Model(tmp_path), {"device": device}) == sorted(weights)
    assert f"bytes to {device}\n" in log.text


def test_stale_copies_come_in_vllms_order_of_files(tmp_path):
    shards = [{f"own.{number}": noise(8)} for number in range(11)]
    for number in 1, 8, 9:
        shards[number]["stale"] = noise(8)
    save_file({"stray": noise(8)}, tmp_path / "not-in-the-index.safetensors")
    assert assert_same(Model(checkpoints.save_shards(tmp_path, shards))).count("stale") == 3


def test_secondary_weights_come_from_their_subfolder_with_their_prefix(tmp_path):
    (tmp_path / "tower").mkdir()
    save_file({"weight": noise(8)}, tmp_path / "model.safetensors")
    save_file({"weight": noise(16)}, tmp_path / "tower/model.safetensors")
    tower = own_loader().Source(str(tmp_path), None, subfolder="tower", prefix="audio.")
    assert assert_same(Model(tmp_path, secondary_weights=[tower])) == ["weight", "audio.weight"]


def test_other_ranks_experts_are_not_read(tmp_path, log):
    names = [f"mlp.experts.{expert}.w1.{part}" for expert in range(4) for part in ("weight", "weight_scale")]
    save_file({name: noise(100) for name in names}, tmp_path / "model.safetensors")
    ours, own = our_loader(), own_loader()
    ours.local_expert_ids = own.local_expert_ids = {2}
    assert facts(Model(tmp_path).weights(ours)) == facts(Model(tmp_path).weights(own))
    assert "streamed 500 bytes" in log.text


def test_tensors_that_the_model_disowns_are_not_read(tmp_path, log):
    shards = [{"a.weight": noise(100)}, {"b.weight": noise(200), "mtp.weight": noise(400)}]
    model = Model(checkpoints.save_shards(tmp_path, shards), is_unused_checkpoint_weight=lambda name: "mtp" not in name)
    assert assert_same(model) == ["b.weight", "mtp.weight"]
    assert "streamed 400 bytes" in log.text and "mapped 200" in log.text


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_may_keep_and_change_all_that_it_is_given(tmp_path, log, device):
    model = layers(tmp_path, 12)
    expected = facts((name, tensor[1:] + 1) for name, tensor in model.weights(own_loader()))
    kept = [(name, each.add_(1)[1:]) for name, each in model.weights(our_loader({"window": MIB, "device": device}))]
    assert facts(kept) == expected
    assert f"streamed {6 * MIB:,} bytes" in log.text and "the model keeps" in log.text


def test_one_that_keeps_only_a_pair_is_streamed_to_the_end(tmp_path, log):
    deque(layers(tmp_path, 6, 3 * MIB).weights(our_loader({"window": "1MiB"})), maxlen=2)
    assert f"streamed {18 * MIB:,} bytes" in log.text


def test_a_huge_table_stays_in_its_file_with_its_scale(tmp_path, log):
    weights = {"a.weight": noise(4 * MIB), "table.scale": noise(1), "table.weight": noise(4 * MIB + 1), "z": noise(9)}
    assert_same(Model(checkpoints.save_shards(tmp_path, [weights])), {"window": "1MiB"})
    assert f"streamed {4 * MIB + 9:,} bytes" in log.text


def test_a_load_goes_on_when_memory_runs_out(tmp_path, log, monkeypatch):
    take, calls = torch.from_dlpack, iter(range(100))

    def fail_the_third(tensor):
        if next(calls) == 2:
            raise torch.OutOfMemoryError("no room")
        return take(tensor)

    monkeypatch.setattr(torch, "from_dlpack", fail_the_third)
    assert_same(layers(tmp_path, 6, 100))
    assert "as by default: no room" in log.text and "streamed 200 bytes" in log.text


@pytest.mark.parametrize("page_cache", ["keep", "bypass", "release"])
def test_a_load_that_is_left_early_leaves_no_thread_or_file(tmp_path, page_cache):
    def open_files():
        return [path for path in Path("/proc/self/fd").iterdir() if tmp_path in path.resolve().parents]

    def threads():
        return set(Path("/proc/self/task").iterdir())

    model = layers(tmp_path, 12)
    expected, earlier_threads = facts(model.weights(own_loader())), threads()
    weights = model.weights(our_loader({"window": "4MiB", "page_cache": page_cache}))
    assert facts([next(weights)]) == expected[:1]
    weights.close()
    assert not open_files()
    wait_until(lambda: threads() <= earlier_threads, "the threads end")


def test_a_truncated_shard_is_named_before_any_tensor_comes(tmp_path):
    model = layers(tmp_path, 2)
    os.truncate(tmp_path / "model-2-of-2.safetensors", 1000)
    with pytest.raises(kf.CorruptError, match=r"model-2-of-2\.safetensors"):
        next(model.weights(our_loader()))


@pytest.mark.skipif(not ON_GPU or "PYTEST_XDIST_WORKER" in os.environ, reason="needs a GPU to itself")
def test_all_gpu_memory_is_given_back_and_none_is_reused_too_soon(tmp_path):
    model = layers(tmp_path, 32, 8 * MIB)
    expected = facts(model.weights(own_loader()))

    def load():
        copies = []
        for name, tensor in model.weights(our_loader({"window": "64MiB", "device": "cuda"})):
            torch.cuda._sleep(10_000_000)
            copies.append((name, tensor.to("cpu", non_blocking=True)))
        torch.cuda.synchronize()
        assert facts(copies) == expected

    def held_bytes():
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free

    before = held_bytes()
    load()
    # CUDA keeps the kernels that it has loaded meanwhile.
    assert held_bytes() - before < 32 * MIB


@pytest.mark.skipif(ON_GPU, reason="needs a machine with no GPU")
def test_the_gpu_is_refused_where_the_engine_has_none(tmp_path):
    with pytest.raises(kf.InvalidArgumentError, match="\"device\" is 'cuda', but the engine runs on no NVIDIA GPU"):
        next(layers(tmp_path, 2).weights(our_loader({"device": "cuda"})))


def test_torchaos_tensors_and_unknown_options_are_left_to_vllm(tmp_path, log, monkeypatch):
    from vllm.model_executor.model_loader import weight_utils

    monkeypatch.setattr(weight_utils, "safetensors_weights_iterator", lambda *_, **options: iter([("own", options)]))
    model, loader = layers(tmp_path, 2), our_loader()
    assert [name for name, _ in model.weights(our_loader(safetensors_load_strategy="torchao"))] == ["own"]
    assert list(loader._read(loader.Source("m", None), [], False, None, decrypt=True)) == [("own", {"decrypt": True})]
    assert "its tensors are torchao's" in log.text and "does not know the options ['decrypt']" in log.text


def test_a_vllm_that_reads_files_otherwise_is_refused(tmp_path, monkeypatch):
    from vllm.model_executor.model_loader import default_loader

    monkeypatch.delattr(default_loader, "safetensors_weights_iterator")
    with pytest.raises(kf.UnsupportedError, match=r"lacks vllm.*safetensors_weights_iterator; use the default format"):
        next(layers(tmp_path, 2).weights(our_loader()))


def test_a_vllm_with_no_registry_of_loaders_still_starts(log, monkeypatch):
    import kvferry.vllm
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    monkeypatch.delattr("vllm.model_executor.model_loader.register_model_loader")
    monkeypatch.setattr(KVConnectorFactory, "_registry", {})
    kvferry.vllm.register()
    assert "there is no --load-format kvferry in this vLLM" in log.text
    assert list(KVConnectorFactory._registry) == ["KvferryConnector"]


def test_absent_layers_and_towers_are_not_read(tmp_path, log):
    from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

    weights = {f"{module}.weight": torch.ones(250) for module in ("layer", "stage", "tower")}
    save_file(weights, tmp_path / "model.safetensors")
    model = Model(tmp_path)
    model.stage, model.tower = PPMissingLayer(), StageMissingLayer("vision_tower", torch.nn.Module())
    assert_same(model)
    assert "streamed 1,000 bytes" in log.text and "mapped 2,000" in log.text
