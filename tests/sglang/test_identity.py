"""What makes another cache, and what does not. Also the settings and versions that stop a start."""

import importlib
import json
import shutil
import subprocess
import sys
from array import array
from pathlib import Path
from unittest import mock

import host_pools
import kvferry as kf
import kvferry.sglang
import pytest
import safetensors.torch
import sglang
import torch
from kvferry.sglang import _agreement, _identity, _updates
from real_controller import acting_as, hashes, resolve, world
from real_server import backend_settings
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_context, get_parallel
from tiny_models import let_files_age, write_adapter

KEYS = hashes(2)


@pytest.fixture
def identity(store):
    kf.open_store(store, 1 << 20).close()

    def derive(model, **options):
        with acting_as(resolve(model, **options)):
            return _identity.derive_identity(str(store))

    return derive


def test_each_option_that_changes_the_cache_makes_another(identity, checkpoint, monkeypatch):
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}
    changes = [
        {},
        {"json_model_override_args": json.dumps(rope)},
        {"dtype": "float16"},
        {"quantization": "w8a8_int8"},
        {"kv_cache_dtype": "fp8_e4m3"},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"context_length": 1024},
        {"forward_hooks": json.dumps([{"target_modules": ["model.layers.0"], "hook_factory": "steering:make"}])},
        {"mm_process_config": '{"image": {"max_pixels": 4096}}'},
    ]
    found = [identity(checkpoint(), **options) for options in changes]
    monkeypatch.setenv("SGLANG_ROPE_CACHE_FP32", "1")
    assert len({*found, identity(checkpoint())}) == len(changes) + 1


def test_names_ranks_layouts_and_sizes_keep_the_cache(identity, checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint(), tmp_path / "copy")
    let_files_age()
    others = {"served_model_name": "other", "tp_size": 2, "hicache_mem_layout": "layer_first", "hicache_ratio": 3}
    assert identity(copy, **others) == identity(checkpoint())


def test_one_changed_value_in_the_weights_makes_another(identity, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    let_files_age()
    before, weights = identity(model), safetensors.torch.load_file(checkpoint() / "model.safetensors")
    weights["model.layers.3.self_attn.k_proj.weight"][5, 7] += 1
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    let_files_age()
    assert identity(model) != before


def test_other_kv_scales_or_another_adapter_at_the_same_path_make_another(identity, checkpoint, tmp_path):
    scales, adapter = tmp_path / "scales.json", tmp_path / "adapter"
    options = {"kv_cache_dtype": "fp8_e4m3", "quantization_param_path": scales, "lora_paths": f"tuned={adapter}"}
    found = []
    for scale, seed in (0.5, 0), (0.25, 0), (0.5, 1), (0.5, 0):
        scales.write_text(json.dumps({"kv_cache": {"scaling_factor": {"0": {"0": scale}}}}))
        write_adapter(adapter, seed)
        found.append(identity(checkpoint(), lora_backend="torch_native", **options))
    assert len(set(found)) == 3 and found[0] == found[3]


def test_the_kinds_of_fp8_never_share_pages(attach):
    kinds = torch.float8_e4m3fn, torch.float8_e5m2
    one, other = (attach(lambda dtype=dtype: host_pools.attention(dtype=dtype))[0] for dtype in kinds)
    assert one.save(KEYS, [0, 1]) == 2 and other.backend.batch_exists(KEYS) == 0


@pytest.mark.parametrize("options", [{"load_format": "dummy"}, {"load_format": "npcache"}], ids=str)
def test_unidentified_weights_are_shared_only_among_one_servers_ranks(attach, caplog, options):
    ranks = attach(host_pools.attention, tp_size=2, **options)
    assert [rank.save(KEYS, [0, 1]) for rank in ranks] == [2, 2]
    assert [rank.backend.batch_exists(KEYS) for rank in ranks] == [2, 2]
    assert "no other server or later start will hit" in caplog.text
    for others in attach(host_pools.attention, tp_size=2, **options), attach(host_pools.attention):
        assert others[0].backend.batch_exists(KEYS) == 0


def test_ranks_that_derive_different_identities_use_neither(attach, caplog):
    (alone,) = attach(host_pools.attention)
    assert alone.save(KEYS, [0, 1]) == 2
    usual = _agreement.derive_identity
    derivations = iter([lambda _: "other weights", usual])
    with mock.patch.object(_agreement, "derive_identity", lambda folder: next(derivations)(folder)):
        _, second = attach(host_pools.attention, tp_size=2)
    assert second.backend.batch_exists(KEYS) == 0 and "the ranks have different files" in caplog.text


def test_a_rank_that_attaches_again_waits_for_no_other(attach, store):
    """Under data-parallel attention, a busy rank refuses the request while an idle one takes it."""
    (rank,) = attach(host_pools.attention)
    assert rank.save(KEYS, [0, 1]) == 2
    rank.controller.detach_storage_backend()
    with get_parallel().override(world_group=world(lambda _: pytest.fail("it waits for the other ranks"))):
        rank.controller.attach_storage_backend("dynamic", 1, "tiny", backend_settings(store), rank.entries)
    assert rank.backend.batch_exists(KEYS) == 2


@pytest.mark.parametrize("weights_cache", ["downloads", "default"])
def test_a_hub_model_is_identified_in_either_cache(checkpoint, store, tmp_path, monkeypatch, weights_cache):
    def snapshot_in(cache, name):
        repository, commit = tmp_path / cache / "models--someone--tiny", "a" * 40
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(checkpoint() / name, repository / "snapshots" / commit))

    weights, config = snapshot_in(weights_cache, "model.safetensors"), snapshot_in("default", "config.json")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "default"))
    kf.open_store(store, 1 << 20).close()

    def derive():
        let_files_age()
        with acting_as(resolve(checkpoint())):
            get_context().override("test", model_path="someone/tiny", download_dir=str(tmp_path / "downloads"))
            return _identity.derive_identity(str(store))

    first = derive()
    config.write_text(config.read_text().replace("10000", "20000"))
    second = derive()
    shutil.copy(checkpoint(seed=1) / "model.safetensors", weights)
    assert len({first, second, derive()}) == 3


def test_every_method_of_the_updater_is_watched_or_changes_no_weights():
    harmless = {
        "destroy_weights_update_group",
        "flush_cache_after_weight_update",
        "get_weights_by_name",
        "init_weights_update_group",
        "record_weight_version_after_update",
        "resume_memory_occupation",
        "save_remote_model",
        "save_sharded_model",
    }
    methods = {name for name, value in vars(SchedulerWeightUpdaterManager).items() if callable(value)}
    assert {name for name in methods if not name.startswith("_")} == harmless | set(_updates.CHANGES)


def test_sglangs_page_hashes_cover_images():
    """The back end adds nothing of a request to its keys. The server's tests cover salts and adapters."""
    from sglang.srt.managers.req_types import Modality, MultimodalDataItem
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.utils import get_storage_hash_str

    def page_hashes(pixel):
        image = MultimodalDataItem(modality=Modality.IMAGE, feature=torch.full((3, 4, 4), pixel))
        image.set_pad_value()
        return get_storage_hash_str(RadixKey(array("q", [5, *image.pad_values, 6, 7, 8])), page_size=4)

    assert page_hashes(0.0) == page_hashes(0.0) and set(page_hashes(0.0)).isdisjoint(page_hashes(1.0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memroy": "1GiB"}, "extra-config: there is no setting 'memroy'; did you mean \"memory\""),
        ({"disk": "lots"}, "\"disk\" is 'lots'; write a size"),
        ({"path": "/proc/kvferry"}, 'set "path" to a folder that this user can write'),
    ],
)
def test_a_bad_setting_stops_the_start(attach, settings, message):
    with pytest.raises(kf.Error, match=message):
        attach(host_pools.attention, settings=settings)


def test_a_pool_that_cannot_give_its_pages_stops_the_start(attach):
    def pools():
        found = host_pools.attention(v_head_dim=16)
        pool = found["kv"][1]
        pool.__class__ = type("Novel", (type(pool),), {})
        return found

    with pytest.raises(kf.UnsupportedError, match="Novel cannot give its pages"):
        attach(pools)


def test_an_unknown_version_stops_the_start(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    with pytest.raises(kf.UnsupportedError, match=r"SGLang is version '1\.1\.0'.*install SGLang 1\.0\.x"):
        importlib.reload(kvferry.sglang)


def test_importing_kvferry_imports_no_engine():
    check = "import sys, kvferry; sys.exit(bool({'sglang', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
