"""Each loader as its own manual recommends, with its default settings.

A loader takes a checkpoint's folder and a device, and returns every tensor by name.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

Loader = Callable[[Any, Path, str], Mapping[str, Any]]


def shards(folder: Path) -> list[str]:
    return sorted(str(path) for path in folder.glob("*.safetensors"))


def with_kvferry(module: Any, folder: Path, device: str) -> Mapping[str, Any]:
    tensors: Mapping[str, Any] = module.load(folder, device=device)
    return tensors


def with_safetensors(module: Any, folder: Path, device: str) -> Mapping[str, Any]:
    tensors = {name: tensor for shard in shards(folder) for name, tensor in module.load_file(shard, device).items()}
    # On the CPU it only maps the files, and has read nothing yet.
    return {name: tensor.clone() for name, tensor in tensors.items()} if device == "cpu" else tensors


def with_fastsafetensors(module: Any, folder: Path, device: str) -> Mapping[str, Any]:
    loader = module.SafeTensorsFileLoader(None, device, nogds=True)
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


def with_instanttensor_buffered(module: Any, folder: Path, device: str) -> Mapping[str, Any]:
    backend = module.BackendPolicy.BUFFERED
    with module.safe_open(shards(folder), framework="pt", device=device, backend=backend) as file:
        return dict(file.tensors())


LOADERS: dict[str, tuple[str, Loader]] = {
    "kvferry": ("kvferry", with_kvferry),
    "safetensors": ("safetensors.torch", with_safetensors),
    "fastsafetensors": ("fastsafetensors", with_fastsafetensors),
    "runai": ("runai_model_streamer", with_runai),
    "instanttensor": ("instanttensor", with_instanttensor),
    "instanttensor_buffered": ("instanttensor", with_instanttensor_buffered),
}
PEERS = ["safetensors", "fastsafetensors", "runai", "instanttensor"]


def prepare(name: str) -> Callable[[Path, str], Mapping[str, Any]]:
    """Imports a loader, which is not part of the time that it takes."""
    package, loader = LOADERS[name]
    module = import_module(package)
    return lambda folder, device: loader(module, folder, device)
