"""Reductions, and the norms that are built on them."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import check, check_op, floats, model_of, open_session

INF, NAN, LOWEST = np.inf, np.nan, np.finfo(np.float32).min
node = helper.make_node


@pytest.mark.parametrize(("shape", "axes"), [((300_001,), [0]), ((131, 3, 257), [0, 2])])
def test_long_reductions(config, shape, axes):
    x = np.round(floats(*shape) * 8)  # whole numbers, whose sum is exact in any order
    nodes = [node(op, ["x", "axes"], [op], keepdims=0) for op in ("ReduceSum", "ReduceMax")]
    model = model_of(nodes, {"x": x}, ["ReduceSum", "ReduceMax"], {"axes": axes})
    stats = check(model, {"x": x}, [x.sum(tuple(axes)), x.max(tuple(axes))], **config)
    assert stats.dispatches >= 4


def test_long_reductions_of_any_length_share_a_plan(config):
    nodes = [node("ReduceSum", "x", "y"), node("ArgMax", "x", "i", select_last_index=1)]
    model = model_of(nodes, {"x": floats(1)}, "yi", shapes={"x": ["n"]})
    with open_session(model, **config) as session:
        for length in (70_001, 81_920, 99_999):
            total, last = session.run(None, {"x": np.ones(length, np.float32)})
            assert (total.item(), last.item()) == (length, length - 1)
        assert session.stats.plans_built == 1


def test_extremes_pass_nan_on(config):
    x = floats(4, 70)
    x[0, 0] = x[1, 69] = x[2, 33] = NAN
    nodes = [node(op, ["x", "axes"], [op]) for op in ("ReduceMax", "ReduceMin")]
    model = model_of(nodes, {"x": x}, ["ReduceMax", "ReduceMin"], {"axes": [1]})
    check(model, {"x": x}, [x.max(1, keepdims=True), x.min(1, keepdims=True)], **config)


@pytest.mark.parametrize(
    "x",
    [
        np.float32([[-0.0, 0, -1], [-INF, -INF, -INF], [1, NAN, INF], [-3, -2, -2]]),
        np.int8([[-128, 127, 127], [-1, -1, -2]]),
        np.array([[2**40, 2**40 + 1, -(2**41)], [1, 2**32, 0]]),
    ],
    ids=lambda x: x.dtype.name,
)
def test_positions(config, x):
    nodes = [node(op, "x", [op], axis=1, keepdims=0) for op in ("ArgMax", "ArgMin")]
    model = model_of(nodes, {"x": x}, ["ArgMax", "ArgMin"])
    check(model, {"x": x}, [x.argmax(1), x.argmin(1)], **config)


def test_masks_in_softmax(config):
    x = np.float32([[LOWEST, LOWEST, -INF], [0, -INF, 0]])
    want = np.float32([[0.5, 0.5, 0], [0.5, 0, 0.5]])
    check_op(config, "Softmax", x, want=[want])
    with np.errstate(divide="ignore"):
        check_op(config, "LogSoftmax", x, want=[np.log(want)])


def test_log_sum_exp_at_the_edges(config):
    x = np.float32([[1000, 1000], [-INF, -INF], [INF, 1], [-INF, 2]])
    want = np.float32([[1000 + np.log(2)], [-INF], [INF], [2]])
    check_op(config, "ReduceLogSumExp", x, [1], fixed=[1], want=[want])


def test_a_spelled_out_norm_of_halves_does_not_overflow(config):
    nodes = [
        node("ReduceMean", "x", "m"),
        node("Sub", "xm", "c"),
        node("Pow", ["c", "two"], "s"),
        node("ReduceMean", "s", "v"),
        node("Sqrt", "v", "d"),
        node("Div", "cd", "y"),
    ]
    feeds = {"x": np.float16([800, -800, 0, 0])}
    model = model_of(nodes, feeds, constants={"two": np.float16(2)})
    check(model, feeds, [np.float16([2**0.5, -(2**0.5), 0, 0])], **config)


def test_the_mean_of_integers_does_not_overflow(config):
    x = np.int32([[2**31 - 1, 2**31 - 3], [-3, -4]])
    check_op(config, "ReduceMean", x, [1], fixed=[1], want=[np.int32([[2**31 - 2], [-3]])])


def test_a_large_instance_norm(config):
    check_op(config, "InstanceNormalization", floats(1, 2, 150, 130) + 9, floats(2), floats(2))


def test_older_forms():
    x = floats(2, 4, 3)
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        check_op({}, op, x, opset=11)
    check_op({}, "GroupNormalization", x, floats(2), floats(2), num_groups=2, opset=18)
    each = abs(floats(4, 3))
    check_op({}, "BatchNormalization", x, each, each, each, each, spatial=0, opset=7)


def test_determinants(config):
    x = floats(3, 4, 4)
    x[0, 0, 0] = x[1, :, 1] = 0
    check_op(config, "Det", x, want=[np.linalg.det(x.astype(np.float64)).astype(np.float32)])


def test_a_long_softmax_in_bfloat16_attention_sums_to_one():
    q, k, v = (np.ones((1, 1, length, 2), ml_dtypes.bfloat16) for length in (1, 1024, 1024))
    check_op({}, "Attention", q, k, v, want=[q], opset=23)


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 4)])
def test_a_reduction_of_constants_is_folded_along_its_own_axis(shape):
    nodes = [node("ReduceSum", ["c", "axes"], "s", keepdims=0), node("Add", "xs", "y")]
    feeds = {"x": floats(*shape[:-1])}
    check(model_of(nodes, feeds, constants={"c": floats(*shape), "axes": [-1]}), feeds)


@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "gl", "host"])
def test_the_mean_of_nothing(backend):
    config = {"backend": backend, "strict": backend != "host"}
    check_op(config, "ReduceMean", floats(2, 0), np.int64([1]), fixed=[1])
