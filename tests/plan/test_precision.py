"""Under precision="f16", what needs 32 bits keeps them, and an overflow is never silent."""

import warnings

import numpy as np
import pytest
from support.gpu_tools import assert_close, expected, floats, open_session, relative_error
from support.profiles import PROFILES, simulated
from support.written import written

f32 = np.float32


@pytest.fixture(params=["vulkan", "webgpu", "gl", "matrix units"])
def halves(request):
    """Opens a model under f16."""
    if request.param == "matrix units":
        return lambda model: simulated(model, PROFILES["matrix32"], precision="f16")
    return lambda model: open_session(model, backend=request.param, precision="f16")


def assert_right(opener, model, feeds, tolerance=1e-2):
    with opener(model) as session, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*too large for f16")
        for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
            assert_close(got, want, tolerance, tolerance)


@pytest.mark.parametrize(
    "norm",
    [
        "y = InstanceNormalization(c, g, b)",
        "y = GroupNormalization<num_groups = 2>(c, g, b)",
        "q = Mul(c, c) m = ReduceMean(q) r = Sqrt(m) y = Div(c, r)",
    ],
)
def test_the_squares_of_a_long_norm_stay_wide(halves, norm):
    feeds = {"x": 100 * floats(1, 4, 132, 132)}
    weights = {"w": np.eye(4, dtype=f32).reshape(4, 4, 1, 1), "g": np.ones(4, f32)}
    weights["b"] = np.zeros(4, f32)
    assert_right(halves, written(f"c = Conv(x, w) {norm}", feeds, "y", weights), feeds)


@pytest.mark.parametrize("first", [2000, 70000])
def test_angles_from_a_product_are_not_rounded(halves, first):
    inverse = (1 / 10000 ** (np.arange(0, 32, 2) / 32)).astype(f32)[None, :, None]
    nodes = """u = Unsqueeze(p, one) at = Cast<to = 1>(u) f = MatMul(inverse, at)
        t = Transpose<perm = [0, 2, 1]>(f) e = Concat<axis = -1>(t, t) y = Cos(e) z = Sin(e)"""
    feeds = {"p": np.arange(first, first + 8)[None]}
    model = written(nodes, feeds, "y z", {"one": np.int64([1]), "inverse": inverse}, free=True)
    assert_right(halves, model, feeds)


def test_an_index_from_a_product_is_not_rounded(halves):
    feeds = {"x": f32([[4097, 1], [2049, 2]])}
    weights = {"w": f32([[1, 0], [1, 1]]), "table": np.arange(5000, dtype=f32) % 7}
    nodes = "p = MatMul(x, w) at = Cast<to = 7>(p) y = Gather(table, at)"
    assert_right(halves, written(nodes, feeds, "y", weights), feeds)


def test_outputs_of_merged_products_stay_wide(halves):
    feeds = {"x": np.full((2, 4), 300, f32)}
    weights = {"a": np.full((4, 4), 100, f32), "b": np.ones((4, 4), f32)}
    model = written("y = MatMul(x, a) z = MatMul(x, b)", feeds, "y z", weights)
    assert_right(halves, model, feeds, 1e-3)


@pytest.mark.parametrize(
    ("op", "shape", "weight"), [("MatMul", (2, 8), (8, 4)), ("Conv", (1, 2, 3, 3), (2, 2, 2, 2))]
)
@pytest.mark.parametrize(("given", "stored"), [(1e5, 0.01), (0.01, 1e5), (1e4, 1e-9)])
def test_factors_beyond_a_halfs_range(halves, op, shape, weight, given, stored):
    feeds = {"x": np.full(shape, given, f32)}
    weights = {"w": np.full(weight, stored, f32), "k": f32(1 / (given * stored))}
    assert_right(halves, written(f"p = {op}(x, w) y = Mul(p, k)", feeds, "y", weights), feeds)


def two_layers():
    feeds = {"x": floats(8, 16)}
    weights = {"a": floats(16, 16, seed=1), "b": floats(16, 16, seed=2)}
    model = written("h = MatMul(x, a) r = Relu(h) y = MatMul(r, b)", feeds, "y", weights, free=True)
    model.graph.node[0].name = "hidden"
    return model, feeds["x"]


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
def test_an_overflow_warns_once_and_the_answer_is_right(backend):
    model, x = two_layers()
    with open_session(model, backend=backend, precision="f16") as session:

        def error(x):
            return relative_error(session.run(None, {"x": x})[0], expected(model, {"x": x})[0])

        with warnings.catch_warnings(action="error"):
            assert 1e-5 < error(x) < 2e-3  # so halves are in use
        with pytest.warns(UserWarning, match="'hidden'.* too large for f16") as said:
            assert error(x * 15000) < 2e-3
        assert len(said) == 1
        with warnings.catch_warnings(action="error"):
            assert max(error(x * 15000), error(x[:5] * 15000), error(x)) < 2e-3


def test_an_infinite_input_is_no_overflow():
    model, x = two_layers()
    x[0, 0] = np.inf
    with open_session(model, precision="f16") as session, warnings.catch_warnings(action="error"):
        got = session.run(None, {"x": x})[0]
    assert relative_error(got[1:], expected(model, {"x": x})[0][1:]) < 2e-3


def test_check_and_profile_see_only_the_plan_that_holds():
    model, x = two_layers()
    with open_session(model, precision="f16") as session, pytest.warns(match="too large for f16"):
        assert session.check({"x": x * 15000}).ok
    with open_session(model, precision="f16") as session, pytest.warns(match="too large for f16"):
        assert len(session.profile({"x": x * 15000}).kernels) == 2


def test_an_overflow_in_a_loops_body(halves):
    feeds = {"x": 50 * np.abs(floats(4, 4))}
    nodes = """y = Loop<body = step (int64 i, bool c, float[4, 4] s) => (bool d, float[4, 4] t) {
        d = Identity(c) h = MatMul(s, w) t = MatMul(h, w) }>(n, , x)"""
    weights = {"n": np.int64(40), "w": np.full((4, 4), 0.3125, f32)}
    assert_right(halves, written(nodes, feeds, "y", weights), feeds)
