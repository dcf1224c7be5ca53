"""What the fork server imports once, so that no engine has to. It loads none of vLLM's general plug-ins."""

import gc
import importlib
import sys
import types

import torch_platform.worker  # noqa: F401
from vllm.model_executor.models import registry

for module in (
    "torch_platform.attention",
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.llama",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu.standalone_model_runner",
):
    importlib.import_module(module)

# vLLM inspects a model's class in a new interpreter, only to keep CUDA from starting in this one.
registry._run_in_subprocess = lambda inspect: inspect()
# vLLM's LLaVA imports Pixtral's image processor, which needs torchvision, and that needs CUDA.
sys.modules["transformers.models.pixtral.image_processing_pixtral"] = types.SimpleNamespace(_num_image_tokens=None)
# Each of vLLM's many collections would otherwise walk all these modules.
gc.freeze()
