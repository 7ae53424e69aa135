"""Every way of tiling must give the same product, since tuning may choose any of them."""

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import expected, floats, model_of, open_session, relative_error

from texelrt.kernels.attention import Blocking
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.products import Tiling
from texelrt.kernels.sums import Split, Units

pytestmark = pytest.mark.matrix_units

LIMITS = {"f32": 1e-5, "f16": 2e-3}


def run_with(monkeypatch, choose, model, feeds, precision, **flags):
    """Gives the result, and the keys of the shaders."""

    def choices(target, kernel):
        return [choose(Units.best(target.capabilities, kernel.core.halves))]

    monkeypatch.setattr(ComputeTarget, "choices", choices)
    with open_session(model, precision=precision, **flags) as session:
        keys = [kernel.key for kernel in session.profile(feeds).kernels]
        return session.run(None, feeds)[0], keys


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize(
    ("split", "down", "across", "steps", "transposed"),
    [(Split(2, 2), 2, 1, 2, False), (Split(1, 2, 2), 1, 2, 1, True), (Split(2, 1), 1, 3, 1, False)],
)
def test_a_product_with_ragged_edges(
    monkeypatch, precision, split, down, across, steps, transposed
):
    def choose(units):
        m, n, k = units.shape
        return Tiling(
            split.rows * down * m, split.columns * across * n, split.depth * steps * k, split
        )

    a, b = floats(37, 43), floats(43, 30)
    feeds = {
        "a": a.T.copy() if transposed else a,
        "b": b.T.copy() if transposed else b,
        "c": floats(37, 30),
    }
    node = helper.make_node("Gemm", list(feeds), ["y"], transA=transposed, transB=transposed)
    got, keys = run_with(monkeypatch, choose, model_of([node], feeds), feeds, precision)
    assert len(keys) == 1
    assert relative_error(got, a.astype(np.float64) @ b + feeds["c"]) < LIMITS[precision]


def attention_model(feeds):
    nodes = [
        helper.make_node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["q", "kt"], ["dots"]),
        helper.make_node("Mul", ["dots", "scale"], ["scaled"]),
        helper.make_node("Add", ["scaled", "mask"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["p"]),
        helper.make_node("MatMul", ["p", "v"], ["y"]),
    ]
    return model_of(nodes, feeds, constants={"scale": np.float32(0.3)})


@pytest.mark.parametrize(("precision", "disable"), [("f32", "subgroups"), ("f16", "")])
@pytest.mark.parametrize("split", [Split(2, 4), Split(1, 4)])
def test_attention_over_several_tiles_of_keys(monkeypatch, precision, disable, split):
    def choose(units):
        return Blocking(split.rows * units.shape[0], 2 * split.columns * units.shape[1], split)

    mask = np.zeros((2, 1, 1, 150), np.float32)
    mask[0, ..., :140] = -np.inf  # whole tiles with no key
    mask[1] = np.finfo(np.float32).min
    feeds = {
        "q": floats(2, 2, 19, 12),
        "k": floats(2, 2, 150, 12),
        "v": floats(2, 1, 150, 10),
        "mask": mask,
    }
    model = attention_model(feeds)
    got, keys = run_with(monkeypatch, choose, model, feeds, precision, disable=disable)
    assert [key.split("_")[0] for key in keys] == ["attention"]
    assert relative_error(got, expected(model, feeds)[0]) < LIMITS[precision]
