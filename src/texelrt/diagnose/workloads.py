"""A few one-kernel models that show a device's speed, with their answers in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from texelrt.primitives.types import Array


@dataclass(frozen=True)
class Workload:
    name: str
    model: onnx.ModelProto
    feeds: dict[str, Array]
    answer: Array
    work: int  # operations, or bytes; 0 where only the latency counts
    unit: str = "GFLOP/s"


def workloads(small: bool) -> Iterator[Workload]:
    """`small` suits a CPU."""
    scale = 1 if small else 4
    yield _product(256 * scale)
    yield _convolution(32 * scale, 16 * scale)
    yield _attention(128 * scale)
    yield _softmax(512 * scale)
    x = _normal(1024)
    yield Workload("round trip", _model("Relu", x), _fed(x), np.maximum(x, 0), 0)


def _product(n: int) -> Workload:
    x, w = _normal(2, n, n)
    return Workload(f"product {n}x{n}x{n}", _model("MatMul", x, w), _fed(x), x @ w, 2 * n**3)


def _convolution(channels: int, edge: int) -> Workload:
    x, w = _normal(1, channels, edge + 2, edge + 2), _normal(channels, channels, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    y = np.einsum("nchwij,ocij->nohw", windows, w, optimize=True)
    name = f"convolution {channels}x{edge}x{edge}"
    return Workload(name, _model("Conv", x, w), _fed(x), y, 2 * w.size * edge**2)


def _attention(tokens: int) -> Workload:
    q, k, v = _normal(3, 1, 8, tokens, 64)
    y = _shares(q @ k.swapaxes(2, 3) / 8) @ v
    model = _model("Attention", q, k, v)
    return Workload(f"attention 8x{tokens}x64", model, _fed(q), y, 4 * q.size * tokens)


def _softmax(n: int) -> Workload:
    x = _normal(n, n)
    return Workload(
        f"softmax {n}x{n}", _model("Softmax", x), _fed(x), _shares(x), 8 * n * n, "GB/s"
    )


def _shares(x: Array) -> Array:
    powers = np.exp(x)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(np.float64)


def _fed(x: Array) -> dict[str, Array]:
    return {"x": x.astype(np.float32)}


def _model(op_type: str, x: Array, *weights: Array) -> onnx.ModelProto:
    constants = [
        onnx.numpy_helper.from_array(weight.astype(np.float32), f"w{at}")
        for at, weight in enumerate(weights)
    ]
    node = helper.make_node(op_type, ["x", *(constant.name for constant in constants)], ["y"])
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)]
    graph = helper.make_graph([node], op_type, inputs, [onnx.ValueInfoProto(name="y")], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])
