"""Concatenations, as image networks have them, need no kernel of their own."""

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import expected, floats, model_of, open_session, relative_error, shaders_run
from support.profiles import DEVICES, simulated


class Network:
    def __init__(self):
        self.nodes, self.constants, self.channels = [], {}, {"x": 8}

    def op(self, op_type, *inputs, channels=None, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        self.channels |= dict.fromkeys(names, channels or self.channels[inputs[0]] // outputs)
        return names if outputs > 1 else names[0]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def conv(self, x, channels):
        weights = floats(channels, self.channels[x], 1, 1, seed=len(self.nodes))
        scaled = self.constant(weights / np.float32(self.channels[x] ** 0.5))
        return self.op("Tanh", self.op("Conv", x, scaled, channels=channels))

    def pool(self, x):
        return self.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)

    def concat(self, *parts, axis=1):
        channels = sum(map(self.channels.get, parts)) if axis == 1 else None
        return self.op("Concat", *parts, channels=channels, axis=axis)

    def model(self, *outputs, shapes=None):
        return model_of(self.nodes, FEEDS, outputs, self.constants, shapes=shapes)


FEEDS = {"x": floats(2, 8, 5, 6)}


def inception(n, x):
    return n.concat(n.conv(x, 8), n.conv(n.conv(x, 8), 16), n.conv(x, 8), n.pool(x)), 5


def dense_block(n, x):
    features = [x]
    for _ in range(6):
        features.append(n.conv(n.op("Relu", n.concat(*features)), 8))
    return n.op("Relu", n.concat(*features)), 13


def growing_block(n, x):
    for _ in range(3):
        x = n.concat(x, n.conv(x, 8))
    return x, 3


def split_and_residuals(n, x):
    parts = n.op("Split", x, outputs=2, axis=1, num_outputs=2)
    for _ in range(2):
        parts.append(n.op("Add", parts[-1], n.conv(parts[-1], 8)))
    return n.concat(*parts), 2


def pyramid(n, x):
    return n.concat(x, first := n.pool(x), second := n.pool(first), n.pool(second)), 3


def odd_widths(n, x):
    return n.concat(n.conv(x, 3), n.conv(x, 6), n.conv(x, 7)), 3


def with_the_input(n, x):
    return n.concat(x, "x", n.conv(x, 8)), 2


def twice(n, x):
    y, z = n.conv(x, 8), n.conv(x, 8)
    return n.concat(y, z, y), 3


def along_two_axes(n, x):
    rows = [n.concat(n.conv(x, 8), n.conv(x, 8), axis=2) for _ in range(2)]
    return n.concat(*rows), 5


BLOCKS = [inception, dense_block, growing_block, split_and_residuals, pyramid]
AWKWARD = [odd_widths, with_the_input, twice, along_two_axes]


def around(block, shapes=None):
    n = Network()
    joined, kernels = block(n, n.conv("x", 16))
    return n.model(n.conv(joined, 8), shapes=shapes), kernels


@pytest.mark.parametrize("block", BLOCKS + AWKWARD)
@pytest.mark.parametrize(("name", "precision"), [("h100", "f16"), ("browser", "f32")])
def test_producers_write_the_parts(block, name, precision):
    model, kernels = around(block)
    got, keys = shaders_run(simulated(model, DEVICES[name], precision=precision), FEEDS)
    assert relative_error(got, expected(model, FEEDS)[0]) < {"f16": 3e-3, "f32": 1e-5}[precision]
    assert len(keys) <= kernels + 4  # two convolutions, and two changes of layout


@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "gl"])
@pytest.mark.parametrize("block", [split_and_residuals, growing_block])
def test_a_kernel_reads_one_part_and_writes_another(backend, block):
    model, _ = around(block, {"x": ["batch", 8, "height", "width"]})
    with open_session(model, backend=backend) as session:
        for feeds in FEEDS, {"x": floats(3, 8, 7, 9)}:
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < 1e-5
        assert session.check(FEEDS).ok


def test_a_part_that_outgrows_a_half_widens_the_whole():
    n = Network()
    large = n.op("Mul", n.conv("x", 8), n.constant(np.float32(1e6)))
    model = n.model(
        n.conv(n.op("Softsign", n.concat(large, n.conv("x", 8), n.conv("x", 8), n.conv("x", 8))), 8)
    )
    with open_session(model, precision="f16") as session, pytest.warns(match="too large for f16"):
        (got,) = session.run(None, FEEDS)
    assert relative_error(got, expected(model, FEEDS)[0]) < 5e-3
