"""The far end of `engine.Engine`: owns a `vllm.LLM` and answers the calls that arrive through a pipe."""

import traceback
import uuid


class Driver:
    def __init__(self, options):
        from vllm import LLM

        self.llm = LLM(**options)

    def call(self, method, *arguments, **named):
        return getattr(self.llm, method)(*arguments, **named)

    def generate(self, prompts, max_tokens, lora, load_inplace):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=-1, detokenize=False)
        adapter = LoRARequest(*lora, load_inplace=load_inplace) if lora else None
        outputs = self.llm.generate(prompts, sampling, lora_request=adapter, use_tqdm=False)
        return [describe(output) for output in outputs]

    def start_and_abort(self, prompts, steps):
        from vllm import SamplingParams

        engine = self.llm.llm_engine
        names = [uuid.uuid4().hex for _ in prompts]
        sampling = SamplingParams(temperature=0, max_tokens=80, ignore_eos=True, detokenize=False)
        for name, tokens in zip(names, prompts, strict=True):
            engine.add_request(name, {"prompt_token_ids": tokens}, sampling)
        for _ in range(steps):
            engine.step()
        engine.abort_request(names)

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
