"""The test platform against `transformers`: if it computed nonsense, the other tests would prove little."""

import pytest
import torch
import transformers
from rig.models import MODELS, prompt

pytestmark = pytest.mark.exhaustive


def reference_logprobs(folder, tokens, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0, -count:].log_softmax(dim=-1)


@pytest.mark.parametrize("name", MODELS)
def test_a_prefill_and_a_local_hit_agree_with_transformers(start, model, name):
    engine = start(model(name), dtype="float32")
    computed, hit = engine.generate(prompt(0)), engine.generate(prompt(0))
    assert computed.cached == 0 and hit.cached > 0
    for answer in computed, hit:
        expected = reference_logprobs(model(name), prompt(0) + answer.tokens[:-1], len(answer.tokens))
        torch.testing.assert_close(torch.tensor(answer.logprobs), expected, atol=1e-3, rtol=0)
