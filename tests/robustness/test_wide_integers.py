"""64-bit integers, which shaders hold as two words, against Python's integers."""

import operator

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from support.gpu_tools import model_of, open_session

EDGES = [0, 1, 2, 3, 2**16, 2**31, 2**32, 2**33, 5_000_000_000, 2**48, 2**62, 2**63]


def operands(dtype):
    rng = np.random.default_rng(0)
    edges = [sign * edge + step for edge in EDGES for sign in (1, -1) for step in (-1, 0, 1)]
    grid = np.array([value % 2**64 for value in edges], np.uint64).astype(dtype)
    drawn = rng.integers(0, 2**64, (2, 4000), np.uint64).astype(dtype)
    drawn >>= rng.integers(0, 64, drawn.shape).astype(dtype)
    a, b = (
        np.concatenate([x.ravel(), y]) for x, y in zip(np.meshgrid(grid, grid), drawn, strict=True)
    )
    return {"a": a, "b": np.where(b == 0, 7, b).astype(dtype)}


def toward_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


OPS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": toward_zero,
    "Mod": operator.mod,
    "Equal": operator.eq,
    "GreaterOrEqual": operator.ge,
}


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_arithmetic(config, dtype):
    feeds = operands(dtype)
    nodes = [make_node(name, ["a", "b"], [name]) for name in OPS]
    nodes.append(make_node("Cast", ["a"], ["float"], to=TensorProto.FLOAT))
    with open_session(model_of(nodes, feeds, [*OPS, "float"]), **config) as session:
        *results, as_float = session.run(None, feeds)
    for (name, function), got in zip(OPS.items(), results, strict=True):
        want = [value % 2**64 for value in map(function, *(x.tolist() for x in feeds.values()))]
        np.testing.assert_array_equal(got.astype(np.uint64), np.array(want, np.uint64), name)
    np.testing.assert_allclose(as_float, feeds["a"].astype(np.float64), rtol=2**-22)
