"""Methods that vLLM adds to each worker, for a test to call through `collective_rpc`."""

import hashlib
import itertools
from unittest import mock

import kvferry as kf
import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.model_executor.layers.attention.attention import get_attention_context


class Probe:
    @torch.inference_mode()
    def wipe_cache(self):
        """Fills the cache with NaN, so that nothing in it can pass for a loaded block."""
        for cache in self.model_runner.kv_caches:
            if cache.is_cpu:
                cache.untyped_storage().fill_(0xFF)
            else:
                # A real kernel multiplies the unused slots of a page by 0, so there they hold a number.
                cache.view(torch.uint8).fill_(0x3C)

    def cache_strides(self):
        return self.model_runner.kv_caches[0].stride()

    def weight_digests(self):
        """The dtype, the shape and a hash of each parameter and buffer, also of a draft model."""
        runner, digests = self.model_runner, {}
        drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        for role, model in {"": self.get_model(), "draft.": getattr(drafter, "model", torch.nn.Module())}.items():
            for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
                data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                digests[role + name] = f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()}"
        return digests

    def scale_weight(self, name, factor, rank=None):
        if rank in (None, self.rank):
            self.get_model().get_parameter(name).data.mul_(factor)

    def add_to_one_value(self, name, amount):
        self.get_model().get_parameter(name).data[77, 77] += amount

    def spoil_next_load(self, block):
        """Doubles that block of the next request in the first layer, once the connector says that it is loaded."""
        connector = get_kv_transfer_group()

        def wait_and_spoil(layer_name):
            del connector.wait_for_layer_load
            connector.wait_for_layer_load(layer_name)
            batch, _, cache, _ = get_attention_context(layer_name)
            cache[batch.block_table_tensor[0, block]] *= 2

        connector.wait_for_layer_load = wait_and_spoil

    def remove_a_key_before_next_load(self):
        """Does what another process could do between the scheduler's look-up and the worker's load."""
        get = kf.Binding.get

        def remove_and_get(binding, keys, *arguments, **named):
            kf.Binding.get = get
            binding.remove([keys[len(keys) // 2]])
            return get(binding, keys, *arguments, **named)

        kf.Binding.get = remove_and_get

    def make_busy(self, method):
        """Makes that method of the store's classes fail in this process, which has the scheduler too."""
        (owner,) = [kind for kind in (kf.Store, kf.Binding, kf.Hold) if method in vars(kind)]
        self.busy_patch = mock.patch.object(owner, method, side_effect=kf.BusyError("busy"))
        self.busy_method = self.busy_patch.start()

    def end_busy(self):
        """Gives the number of calls that failed."""
        self.busy_patch.stop()
        return self.busy_method.call_count
