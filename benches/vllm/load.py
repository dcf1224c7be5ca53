"""Times the load of a checkpoint from the page cache into vLLM's own Llama, with its default loader and with kvferry's.

The model has the shape of Llama 3.1 8B, and seeded weights in four shards. A time is that of `load_weights`, which
vLLM logs as "Loading weights took", until the GPU is idle. The loaders take turns in one process, with no engine around
the model. After each load, every parameter must equal the default loader's.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from bench import use_test_platform
from engine_process import ENVIRONMENT
from safetensors.torch import save_file
from setups import LLAMA_8B, TINY_LLAMA

SHARDS = 4
# Options of vLLM's LoadConfig. The first gives the expected weights.
OWN_LOADERS: dict[str, dict[str, Any]] = {
    "vllm": {},
    "vllm-threads": {"model_loader_extra_config": {"enable_multithread_load": True}},
}


def write_checkpoint(folder: Path, config: dict[str, Any], device: torch.device) -> int:
    """Gives the bytes of its tensors."""
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder)).state_dict()
    torch.manual_seed(0)
    names = list(shapes)
    for shard in range(SHARDS):
        chosen = names[len(names) * shard // SHARDS : len(names) * (shard + 1) // SHARDS]
        tensors = {name: torch.randn_like(shapes[name], dtype=torch.bfloat16, device=device).cpu() for name in chosen}
        save_file(tensors, folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors")
    os.sync()
    return sum(2 * tensor.numel() for tensor in shapes.values())


def time_loads(folder: Path, loaders: dict[str, dict[str, Any]], rounds: int) -> dict[str, list[float]]:
    from vllm import EngineArgs
    from vllm.config import LoadConfig, set_current_vllm_config
    from vllm.distributed import (
        destroy_distributed_environment,
        init_distributed_environment,
        initialize_model_parallel,
    )
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = EngineArgs(str(folder), skip_tokenizer_init=True, enforce_eager=True).create_engine_config()
    device = torch.device(config.device_config.device)
    seconds: dict[str, list[float]] = {name: [] for name in loaders}
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, backend="gloo")
        initialize_model_parallel()
        with device:
            model = get_model_loader(config.load_config).create_model(config, config.model_config)
        expected: list[torch.Tensor] = []
        for name in list(loaders) * rounds:
            for parameter in model.parameters():
                parameter.zero_()
            began = time_when_idle(device)
            loader = get_model_loader(LoadConfig(use_tqdm_on_load=False, **loaders[name]))
            loader.load_weights(model, config.model_config)
            seconds[name].append(time_when_idle(device) - began)
            expected = expected or [parameter.clone() for parameter in model.parameters()]
            if not all(map(torch.equal, model.parameters(), expected)):
                raise SystemExit(f"{name} gave other weights than the default loader")
    destroy_distributed_environment()
    return seconds


def time_when_idle(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, help="fewer than the model's 32 make a smaller checkpoint")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where the checkpoint is written, for the run; by default the temporary one")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check this program")
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT, VLLM_LOGGING_STREAM="ext://sys.stderr")
    model = TINY_LLAMA if options.tiny else LLAMA_8B
    model = model | {"num_hidden_layers": options.layers or model["num_hidden_layers"]}
    loaders = OWN_LOADERS | {
        f"kvferry-{device}": {"load_format": "kvferry", "model_loader_extra_config": {"device": device}}
        for device in (["cpu"] if options.tiny else ["cuda", "pinned", "cpu"])
    }
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if options.tiny:
            use_test_platform(Path(folder))
        nbytes = write_checkpoint(Path(folder), model, torch.device("cpu" if options.tiny else "cuda"))
        seconds = time_loads(Path(folder), loaders, options.rounds)
    machine = "cpu" if options.tiny else torch.cuda.get_device_name()
    for name, times in seconds.items():
        figures = {"median_seconds": round(statistics.median(times), 3), "seconds": [round(each, 3) for each in times]}
        print(json.dumps({"loader": name, "device": machine, "bytes": nbytes} | figures))


if __name__ == "__main__":
    main()
