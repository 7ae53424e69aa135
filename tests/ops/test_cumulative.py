import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, check_op, floats, model_of, open_session


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
@pytest.mark.parametrize("shape", [(2, 5, 3), (1, 131, 2)])
def test_sums(config, shape, exclusive, reverse):
    check_op(config, "CumSum", floats(*shape), -2, fixed=[1], exclusive=exclusive, reverse=reverse)


def test_a_long_sum_is_exact_at_any_length():
    node, first = helper.make_node("CumSum", ["x", "axis"], ["y"]), {"x": np.arange(3)}
    model = model_of([node], first, constants={"axis": 0}, shapes={"x": ["n"]})
    with open_session(model) as session:
        for length in (2001, 16384, 1025):
            x = np.arange(length) * 2**20 - 7
            assert_close(session.run(None, {"x": x})[0], np.cumsum(x))
        assert session.stats.plans_built == 1


def test_halves_are_summed_as_floats():
    want = np.arange(1, 4097).astype(np.float16)
    check_op({}, "CumSum", np.ones(4096, np.float16), 0, fixed=[1], want=[want])


def test_products():
    x = 1 + floats(70) / 9
    want = np.cumprod(x, dtype=np.float64).astype("f")
    check_op({}, "CumProd", x, 0, fixed=[1], want=[want], opset=26)


def test_log_sums_neither_overflow_nor_lose_small_terms(config):
    x = np.concatenate([[-np.inf, -np.inf, 0, -12], 30 * floats(70), [1000, np.inf, 0]]).astype("f")
    want = np.logaddexp.accumulate(x.astype(np.float64)).astype("f")
    check_op(config, "LogCumSumExp", x, want=[want], opset=29)


def test_an_empty_axis():
    check_op({}, "CumSum", floats(2, 0), 1, fixed=[1], want=[floats(2, 0)])


def test_a_short_loop_may_start_from_minus_infinity(config):
    """A driver that writes the loop out must not fold the infinity away."""
    x = np.float32([-200, -100, 100])
    check_op(config, "LogCumSumExp", x, want=[x], opset=29)
