"""Drivers would regroup each of these, as if floats were real numbers."""

import numpy as np
import pytest
from support.gpu_tools import check
from support.written import written

f32 = np.float32
CONSTANTS = {"one": 1, "zero": 0, "e": 1e-8, "k": 12582912, "j": 1.4427, "big": 1e30}
CONSTANTS |= {"low": np.finfo(f32).min}
SPECIAL = [np.nan, np.inf, -np.inf, 2]
CASES = {
    "range": (
        "hi = ReduceMax(x) lo = ReduceMin(x) r = Sub(hi, lo) d = Add(r, e) n = Sub(x, lo) "
        "y = Div(n, d)",
        [5, 5, 5, 5],
    ),
    "variance": (
        "m = ReduceMean(x) q = Mul(x, x) v = ReduceMean(q) mm = Mul(m, m) r = Sub(v, mm) "
        "d = Add(r, e) s = Sqrt(d) n = Sub(x, m) y = Div(n, s)",
        [64, 64, 64, 64],
    ),
    "log": ("a = Sub(one, x) b = Add(a, e) y = Log(b)", [1, 0.5, 0]),
    "mask": ("n = Sub(one, x) b = Mul(n, low) c = Mul(b, j) y = Softmax(c)", [1, 1, 0, 1]),
    "rounding": ("a = Add(x, k) y = Sub(a, k)", [1.3, 2.5, -0.7]),
    "absorbed": ("a = Add(x, big) y = Sub(a, big)", [1, -3]),
    "scaled twice": ("a = Mul(x, big) y = Mul(a, big)", [1e-30, 0]),
    "nan by difference": ("d = Sub(x, x) y = IsNaN(d)", SPECIAL),
    "nan by product": ("d = Mul(x, zero) y = IsNaN(d)", SPECIAL),
    "nan by quotient": ("d = Div(x, x) y = IsNaN(d)", [*SPECIAL, 0]),
    "nan by equality": ("y = Equal(x, x)", SPECIAL),
}


@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "gl"])
@pytest.mark.parametrize("case", CASES)
def test_arithmetic_keeps_the_models_order(backend, case):
    nodes, x = CASES[case]
    constants = {
        name: f32(value)
        for name, value in CONSTANTS.items()
        if f" {name})" in nodes or f"({name}," in nodes
    }
    feeds = {"x": f32(x)}
    check(written(nodes, feeds, "y", constants), feeds, backend=backend)
