"""Steps and assertions that many tests share."""

import functools
import re

import torch
import transformers

from .models import prompt

PROMPT = prompt(0)
# The prompt's whole blocks of 16 tokens.
HIT = 96


def save(engine, tokens=PROMPT, **request):
    """Computes a new prompt and leaves it in the store alone. Returns what a hit in the engine's own cache gave."""
    assert engine.generate(tokens, **request).cached == 0
    local_hit = engine.generate(tokens, **request)
    assert local_hit.cached > 0
    engine.forget()
    return local_hit


def shut_down(engine, store):
    """Kills an engine once all that it saved is on the disk."""
    store.flush()
    engine.kill()


def assert_kept_apart(other_answer, engine, tokens=PROMPT, **request):
    """The prompt was saved under other conditions. Here it must miss, and then hit in blocks of its own."""
    local_hit = save(engine, tokens, **request)
    assert local_hit.logprobs != other_answer.logprobs, "the conditions make no difference to the model"
    assert engine.generate(tokens, **request) == local_hit


def streamed(engine):
    """The bytes that each load of each rank has streamed."""
    return [int(count.replace(",", "")) for count in re.findall(r"kvferry: streamed ([0-9,]+) bytes", engine.log())]


@functools.cache
def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_right(folder, tokens, answer):
    """Compares with `transformers`. The engine must run in float32."""
    with torch.no_grad():
        logits = reference_model(folder)(torch.tensor([tokens + answer.tokens[:-1]]), use_cache=False).logits
    expected = logits[0, len(tokens) - 1 :].log_softmax(dim=-1)
    torch.testing.assert_close(torch.tensor(answer.logprobs), expected, atol=2e-3, rtol=0)


def assert_all_right(folder, prompts, answers):
    for tokens, answer in zip(prompts, answers, strict=True):
        assert_right(folder, tokens, answer)
