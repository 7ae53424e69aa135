"""Integer arithmetic at the ends of each type, against Python's integers."""

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import check, check_op, model_of

import texelrt


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def wrapped(values, dtype):
    return (np.array(values, object) % 2**64).astype(np.uint64).astype(dtype)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_every_pair(language, dtype):
    limits = np.iinfo(dtype)
    near = [0, 1, 2, 3, 7, 100, limits.bits - 1, limits.bits, 2**32, 5_000_000_000, limits.max]
    values = [x for x in (*near, *(-x for x in near), limits.min) if limits.min <= x <= limits.max]
    shifts = range(limits.bits)
    cases = [
        ("Sub", {}, lambda a, b: a - b),
        ("Mul", {}, lambda a, b: a * b),
        ("Div", {}, truncated),
        ("Mod", {}, lambda a, b: a % b if b else 0),
        ("Mod", {"fmod": 1}, lambda a, b: a - truncated(a, b) * b if b else 0),
        ("Max", {}, max),
        ("BitShift", {"direction": "LEFT"}, lambda a, b: a << b if b in shifts else 0),
        ("BitShift", {"direction": "RIGHT"}, lambda a, b: a >> (b if b in shifts else 64)),
    ]
    nodes = [helper.make_node(op, "ab", [f"y{at}"], **kw) for at, (op, kw, _) in enumerate(cases)]
    want = [wrapped([[f(a, b) for b in values] for a in values], dtype) for *_, f in cases]
    feeds = {"a": np.array(values, dtype)[:, None], "b": np.array(values, dtype)}
    model = model_of(nodes, feeds, [node.output[0] for node in nodes], opset=28)
    check(model, feeds, want, **language)


def test_wide_values_are_compared_whole(language):
    check_op(language, "Equal", [2**32, 5, -(2**40)], [0, 5, 2**40], want=[[False, True, False]])


def test_clip_of_narrow_integers(language):
    check_op(language, "Clip", np.int8([-2, 12]), np.int8(0), np.int8(10), want=[np.int8([0, 10])])


@pytest.mark.parametrize("fixed", [(), (1,)])
def test_powers(language, fixed):
    bases, exponents = [3, -3, 2, -1, 1, 5, 0], [39, 3, -1, -3, -2, 0, 0]
    check_op(language, "Pow", bases, exponents, want=[[3**39, -27, 0, -1, 1, 1, 1]], fixed=fixed)


def test_an_inexact_power_is_refused():
    with pytest.raises(texelrt.TexelError, match="whole power"):
        check_op({}, "Pow", [4, 9], np.float32([2, 0.5]))
