"""vLLM's CPU worker, with stand-ins for its C++ functions and with the GPU worker's sleep mode."""

# This comes first, because it replaces PyTorch's streams and events before vLLM's other modules take them.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

import torch
from vllm import _custom_ops
from vllm.v1.worker.gpu_worker import Worker

from . import batch_ops, mamba_ops, weight_transfer
from .sleep import UnmappingSleep

batch_ops.install()
mamba_ops.install()
weight_transfer.install()
_custom_ops.scaled_fp8_quant = lambda values, scale: ((values / scale).to(torch.float8_e4m3fn), scale)
torch.ops._C.init_cpu_memory_env = lambda numa_nodes: None
# Sleep asserts that free memory has not shrunk, which on a CPU any other process could upset.
torch.accelerator.get_memory_info = lambda *device: (1 << 30, 1 << 30)
# vLLM compiles some functions even in its eager mode, which takes seconds.
torch.compiler.set_stance("force_eager")


class TorchWorker(CPUWorker):
    sleep = Worker.sleep
    wake_up = Worker.wake_up

    @property
    def sleep_mode_backend(self):
        return UnmappingSleep(self.model_runner.kv_caches)
