"""Each scalar function over the whole range of floats, against float64."""

import math

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import model_of, open_session

INF, NAN, MOST = np.inf, np.nan, np.finfo(np.float32).max
_rng = np.random.default_rng(0)
_SIZES = [
    *(0, 1, 0.5, 1.5, 2.5, 2, 20, 88.7, 88.8, 89.4, 104, 1000, 10000, 2**24 + 2, MOST, INF, NAN),
    *(1 - 2**-24, 1 + 2**-23, np.pi / 4, np.pi / 2, np.pi, 2 * np.pi, 16367173 * 2.0**72),
    *_rng.uniform(0, 1, 100),
    *_rng.uniform(1, 12, 100),
    *2 ** _rng.uniform(-60, 127.9, 400),
]
VALUES = np.array([*_SIZES, *np.negative(_SIZES)], np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softplus(x):
    return np.logaddexp(0, x)


def gelu_tanh(x):
    return x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


CIRCULAR = {
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
}
EXPONENTIAL = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
}
PLAIN = {
    "Sqrt": np.sqrt,
    "Reciprocal": lambda x: 1 / x,
    "Round": np.rint,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sign": np.sign,
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
}
ACTIVATIONS = {
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "Erf": np.vectorize(math.erf),
    "Softplus": softplus,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "HardSigmoid": lambda x: np.clip(x * np.float32(0.2) + 0.5, 0, 1),
}


def run(options, nodes, feeds, constants=None):
    outputs = [node.output[0] for node in nodes]
    with open_session(model_of(nodes, feeds, outputs, constants, opset=29), **options) as session:
        return session.run(None, feeds)


def assert_near(got, want, name, rtol=2e-5, atol=2e-36):
    """A device may flush a subnormal exp(x), which Mish would have multiplied by up to 100."""
    np.testing.assert_allclose(got, want.astype(np.float32), rtol, atol, err_msg=name)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(
    "table", [CIRCULAR, EXPONENTIAL, PLAIN, ACTIVATIONS], ids=lambda table: next(iter(table))
)
def test_every_float(language, table):
    results = run(language, [helper.make_node(op, ["x"], [op]) for op in table], {"x": VALUES})
    for got, (op, function) in zip(results, table.items(), strict=True):
        assert_near(got, function(VALUES.astype(np.float64)), op)


def test_gelu(language):
    nodes = [helper.make_node("Gelu", ["x"], [way], approximate=way) for way in ("none", "tanh")]
    exact, approximate = run(language, nodes, {"x": VALUES})
    x = VALUES.astype(np.float64)
    assert_near(exact, x / 2 * np.vectorize(math.erfc)(-x / np.sqrt(2)), "none", atol=5e-7)
    assert_near(approximate, gelu_tanh(x), "tanh", atol=1e-9)


def test_logarithm_of_subnormals(language):
    x = np.array([1e-45, 3e-42, 1e-38], np.float32)
    (got,) = run(language, [helper.make_node("Log", ["x"], ["y"])], {"x": x})
    assert_near(got, np.log(x.astype(np.float64)), "Log")


def test_every_pair(language):
    sizes = [0, 1e-30, 0.3, 0.5, 1, 1.5, 2, 3, 7, 63, 64, 65, 2000, 1e10, 1e38, MOST, INF, NAN]
    a = np.array([*sizes, *np.negative(sizes)], np.float32)
    table = {
        "Div": np.divide,
        "Pow": np.power,
        "Mod": np.mod,
        "Max": np.maximum,
        "Min": np.minimum,
        "Less": np.less,
        "GreaterOrEqual": np.greater_equal,
        "Equal": np.equal,
    }
    nodes = [helper.make_node(op, ["a", "b"], [op]) for op in table]
    nodes.append(helper.make_node("Mod", ["a", "b"], ["fmod"], fmod=1))
    results = run(language, nodes, {"a": a[:, None], "b": a})
    wide = a.astype(np.float64)
    for got, (op, function) in zip(results, (table | {"fmod": np.fmod}).items(), strict=True):
        assert_near(got, function(wide[:, None], wide), op, rtol=0 if op == "fmod" else 2e-5)


def test_constant_operands(language):
    """These fold to short forms, which must mean what the general ones do."""
    cases = [("Pow", np.power, y) for y in (0, 2, 3, -1, -2, -0.5, 1.5)]
    cases += [("Div", np.divide, y) for y in (0, 8, 3, 0.3, 3e38, INF)]
    nodes = [helper.make_node(op, ["x", f"c{at}"], [f"y{at}"]) for at, (op, *_) in enumerate(cases)]
    constants = {f"c{at}": np.float32(y) for at, (*_, y) in enumerate(cases)}
    results = run(language, nodes, {"x": VALUES}, constants)
    for got, (op, function, y) in zip(results, cases, strict=True):
        assert_near(got, function(VALUES.astype(np.float64), np.float32(y)), f"{op} {y}")


def test_whole_results_are_exact(language):
    divisors = np.arange(1, 200, dtype=np.float32)
    feeds = {
        "a": divisors[:, None] * divisors,
        "b": divisors,
        "x": np.array([-2000, -2, 0, 10], np.float32),
        "y": np.array([2, 3, 0, 7], np.float32),
    }
    nodes = [helper.make_node("Div", "ab", "q"), helper.make_node("Pow", "xy", "p")]
    quotients, powers = run(language, nodes, feeds)
    assert (quotients == divisors[:, None]).all()
    assert powers.tolist() == [4000000, -8, 1, 10**7]
