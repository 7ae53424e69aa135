import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, check_op, expected, floats, model_of, open_session

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op, ways):
    gates = 3 * GATES[op]
    return [floats(ways, *shape) / 2 for shape in [(gates, 2), (gates, 3), (2 * gates,)]]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        (
            "RNN",
            {
                "activations": ["LeakyRelu", "Affine"],
                "activation_alpha": [0.25, 0.5],
                "activation_beta": [0.1],
            },
        ),
        ("GRU", {"clip": 0.75}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"clip": 0.75}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_both_directions_over_sequences_of_several_lengths(config, op, attributes):
    inputs = [floats(4, 3, 2), *weights(op, 2), np.int32([4, 0, 2]), floats(2, 3, 3)]
    inputs += [floats(2, 3, 3, seed=1), floats(2, 9)] if op == "LSTM" else []
    attributes = {"hidden_size": 3, "direction": "bidirectional", **attributes}
    check_op(config, op, *inputs, fixed=[1, 2, 3], outputs=2 + (op == "LSTM"), **attributes)


def test_new_lengths_compile_nothing(config):
    constants = dict(zip("wrb", weights("LSTM", 2), strict=True))
    outputs = ["y", "", "c"]
    node = helper.make_node("LSTM", [*"xwrb"], outputs, hidden_size=3, direction="bidirectional")
    model = model_of([node], {"x": floats(1)}, "yc", constants, shapes={"x": ["time", 1, 2]})
    compiled = []
    with open_session(model, **config) as session:
        for length in (75, 301, 128, 97):
            feeds = {"x": floats(length, 1, 2)}
            for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
                assert_close(got, want)
            compiled.append(session.stats.shaders_compiled)
    assert compiled[1] == compiled[-1]  # a short and a long sequence may get different tiles


def test_the_host_takes_long_sequences_with_lengths():
    inputs = floats(40, 2, 2), *weights("GRU", 1), np.int32([40, 7])
    check_op({"backend": "host", "strict": False}, "GRU", *inputs, hidden_size=3, outputs=2)
