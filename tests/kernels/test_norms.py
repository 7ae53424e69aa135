"""Norms, as ops and as exporters write them: their digits, and how many kernels they take."""

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import expected, floats, model_of, open_session, relative_error, shaders_run
from support.graph_tools import parse
from support.profiles import DEVICES, simulated
from support.small_models import encoder, sentences

node = helper.make_node


def normalized(x, groups):
    grouped = x.astype(np.float64).reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(2, keepdims=True)
    return (centred / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)).reshape(x.shape)


@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "gl"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_group_norm_keeps_its_digits(backend, offset):
    scale, bias = floats(12), floats(12, seed=1)
    nodes = [node("GroupNormalization", ["x", "s", "b"], ["y"], num_groups=4)]
    shapes, constants = {"x": ["n", 12, "h", "w"]}, {"s": scale, "b": bias}
    model = model_of(nodes, {"x": floats(1, 12, 1, 1)}, constants=constants, shapes=shapes)
    with open_session(model, backend=backend) as session:
        for batch, *plane in (2, 19, 21), (2, 35, 37), (3, 41, 27), (2, 3, 5):
            x = floats(batch, 12, *plane) + offset
            x[:, :, 0, 0] += 300  # the first value is far from typical
            want = normalized(x, 4) * scale[:, None, None] + bias[:, None, None]
            assert relative_error(session.run(None, {"x": x})[0], want) < 1e-5


@pytest.mark.parametrize(("name", "precision"), [("h100", "f16"), ("tgl", "f32"), ("mali", "f16")])
@pytest.mark.parametrize(("channels", "height", "kernels"), [(40, 45, 1), (12, 9, 1), (16, 53, 3)])
def test_an_exported_group_norm_after_a_convolution(name, precision, channels, height, kernels):
    feeds, w = {"x": floats(2, 8, height, 20)}, floats(channels, 8, 1, 1)
    constants = {"w": w, "s": floats(4), "b": floats(4)}
    constants |= {"grouped": np.array([0, 4, -1]), "whole": np.array([2, channels, height, 20])}
    nodes = [
        node("Conv", ["x", "w"], ["h"]),
        node("Reshape", ["h", "grouped"], ["g"]),
        node("InstanceNormalization", ["g", "s", "b"], ["n"]),
        node("Reshape", ["n", "whole"], ["m"]),
        node("Relu", ["m"], ["r"]),
        node("Conv", ["r", "back"], ["y"]),
    ]
    model = model_of(nodes, feeds, constants=constants | {"back": floats(8, channels, 1, 1)})
    got, keys = shaders_run(simulated(model, DEVICES[name], precision=precision), feeds)
    assert ["norm" in key for key in keys].count(True) == kernels
    assert relative_error(got, expected(model, feeds)[0]) < {"f32": 1e-5, "f16": 2e-3}[precision]


def test_a_written_out_rms_norm_is_one_kernel():
    text = """g (float[n, 96] x) => (float[n, 96] y) {
        squares = Pow (x, two)  mean = ReduceMean <axes = [-1]> (squares)
        padded = Add (mean, small)  root = Sqrt (padded)  inverse = Div (one, root)
        normed = Mul (x, inverse)  y = Mul (gain, normed)
    }"""
    numbers = {"two": np.float32(2), "one": np.float32(1), "small": np.float32(1e-5)}
    model, feeds = parse(text, gain=floats(96), **numbers), {"x": floats(5, 96)}
    got, keys = shaders_run(open_session(model), feeds)
    assert relative_error(got, expected(model, feeds)[0]) < 1e-6
    assert len(keys) == 1


def test_a_short_sentence_needs_no_kernel_for_its_mask():
    model, feeds = encoder(), sentences(2, 8)
    got, keys = shaders_run(simulated(model, DEVICES["navi21"]), feeds)
    assert relative_error(got, expected(model, feeds)[0]) < 1e-5
    assert len(keys) == 7  # two norms, two products, attention, and the two sums of the mean
