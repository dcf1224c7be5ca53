"""The far end of `engine.Engine`: owns a `vllm.LLM` and answers the calls that arrive through a pipe.

pytest's process imports this too, so vLLM is imported only where it is used.
"""

import traceback


class Driver:
    def __init__(self, options):
        from vllm import LLM

        self.llm = LLM(**options)
        self.requests = []
        self.finished = []

    def call(self, method, *arguments, **named):
        return getattr(self.llm, method)(*arguments, **named)

    def enqueue(self, prompts, max_tokens, lora, load_inplace):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=-1, detokenize=False)
        adapter = LoRARequest(*lora, load_inplace=load_inplace) if lora else None
        self.requests += self.llm.enqueue(prompts, sampling, lora_request=adapter, use_tqdm=False)

    def wait_for_steps(self, count):
        """The engine core does not stop after them."""
        for _ in range(count):
            if self.llm.llm_engine.has_unfinished_requests():
                self.finished += [output for output in self.llm.llm_engine.step() if output.finished]

    def abort(self):
        self.llm.llm_engine.abort_request(self.requests, internal=True)
        self.requests, self.finished = [], []

    def answers(self):
        outputs = self.finished + self.llm.wait_for_completion(use_tqdm=False)
        self.requests, self.finished = [], []
        return [describe(output) for output in sorted(outputs, key=lambda output: int(output.request_id))]

    def observations(self, histogram):
        return sum(metric.count for metric in self.llm.get_metrics() if metric.name == histogram)

    def counter(self, name):
        return sum(metric.value for metric in self.llm.get_metrics() if metric.name == name)


def describe(output):
    (completion,) = output.outputs
    logprobs = [[step[token].logprob for token in sorted(step)] for step in completion.logprobs]
    return output.num_cached_tokens, list(completion.token_ids), logprobs


def serve(pipe, options):
    """Each reply is a failure's traceback or None, and a result. The first says how the start went."""
    try:
        driver = Driver(options)
        pipe.send((None, None))
        while True:
            method, arguments, named = pipe.recv()
            pipe.send((None, getattr(driver, method)(*arguments, **named)))
    except EOFError:
        return
    except Exception:
        pipe.send((traceback.format_exc(), None))
