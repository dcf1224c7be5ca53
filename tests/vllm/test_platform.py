"""The test platform against `transformers`, with no connector: if it were wrong, the other tests would prove little."""

import pytest
from rig.checks import PROMPT, assert_right
from rig.models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_a_prefill_and_a_local_hit_are_right(start, model, name):
    engine = start(model(name), dtype="float32", kv_transfer_config=None)
    computed, hit = engine.generate(PROMPT), engine.generate(PROMPT)
    assert computed.cached == 0 and hit.cached > 0
    assert_right(model(name), PROMPT, computed)
    assert_right(model(name), PROMPT, hit)
