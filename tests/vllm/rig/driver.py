"""The far end of `engine.Engine`: owns a `vllm.LLM` and answers the calls that arrive through a pipe."""

import traceback


class Driver:
    def __init__(self, options):
        from vllm import LLM

        self.llm = LLM(**options)

    def call(self, method, *arguments, **named):
        return getattr(self.llm, method)(*arguments, **named)

    def generate(self, prompts, max_tokens, lora):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=-1, detokenize=False)
        outputs = self.llm.generate(prompts, sampling, lora_request=lora and LoRARequest(*lora), use_tqdm=False)
        return [describe(output) for output in outputs]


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
