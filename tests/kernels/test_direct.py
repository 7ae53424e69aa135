"""The kernels that an export for browsers takes for small work, on a simulated device."""

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, expected, floats, model_of, shaders_run
from support.profiles import PROFILES, simulated


def run(nodes, feeds, constants=None):
    model = model_of(nodes, feeds, constants=constants)
    got, keys = shaders_run(simulated(model, PROFILES["export"]), feeds)
    assert_close(got, expected(model, feeds)[0])
    return keys


@pytest.mark.parametrize("sizes", [(37, 43, 30), (2, 8, 3), (8, 6, 132), (70, 1, 7)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_with_ragged_edges(sizes, transposed):
    rows, depth, columns = sizes
    a, b = floats(rows, depth), floats(depth, columns)
    a, b = (a.T.copy(), b.T.copy()) if transposed else (a, b)
    feeds = {"a": a, "b": b, "c": floats(rows, columns)}
    node = helper.make_node("Gemm", list(feeds), ["y"], transA=transposed, transB=transposed)
    (key,) = run([node], feeds)
    assert "direct" in key or depth == 1


def test_a_padded_convolution_in_groups():
    node = helper.make_node("Conv", ["x", "w", "b"], ["y"], group=2, pads=[1, 2, 1, 0])
    keys = run([node], {"x": floats(2, 12, 7, 5)}, {"w": floats(10, 6, 3, 3), "b": floats(10)})
    assert any("direct" in key for key in keys)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_one_plan_serves_any_number_of_rows(precision):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("MatMul", ["h", "w"], ["y"]),
    ]
    weight = floats(18, 18)
    model = model_of(nodes, {"x": floats(9, 18)}, constants={"w": weight}, shapes={"x": ["n", 18]})
    with simulated(model, PROFILES["export"], precision=precision) as session:
        for rows in (9, 2, 33, 130):
            x = floats(rows, 18)
            (got,) = session.run(None, {"x": x})
            want = x.astype(np.float64) @ weight @ weight
            np.testing.assert_allclose(got, want, atol=0.1 if precision == "f16" else 1e-4)
        assert session.stats.plans_built == 1
