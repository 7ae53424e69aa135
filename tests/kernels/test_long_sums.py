"""Large windows, norms of large planes and long sums, which each have a schedule of their own."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper
from support.gpu_tools import floats, model_of, open_session, relative_error, shaders_run
from support.profiles import DEVICES, lowered, simulated

node = helper.make_node


@pytest.mark.parametrize(
    ("width", "stride", "registers"), [(56, 1, 255), (48, 2, 255), (50, 1, 64)]
)
def test_a_large_depthwise_window_takes_several_pixels(width, stride, registers):
    feeds, w = {"x": floats(1, 32, 30, width)}, floats(32, 1, 7, 7)
    nodes = [
        node("Conv", ["x", "w"], ["h"], group=32, pads=[3] * 4, strides=[stride] * 2),
        node("Transpose", ["h"], ["y"], perm=[0, 2, 3, 1]),
    ]
    model = model_of(nodes, feeds, constants={"w": w})
    got, keys = shaders_run(lowered(model, {"parallelism": 1, "registers": registers}), feeds)
    padded = np.pad(feeds["x"].astype(np.float64), [(0, 0), (0, 0), (3, 3), (3, 3)])
    windows = sliding_window_view(padded, (7, 7), (2, 3))[:, :, ::stride, ::stride]
    assert not any("_rows_" in key for key in keys)
    assert relative_error(got, np.einsum("nchwij,cij->nhwc", windows, w[:, 0])) < 1e-6


def normalized(x, groups):
    grouped = x.astype(np.float64).reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(2, keepdims=True)
    return (centred / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)).reshape(x.shape)


@pytest.mark.parametrize("backend", ["vulkan", "gl"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_norm_of_large_planes_keeps_its_digits(backend, offset):
    x, scale, bias = floats(2, 12, 19, 21) + offset, floats(12), floats(12)
    x[:, :, 0, 0] += 300  # the first value is far from typical
    nodes = [node("GroupNormalization", ["x", "s", "b"], ["y"], num_groups=3)]
    model = model_of(nodes, {"x": x}, constants={"s": scale, "b": bias}, opset=21)
    with open_session(model, backend=backend) as session:
        (got,) = session.run(None, {"x": x})
    assert relative_error(got, normalized(x, 3) * scale[:, None, None] + bias[:, None, None]) < 1e-5


@pytest.mark.parametrize(("precision", "limit"), [("f32", 1e-5), ("f16", 2e-3)])
def test_an_exported_group_norm_keeps_the_layout_of_its_convolution(precision, limit):
    feeds, w = {"x": floats(2, 8, 17, 20)}, floats(16, 8, 1, 1)
    constants = {"w": w, "s": floats(4), "b": floats(4)}
    constants |= {"grouped": np.array([0, 4, -1]), "whole": np.array([2, 16, 17, 20])}
    nodes = [
        node("Conv", ["x", "w"], ["h"]),
        node("Reshape", ["h", "grouped"], ["g"]),
        node("InstanceNormalization", ["g", "s", "b"], ["n"]),
        node("Reshape", ["n", "whole"], ["m"]),
        node("Relu", ["m"], ["y"]),
    ]
    model = model_of(nodes, feeds, constants=constants)
    got, keys = shaders_run(simulated(model, DEVICES["h100"], precision=precision), feeds)
    scale, bias = (constants[name].repeat(4)[:, None, None] for name in "sb")
    want = normalized(np.einsum("nchw,oc->nohw", feeds["x"], w[..., 0, 0]), 4) * scale + bias
    assert ["norm" in key for key in keys].count(True) == 4
    assert relative_error(got, np.maximum(want, 0)) < limit


@pytest.mark.parametrize("rows", [1, 20])
def test_few_results_share_a_long_sum(rows):
    feeds = {"a": floats(rows, 9000), "b": floats(9000, 12)}
    model = model_of([node("MatMul", ["a", "b"], ["y"])], feeds)
    got, keys = shaders_run(simulated(model, DEVICES["navi21"]), feeds)
    assert len(keys) == 2
    assert relative_error(got, feeds["a"].astype(np.float64) @ feeds["b"]) < 1e-5
