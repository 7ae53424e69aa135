"""Decoders with their KV cache on the device."""

from itertools import islice

import numpy as np
import pytest
from support import language_tools as tools
from support.gpu_tools import open_session, relative_error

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


@pytest.mark.matrix_units
def test_an_encoder_whose_activations_overflow_halves():
    import torch

    text = "Translate to German: the house is wonderful, and the garden is even better."
    ids = np.array([tools.tokenizer(tools.FLAN_T5).encode(text).ids])
    want = tools.flan_t5()(torch.from_numpy(ids)).last_hidden_state.numpy()
    with open_session(tools.flan_t5_encoder(), precision="f16") as session:
        with pytest.warns(UserWarning, match="DenseReluDense.* too large for f16") as said:
            error = relative_error(session.run(None, {"ids": ids})[0], want)
        keys = [kernel.key for kernel in session.profile({"ids": ids}).kernels]
        has_units = "cooperative_matrix" in session.device.features
    on_units, others = (sum(f"_{word}_" in key for key in keys) for word in ("matrix", "tiled"))
    print(f"error {error:.1e}; {on_units} products on matrix units, and {others} not")
    assert error < 1e-2
    assert len(said) == 1
    assert on_units > 3 * others or not has_units
