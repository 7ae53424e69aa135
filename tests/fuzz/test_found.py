"""Faults that random graphs found, each in its smallest form."""

import numpy as np
import pytest
from gpu_tools import floats, model_of
from onnx.helper import make_node
from profiles import PROFILES, simulated

import texelrt
from fuzz.trials import assert_alike, expected


def agrees(nodes, feeds, constants=None, profile="webgpu"):
    model = model_of(nodes, feeds, constants=constants)
    with simulated(model, PROFILES[profile]) as session:
        assert_alike(session.run(None, feeds), expected(model, feeds), 1e-5)


def test_a_value_first_met_inside_a_loop_is_used_after_it():
    nodes = [
        make_node("Add", ["x", "row"], ["terms"]),
        make_node("ReduceSum", ["terms", "axes"], ["total"]),
        make_node("Mul", ["total", "row"], ["y"]),
    ]
    agrees(nodes, {"x": floats(3, 17), "row": floats(3, 1)}, {"axes": np.array([1])})


def test_a_sequence_where_a_tensor_belongs():
    nodes = [
        make_node("SequenceConstruct", ["x"], ["list"]),
        make_node("ReduceMean", ["list"], ["y"]),
    ]
    feeds = {"x": floats(3)}
    with pytest.raises(texelrt.ModelError, match="ReduceMean 'y'"):
        texelrt.InferenceSession(model_of(nodes, feeds), "host").run(None, feeds)
