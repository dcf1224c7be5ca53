"""An offline vLLM engine in processes of its own: the front end, the engine core, and any further workers."""

from dataclasses import dataclass, field

import pytest

from . import driver
from .environment import ON_GPU
from .process import DEADLINE, Process, context, wait_until

DEFAULTS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "block_size": 16,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 8 << 20,
    "enable_prefix_caching": True,
    "disable_log_stats": False,
    "worker_extension_cls": "rig.probe.Probe",
}
if ON_GPU:
    DEFAULTS["gpu_memory_utilization"] = 0.04
    DEFAULTS["kernel_config"] = {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}


class EngineFailed(Exception):
    pass


@dataclass
class Answer:
    cached: int  # How many of the prompt's tokens were not computed.
    tokens: list
    logprobs: list = field(repr=False)  # For each token, those of the whole vocabulary.


class Engine(Process):
    """Starts in the background, so that several can start at once. `options` are those of `vllm.LLM`."""

    def __init__(self, model, environment=None, **options):
        self.pipe, far_end = context.Pipe()
        super().__init__(driver.serve, (far_end, {**DEFAULTS, "model": str(model), **options}), environment or {})
        far_end.close()
        self.started = False

    def receive(self):
        assert self.pipe.poll(DEADLINE), "the engine does not answer"
        failure, result = self.pipe.recv()
        if failure:
            raise EngineFailed(failure)
        return result

    def wait_for_start(self):
        if not self.started:
            self.receive()
            self.started = True

    def failure_to_start(self):
        """All that the user sees: the exception, and the log of the engine's processes."""
        with pytest.raises(EngineFailed) as failure:
            self.wait_for_start()
        return str(failure.value) + self.log()

    def ask(self, method, *arguments, **named):
        """Calls a method of `driver.Driver`."""
        self.wait_for_start()
        self.pipe.send((method, arguments, named))
        return self.receive()

    def call(self, method, *arguments, **named):
        """Calls a method of `vllm.LLM`."""
        return self.ask("call", method, *arguments, **named)

    def on_workers(self, method, *arguments, **named):
        """Calls a method of vLLM's worker, or of `probe.Probe`, on each rank."""
        return self.call("collective_rpc", method, args=arguments, kwargs=named)

    def enqueue(self, prompts, max_tokens=4, steps=0, lora=None, load_inplace=False, **inputs):
        """Starts requests, and returns once the engine has made `steps` steps or more.

        `lora` is an adapter's name, number and path. `inputs` are further keys of vLLM's prompts.
        """
        prompts = [{"prompt_token_ids": tokens, **inputs} for tokens in prompts]
        self.ask("enqueue", prompts, max_tokens, lora, load_inplace)
        self.ask("wait_for_steps", steps)

    def answers(self):
        return [Answer(*answer) for answer in self.ask("answers")]

    def generate_all(self, prompts, max_tokens=4, **options):
        self.enqueue(prompts, max_tokens, **options)
        return self.answers()

    def generate(self, tokens, **options):
        return self.generate_all([tokens], **options)[0]

    def forget(self):
        """Empties the engine's own prefix cache, which also makes the connector finish its saves."""
        wait_until(lambda: self.call("reset_prefix_cache"), "the engine's blocks are all free")
        self.on_workers("wipe_cache")
