import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, check_op, expected, floats, model_of, open_session

import texelrt


def check_all(config, model, runs):
    with open_session(model, **config) as session:
        for feeds in runs:
            for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
                assert_close(got, want)
        return session.stats


@pytest.mark.parametrize(
    ("x", "k", "attributes"),
    [
        (floats(3, 7, 2).round(), 4, {"axis": 1}),
        (floats(2, 801).round(1), 45, {"largest": 0}),
        (np.array([2**40, -(2**63), 2**40 + 1, 2**63 - 1]), 4, {}),
        (floats(2, 3), 0, {}),
    ],
)
def test_top_k(config, x, k, attributes):
    check_op(config, "TopK", x, [k], fixed=[1], outputs=2, **attributes)


def test_top_k_puts_nan_first_and_keeps_zeros_in_order(config):
    x = np.float32([-0.0, -np.inf, 0.0, np.nan, np.inf, -1])
    order = np.array([3, 4, 0, 2, 5, 1])
    check_op(config, "TopK", x, [6], fixed=[1], outputs=2, want=[x[order], order])


def test_k_and_the_length_may_change():
    runs = [{"x": floats(n), "k": np.array([k])} for n, k in [(40, 3), (55, 7)]]
    node = helper.make_node("TopK", ["x", "k"], ["y", "i"])
    model = model_of([node], runs[0], ("y", "i"), shapes={"x": ["n"]})
    assert check_all({}, model, runs).plans_built == 1
    with pytest.raises(texelrt.TexelError, match="from 0 to 40"):
        check_all({}, model, [runs[0] | {"k": np.array([41])}])


def test_non_zero_follows_the_data(config):
    x = floats(3, 5, 7)
    runs = [{"x": x * keep} for keep in (x > 0, x > 1, np.float32(0), np.float32(1))]
    model = model_of([helper.make_node("NonZero", ["x"], ["y"])], runs[0])
    assert check_all(config, model, runs[:2]).plans_built == 2  # the count, and then the places
    check_all(config, model, runs[2:])


@pytest.mark.parametrize("x", [np.float32(2), np.float32([np.nan, -0.0, 1e-40]), floats(0, 2)])
def test_non_zero_of_odd_inputs(x):
    check_op({}, "NonZero", x, want=[np.array(np.nonzero(np.atleast_1d(x)))])


@pytest.mark.parametrize("attributes", [{}, {"axis": -1}])
def test_compress_with_a_short_condition(attributes):
    check_op({}, "Compress", floats(2, 5), np.array([True, False, True]), **attributes)


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        ((floats(75) * 20).astype(np.int64) << 33, {"sorted": 0}),
        (np.sign(floats(2, 9)), {"axis": 1}),
    ],
)
def test_unique(config, x, attributes):
    check_op(config, "Unique", x, outputs=4, **attributes)
