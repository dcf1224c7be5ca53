"""Methods that vLLM adds to each worker, for a test to call through `collective_rpc`."""

import torch


class Probe:
    def wipe_cache(self):
        """Fills the cache with NaN, so that nothing in it can pass for a loaded block."""
        for cache in self.model_runner.kv_caches:
            cache.untyped_storage().fill_(0xFF)

    def cache_strides(self):
        return self.model_runner.kv_caches[0].stride()

    def scale_weight(self, name, factor):
        with torch.no_grad():
            self.get_model().get_parameter(name).mul_(factor)
