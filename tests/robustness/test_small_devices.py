"""Plans for devices with few bindings, small bindings and short patience."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import assert_close, check, expected, floats, model_of, open_session
from support.profiles import PROFILES, lowered, simulated

import texelrt
from texelrt.kernels import context
from texelrt.ops.table import OPS, Op
from texelrt.plan import work
from texelrt.plan.outlining import LONGEST_EMULATED
from texelrt.primitives import expr as ex
from texelrt.primitives.tensor import tensor

CRAMPED = PROFILES["cramped"]  # four bindings of 1024 floats


def agrees(session, model, *runs):
    with session:
        for feeds in runs:
            for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
                assert_close(got, want, atol=1e-4)
        return session.stats


def case(op_type, feeds, constants=None, **attributes):
    node = make_node(op_type, [*feeds, *(constants or {})], ["y"], **attributes)
    return model_of([node], feeds, constants=constants), feeds


def embedding(rows, channels):
    """A table that is looked up and then multiplied with, as a language model's is."""
    nodes = [
        make_node("Gather", ["table", "ids"], ["h"]),
        make_node("Transpose", ["table"], ["turned"]),
        make_node("MatMul", ["h", "turned"], ["y"]),
    ]
    runs = [{"ids": np.linspace(-1, rows - 1, n).astype(np.int64)[None]} for n in (5, 1, 3, 40)]
    table = np.random.default_rng(0).random((rows, channels), np.float32) / channels
    return model_of(nodes, runs[0], ["h", "y"], {"table": table}, shapes={"ids": [1, "n"]}), runs


def scatter(shape, count, reduction):
    feeds = {"x": floats(*shape), "at": np.arange(count)[:, None] * 7 % shape[0]}
    return case("ScatterND", feeds | {"new": floats(count, *shape[1:])}, reduction=reduction)


OVERSIZE = {
    "map": lambda: case("Add", {"a": floats(3, 50, 31), "b": floats(50, 1)}),
    "cut differently": lambda: case("Add", {"a": floats(2, 3000), "b": floats(3000)}),
    "transpose": lambda: case("Transpose", {"x": floats(70, 80)}),
    "reshape": lambda: case("Reshape", {"x": floats(7, 700)}, {"to": np.array([49, 100])}),
    "expand": lambda: case("Expand", {"x": floats(9)}, {"to": np.array([600, 9])}),
    "sum of all": lambda: case("ReduceSum", {"x": floats(90, 90)}),
    "sum across": lambda: case("ReduceSum", {"x": floats(90, 90)}, {"axes": np.array([0])}),
    "softmax": lambda: case("Softmax", {"x": floats(5000)}),
    "product": lambda: case("MatMul", {"a": floats(60, 70), "b": floats(70, 60)}),
    "deep product": lambda: case("MatMul", {"a": floats(2, 2000), "b": floats(2000, 3)}),
    "conv": lambda: case("Conv", {"x": floats(1, 4, 30, 30)}, {"w": floats(5, 4, 3, 3)}),
    "gather": lambda: case("Gather", {"x": floats(900, 7), "at": np.arange(-900, 900, 7)}),
    "search": lambda: case("NonZero", {"x": floats(60, 90) > 1}),
    "scatter": lambda: scatter((700, 8), 300, "none"),
    "scatter that adds": lambda: scatter((2400,), 200, "add"),
    "scatter of many": lambda: scatter((50, 24), 70, "add"),
    "int64": lambda: case("Neg", {"x": np.arange(2000) * 2**33}),
}


@pytest.mark.parametrize("name", OVERSIZE)
def test_tensors_larger_than_a_binding(name):
    model, feeds = OVERSIZE[name]()
    assert agrees(simulated(model, CRAMPED), model, feeds).dispatches > 1


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_table_in_pieces(precision):
    model, runs = embedding(700, 8)
    profile = replace(CRAMPED, half_storage=True)
    with simulated(model, profile, precision=precision) as session:
        for feeds in runs:
            for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
                assert_close(got, want, rtol=1e-4 if precision == "f32" else 3e-3)
        with pytest.raises(texelrt.InputError, match="out of range"):
            session.run(None, {"ids": np.array([[700]])})


def test_pieces_on_each_back_end(config):
    model, runs = embedding(300, 8)
    feeds = {"ids": runs[3]["ids"][:, ::5]}  # the table and the result are two pieces each
    agrees(lowered(model, {"binding_bytes": 8192}, **config), model, feeds)


def test_a_weight_beyond_what_vulkan_promises():
    model, runs = embedding(50257, 768)
    agrees(open_session(model), model, runs[1])


def test_a_growing_shape_moves_to_pieces_and_back():
    runs = [{"x": floats(n, 16)} for n in (4, 64, 65, 300, 290, 5)]
    model = model_of([make_node("Softmax", ["x"], ["y"])], runs[0], shapes={"x": ["n", 16]})
    agrees(simulated(model, CRAMPED), model, *runs)


def test_too_many_pieces_are_refused():
    model, feeds = case("Expand", {"x": floats(1)}, {"to": np.array([2**30])})
    with pytest.raises(texelrt.UnsupportedError, match="pieces"):
        simulated(model, CRAMPED).run(None, feeds)


def test_a_kernel_with_more_tensors_than_bindings():
    feeds = {name: floats(2, 3, 4, seed=1) for name in "x"}
    feeds |= {name: np.abs(floats(3, seed=at)) for at, name in enumerate("sbmv")}
    model, _ = case("BatchNormalization", feeds)
    assert agrees(simulated(model, PROFILES["least"]), model, feeds).dispatches > 1


def test_more_workgroups_than_one_axis_holds(monkeypatch):
    monkeypatch.setattr(context, "_MAX_GROUPS", 3)
    for model, feeds in (
        case("Relu", {"x": floats(3500)}),
        case("Transpose", {"x": floats(29, 31)}),
        case("Softmax", {"x": floats(7, 2000)}),
        case("MatMul", {"a": floats(7, 9, 8), "b": floats(7, 8, 9)}),
    ):
        agrees(simulated(model, PROFILES["least"]), model, feeds)


def test_more_than_65535_workgroups_on_a_driver():
    x = np.arange(2901 * 2903, dtype=np.int32).reshape(2901, 2903)
    check(*case("Transpose", {"x": x}), want=[x.T])


def test_a_long_dispatch_is_cut(monkeypatch):
    monkeypatch.setattr(work, "DISPATCH_WORK", 20_000)
    model, feeds = case("MatMul", {"a": floats(96, 128), "b": floats(128, 32)})
    assert agrees(simulated(model, PROFILES["least"]), model, feeds).dispatches > 2


@pytest.mark.parametrize("op_type", ["ReduceSum", "MatMul"])
def test_sums_longer_than_a_software_driver_loops(config, op_type):
    length = 1_100_003
    x = np.ones((2, length), np.float32)
    others = {"axes": np.array([1])} if op_type == "ReduceSum" else {"w": x.T.copy()}
    want = np.full((2, 1 if op_type == "ReduceSum" else 2), length, np.float32)
    check(*case(op_type, {"x": x}, others), want=[want], **config)


def test_a_long_sum_has_one_plan_for_many_lengths():
    runs = [{"x": floats(LONGEST_EMULATED + n)} for n in (1, 5000, 9000)]
    model = model_of([make_node("ReduceMean", ["x"], ["y"])], runs[0], shapes={"x": ["n"]})
    profile = replace(PROFILES["least"], emulated=True)
    stats = agrees(simulated(model, profile), model, *runs)
    assert (stats.plans_built, stats.dispatches) == (1, 2)


def as_op(monkeypatch, element):
    """Makes Neg stand for a map of `element(x[i])`, and gives a model of it."""

    def lower(call, x):
        return tensor(x.shape, x.dtype, lambda i: element(x[i]))

    monkeypatch.setitem(OPS, ("", "Neg"), Op(lower, "looping"))
    return case("Neg", {"x": np.zeros(2, np.int32)})[0]


def on_a_software_driver(model, **options):
    return lowered(model, {"emulated": True}, **options)


def test_a_loop_longer_than_a_software_driver_allows_runs_in_turns(monkeypatch, config):
    def step(i, total):
        return total * 3 ^ i

    model = as_op(monkeypatch, lambda count: ex.fold(70_000, count, step, count))
    counts, want = [69_999, 5], []
    for count in counts:
        want.append(functools.reduce(lambda t, i: step(i, t) % 2**32, range(count), count))
    with on_a_software_driver(model, **config) as session:
        (got,) = session.run(None, {"x": np.array(counts, np.int32)})
    assert got.view(np.uint32).tolist() == want


def test_loops_that_cannot_be_shortened_are_refused(monkeypatch):
    def nested(x):
        return ex.fold(301, x, lambda i, y: ex.reduce("max", [301], lambda j: y * i ^ j))

    feeds = {"x": np.array([2**19, 1], np.int32)}
    with pytest.raises(texelrt.UnsupportedError, match="software driver"):
        on_a_software_driver(as_op(monkeypatch, nested)).run(None, feeds)
    model = as_op(monkeypatch, lambda count: ex.fold(2**20, count, lambda i, x: x ^ i, count))
    with pytest.raises(texelrt.InputError, match="software driver"):
        on_a_software_driver(model).run(None, feeds)
