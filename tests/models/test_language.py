"""Decoders with their KV cache on the device. See docs/models.md."""

from itertools import islice

import language_tools as tools
import pytest
from gpu_tools import open_session, relative_error

pytestmark = pytest.mark.models


@pytest.mark.parametrize(
    ("model", "name", "most_in_a_layer"),
    [
        (tools.gpt2, tools.GPT2, 10),
        (tools.smollm2, tools.SMOLLM2, 14),
        (tools.smollm2_fused, tools.SMOLLM2, 12),
        (tools.smollm2_4bit, tools.SMOLLM2, 15),
    ],
    ids=["gpt2", "smollm2", "smollm2_fused", "smollm2_4bit"],
)
def test_greedy_tokens(model, name, most_in_a_layer):
    prompt = tools.tokenizer(name).encode("The three primary colours are").ids
    expected = list(islice(tools.greedy(tools.oracle(model()), prompt), 20))
    assert len({token for token, _ in expected}) > 8
    with open_session(model()) as session:
        cache = tuple(port.name for port in session.get_outputs()[1:])
        steps, stats = tools.greedy(session, prompt, on_device=cache), []
        for (want, wanted_logits), (token, logits) in zip(expected, steps, strict=False):
            assert token == want
            assert relative_error(logits, wanted_logits) < 1e-4
            stats.append(session.stats)
    assert stats[-1].shaders_compiled == stats[1].shaders_compiled
    assert stats[-1].plans_built == 2
    assert stats[-1].dispatches <= most_in_a_layer * len(cache) // 2
    # Weights stay as narrow as the file's, and a tied embedding is there once.
    assert stats[-1].device_bytes < 1.15 * model().stat().st_size
