"""A GELU that is written out is computed as the op is."""

import math

import numpy as np
import pytest
from onnx.helper import make_node as node
from support.gpu_tools import assert_close, model_of, open_session, shaders_run
from support.profiles import DEVICES, simulated

X = np.concatenate([np.linspace(-9, 9, 181), [1e-30, -1e-6, 1e30, -1e30, np.inf, np.nan]])
FEEDS = {"x": X.astype(np.float32), "z": X[::-1].astype(np.float32)}
ERF = np.vectorize(math.erf)
ORDERS = {
    "halved last": [("x", "gate", "p"), ("p", "half", "y")],
    "halved first": [("half", "x", "p"), ("gate", "p", "y")],
    "halved gate": [("gate", "half", "p"), ("x", "p", "y")],
}


def written_out(order, curve="Erf", scaling="Div", inner="x", **changes):
    """The model, and its exact result."""
    numbers = {"root": 2**0.5 if scaling == "Div" else 0.5**0.5, "one": 1, "half": 0.5} | changes
    constants = {name: np.array(value, np.float32) for name, value in numbers.items()}
    nodes = [
        node(scaling, [inner, "root"], ["u"]),
        node(curve, ["u"], ["curve"]),
        node("Add", ["one", "curve"], ["gate"]),
        *(node("Mul", [a, b], [out]) for a, b, out in ORDERS[order]),
    ]
    u = FEEDS[inner].astype(np.float64) * numbers["root"] ** (-1 if scaling == "Div" else 1)
    with np.errstate(invalid="ignore"):
        want = X * numbers["half"] * (numbers["one"] + (ERF if curve == "Erf" else np.tanh)(u))
    return model_of(nodes, FEEDS, constants=constants), want.astype(np.float32)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("changes", "is_restated"),
    [
        ({}, True),
        ({"scaling": "Mul"}, True),
        ({"root": 1.4140625, "half": 3}, True),
        ({"curve": "Tanh", "inner": "z"}, True),
        ({"inner": "z"}, False),
        ({"one": 2}, False),
        ({"root": -1.5}, False),
        ({"root": 1e-7}, False),
    ],
)
def test_only_a_gelu_is_restated(order, changes, is_restated):
    model, want = written_out(order, **changes)
    got, (key,) = shaders_run(simulated(model, DEVICES["tgl"]), FEEDS)
    assert_close(got, want, rtol=1e-5, atol=2e-6)
    assert ("binary_add" not in key) == is_restated


@pytest.mark.parametrize("curve", ["Erf", "Tanh"])
def test_on_a_driver(config, curve):
    model, want = written_out("halved last", curve)
    assert_close(open_session(model, **config).run(None, FEEDS)[0], want, rtol=1e-5, atol=2e-6)
