"""A function of a product's two halves is its epilogue."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node as node
from support.gpu_tools import check, expected, floats, model_of, relative_error, shaders_run
from support.profiles import DEVICES, simulated


def swiglu(width):
    nodes = [
        node("MatMul", ["x", "w"], ["gate"]),
        node("MatMul", ["x", "v"], ["value"]),
        node("Sigmoid", ["gate"], ["opening"]),
        node("Mul", ["gate", "opening"], ["active"]),
        node("Mul", ["active", "value"], ["y"]),
    ]
    return (
        nodes,
        floats(2, 19, 64),
        {"w": floats(64, width) / 8, "v": floats(64, width, seed=1) / 8},
    )


def geglu(width):
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Add", ["product", "b"], ["both"]),
        node("Split", ["both"], ["value", "gate"], axis=-1, num_outputs=2),
        node("Gelu", ["gate"], ["active"]),
        node("Mul", ["value", "active"], ["y"]),
    ]
    return nodes, floats(37, 40), {"w": floats(40, 2 * width) / 6, "b": floats(2 * width)}


def convolved(width):
    nodes = [
        node("Conv", ["x", "w"], ["both"], pads=[1, 1]),
        node("Split", ["both"], ["a", "b"], axis=1, num_outputs=2),
        node("Sub", ["b", "a"], ["difference"]),
        node("Transpose", ["difference"], ["y"], perm=[0, 2, 1]),
    ]
    return nodes, floats(2, 16, 21), {"w": floats(2 * width, 16, 3) / 7}


def built(kind, width, dtype=np.float32):
    nodes, x, constants = kind(width)
    feeds, weights = {"x": x.astype(dtype)}, {k: v.astype(dtype) for k, v in constants.items()}
    return model_of(nodes, feeds, constants=weights), feeds


CASES = {
    "h100": (DEVICES["h100"], np.float16),
    "navi31": (DEVICES["navi31"], np.float16),
    "tgl": (DEVICES["tgl"], np.float32),
    "direct": (replace(DEVICES["browser"], direct_work=2**24), np.float32),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("kind", "width"), [(swiglu, 96), (geglu, 22), (convolved, 24), (geglu, 21)]
)
def test_one_kernel_multiplies_and_gates(name, kind, width):
    device, dtype = CASES[name]
    model, feeds = built(kind, width, dtype)
    is_half = dtype == np.float16
    got, keys = shaders_run(simulated(model, device, precision="f16" if is_half else "f32"), feeds)
    assert relative_error(got, expected(*built(kind, width))[0]) < (2e-3 if is_half else 1e-5)
    assert len(keys) == 1 + (kind is convolved) + width % 2  # a convolution turns its input first


@pytest.mark.parametrize("kind", [swiglu, convolved])
def test_gates_on_a_driver(config, kind):
    check(*built(kind, 24), **config)
