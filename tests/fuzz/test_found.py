"""Faults that random graphs found, each in its smallest form."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from support.gpu_tools import check, check_op, expected, floats, model_of, open_session
from support.profiles import PROFILES, simulated

import texelrt
from fuzz.trials import assert_alike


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


def test_halves_overflow_to_infinity_on_a_device_that_does_not_promise_it():
    x = np.float32([np.inf, -np.inf, np.nan, 1e30, 65519, 65520, -70000, 1])
    model = model_of([make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT16)], {"x": x})
    with simulated(model, PROFILES["webgpu"], precision="f16") as session:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected(model, {"x": x})[0])


@pytest.mark.parametrize("backend", ["vulkan", "gl"])
def test_masked_scores_that_are_stored_keep_their_range_with_halves(backend):
    """Two nodes read the scores, so they cannot be fused away."""
    nodes = [
        make_node("MatMul", ["q", "k"], ["scores"]),
        make_node("Add", ["scores", "mask"], ["masked"]),
        make_node("Softmax", ["masked"], ["y"]),
        make_node("Softmax", ["masked"], ["z"], axis=0),
    ]
    feeds = {"q": floats(4, 8), "k": floats(8, 8), "mask": np.zeros((4, 8), np.float32)}
    feeds["mask"][2] = np.finfo(np.float32).min
    model = model_of(nodes, feeds, ["y", "z"])
    with open_session(model, backend=backend, precision="f16") as session:
        assert_alike(session.run(None, feeds), expected(model, feeds), 2e-3)


@pytest.mark.parametrize("length", [32, 33])
def test_a_reduction_that_needs_another_computes_it_once(config, length):
    """Once for each term would be more passes than a software driver allows."""
    check_op(config, "ReduceLogSumExp", floats(132, length))


def test_the_odd_corner_of_a_padded_window(config):
    """NVIDIA's GL compiler lost it in a chain of `&&` and `||`."""
    feeds = {"x": floats(5, 1, 70), "w": floats(1, 1, 3)}
    node = make_node("Conv", ["x", "w"], ["y"], pads=[2, 1])
    check(model_of([node], feeds, shapes={"x": ["n", 1, "length"]}), feeds, **config)


@pytest.mark.parametrize("op_type", ["Sigmoid", "Softmax", "Exp", "Softplus"])
def test_nan_survives_a_built_in_that_drops_it(op_type):
    agrees([make_node(op_type, ["x"], ["y"])], {"x": np.float32([[1, np.nan], [1, 2]])})
