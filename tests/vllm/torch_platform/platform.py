"""The platform itself: vLLM's CPU platform, but with the defaults and the features of a GPU."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, Platform


class TorchPlatform(CpuPlatform):
    # The CPU platform would prefer blocks of 128 tokens.
    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)

    @classmethod
    def get_cpu_architecture(cls):
        # On x86 vLLM needs Triton. Elsewhere it has a model runner that does without.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU. The worker installs their stand-ins."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_mla:
            return "torch_platform.mla.MlaBackend"
        return "torch_platform.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Unlike the CPU platform's, leaves on asynchronous scheduling, and prefix caching for MLA."""
        vllm_config.parallel_config.worker_cls = "torch_platform.worker.TorchWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

    def is_sleep_mode_available(self):
        return True
