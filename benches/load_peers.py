"""Each loader as its own manual recommends, and the settings that may speed it on a checkpoint in the page cache.

A loader takes a checkpoint's folder and a device, and returns every tensor by name.
"""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

Loader = Callable[..., Mapping[str, Any]]
# Environment variables, in capitals, and keyword arguments of the loader.
Setting = Mapping[str, Any]


def shards(folder: Path) -> list[str]:
    return sorted(str(path) for path in folder.glob("*.safetensors"))


def with_kvferry(module: Any, folder: Path, device: str) -> Mapping[str, Any]:
    tensors: Mapping[str, Any] = module.load(folder, device=device)
    return tensors


def with_safetensors(module: Any, folder: Path, device: str, **options: Any) -> Mapping[str, Any]:
    files = (module.load_file(shard, device, **options) for shard in shards(folder))
    tensors = {name: tensor for file in files for name, tensor in file.items()}
    # On the CPU it only maps the files, and has read nothing yet.
    return {name: tensor.clone() for name, tensor in tensors.items()} if device == "cpu" else tensors


def with_fastsafetensors(module: Any, folder: Path, device: str, **options: Any) -> Mapping[str, Any]:
    loader = module.SafeTensorsFileLoader(None, device, nogds=True, **options)
    loader.add_filenames({0: shards(folder)})
    loaded = loader.copy_files_to_device()
    return {name: loaded.get_tensor(name) for name in loader.get_keys()}


def with_runai(module: Any, folder: Path, device: str) -> Mapping[str, Any]:
    with module.SafetensorsStreamer() as streamer:
        streamer.stream_files(shards(folder), device=device)
        return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}


def with_instanttensor(module: Any, folder: Path, device: str) -> Mapping[str, Any]:
    with module.safe_open(shards(folder), framework="pt", device=device) as file:
        return dict(file.tensors())


LOADERS: dict[str, tuple[str, Loader]] = {
    "kvferry": ("kvferry", with_kvferry),
    "safetensors": ("safetensors.torch", with_safetensors),
    "fastsafetensors": ("fastsafetensors", with_fastsafetensors),
    "runai": ("runai_model_streamer", with_runai),
    "instanttensor": ("instanttensor", with_instanttensor),
}
PEERS = ["safetensors", "fastsafetensors", "runai", "instanttensor"]
# Three of the peers bypass the page cache unless they are told not to.
WARM_SETTINGS: dict[str, list[Setting]] = {
    "safetensors": [{"backend": "pread"}],
    "fastsafetensors": [
        {"FASTSAFETENSORS_ODIRECT": "0"},
        {"FASTSAFETENSORS_ODIRECT": "0", "bbuf_size_kb": 64 << 10},
    ],
    "runai": [
        {"RUNAI_STREAMER_FS_STRATEGY": "sync_buffered"},
        {"RUNAI_STREAMER_FS_STRATEGY": "io_uring_buffered"},
        {"RUNAI_STREAMER_FS_STRATEGY": "sync_buffered", "RUNAI_STREAMER_CONCURRENCY": "32"},
    ],
    "instanttensor": [{"INSTANTTENSOR_BACKEND": backend} for backend in ("URING_BUFFERED", "AIO_BUFFERED", "MMAP")],
}


def prepare(name: str, setting: Setting) -> Callable[[Path, str], Mapping[str, Any]]:
    """Imports a loader, which is not part of the time that it takes. The setting stays with this process."""
    os.environ.update({key: value for key, value in setting.items() if key.isupper()})
    options = {key: value for key, value in setting.items() if not key.isupper()}
    package, loader = LOADERS[name]
    module = import_module(package)
    return lambda folder, device: loader(module, folder, device, **options)
