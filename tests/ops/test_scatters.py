import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import (
    assert_close,
    check,
    check_op,
    expected,
    floats,
    model_of,
    open_session,
)

import texelrt

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def integers(low, high, *shape):
    return np.random.default_rng([high, *shape]).integers(low, high, shape)


@pytest.mark.parametrize("reduction", ["none", *UFUNCS])
def test_rows_with_duplicate_and_negative_indices(config, reduction):
    indices = np.array([[1, -1], [0, 2], [-2, 4], [1, 4], [2, 0]])
    check_op(config, "ScatterND", floats(3, 5, 3), indices, floats(5, 3), reduction=reduction)


@pytest.mark.parametrize(("rows", "count"), [(50, 77), (5001, 1501)])
def test_the_last_update_of_a_row_wins(config, rows, count):
    data, indices, updates = floats(rows, 2), integers(-rows, rows, count, 1), floats(count, 2)
    want = data.copy()
    for (row,), update in zip(indices, updates, strict=True):
        want[row] = update
    check_op(config, "ScatterND", data, indices, updates, want=[want])


def test_rows_with_thousands_of_updates():
    indices = np.repeat([0, 1, 3, 4], [700, 3500, 1, 1100])
    np.random.default_rng(0).shuffle(indices)
    data, updates = integers(0, 9, 6).astype("i"), integers(0, 99, indices.size).astype("i")
    want = data.copy()
    np.add.at(want, indices, updates)
    check_op({}, "ScatterElements", data, indices, updates, want=[want], reduction="add")


def test_sums_follow_the_order_of_the_updates():
    updates, indices = np.float32([1e8, 1, -1e8, 1]), np.zeros((4, 1), np.int64)
    want = [np.float32([1, 0])]
    check_op({}, "ScatterND", np.zeros(2, "f"), indices, updates, want=want, reduction="add")


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_elements_with_smaller_indices_than_data(reduction):
    indices = integers(-4, 4, 2, 5, 2).astype(np.int32)
    inputs = floats(3, 4, 3), indices, floats(2, 5, 2)
    check_op({}, "ScatterElements", *inputs, axis=-2, reduction=reduction)


def test_expanded_indices_are_sorted_once_for_all_columns():
    nodes = [
        helper.make_node("Expand", ["i", "shape"], ["wide"]),
        helper.make_node("ScatterElements", ["x", "wide", "u"], ["y"], reduction="add"),
    ]
    feeds = {"x": floats(4, 300), "i": integers(0, 4, 9, 1), "u": floats(9, 300)}
    stats = check(model_of(nodes, feeds, constants={"shape": [9, 300]}), feeds)
    assert stats.dispatches <= 8  # sorting all 2700 would take seven merges more


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_integer_means_round_down_and_never_overflow(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    data, updates = np.array([high, low, 7], dtype), np.array([high, high - 1, low + 1], dtype)
    want = [np.array([high - 1, low, 7], dtype)]
    inputs = data, np.array([0, 0, 1]), updates
    check_op({}, "ScatterElements", *inputs, want=want, opset=29, reduction="mean")


def test_a_float_mean_does_not_overflow():
    inputs = np.float32([3e38, 1]), np.array([0]), np.float32([2e38])
    want = [np.float32([2.5e38, 1])]
    check_op({}, "ScatterElements", *inputs, want=want, opset=29, reduction="mean")


def test_no_updates_and_empty_tuples():
    data = floats(2, 3)
    check_op({}, "ScatterND", data, np.zeros((0, 1), np.int64), floats(0, 3), want=[data])
    updates = floats(2, 2, 3)
    check_op({}, "ScatterND", data, np.zeros((2, 0), np.int64), updates, want=[updates[1]])


def test_each_axis_of_an_index_is_checked(config):
    feeds = {"x": floats(3, 4), "i": np.array([[0, 1]]), "u": floats(1)}
    model = model_of([helper.make_node("ScatterND", list(feeds), ["y"])], feeds)
    with open_session(model, **config) as session:
        for index in ([0, 5], [-4, 0], [2**32, 0]):
            with pytest.raises(texelrt.TexelError, match="out of range"):
                session.run(None, feeds | {"i": np.array([index])})


def test_updates_of_the_wrong_shape_are_refused():
    with pytest.raises(texelrt.TexelError, match=r"\[2, 3\], not \[2, 4\]"):
        check_op({}, "ScatterND", floats(3, 4), np.array([[0], [1]]), floats(2, 3))


@pytest.mark.parametrize("reduction", ["none", "max"])
def test_one_plan_serves_many_counts(reduction):
    def feeds(rows, count):
        return {"x": floats(rows, 2), "i": integers(0, rows, count, 1), "u": floats(count, 2)}

    node = helper.make_node("ScatterND", ["x", "i", "u"], ["y"], reduction=reduction)
    model = model_of([node], feeds(2, 2), shapes={"x": ["r", 2], "i": ["n", 1], "u": ["n", 2]})
    with open_session(model) as session:
        for sizes in [(9, 40), (30, 71), (5, 33)]:
            assert_close(session.run(None, feeds(*sizes))[0], expected(model, feeds(*sizes))[0])
        assert session.stats.plans_built == 1


def test_max_unpool_undoes_a_pooling(config):
    indices = np.arange(72).reshape(1, 2, 6, 6)[..., 1::2, ::2]
    check_op(config, "MaxUnpool", floats(1, 2, 3, 3), indices, kernel_shape=[2, 2], strides=[2, 2])


def test_a_cache_wraps_around_or_refuses(config):
    past, update, starts = floats(2, 3, 2), floats(2, 2, 2), np.array([5, 0])
    want = past.copy()
    want[0, [2, 0]], want[1, :2] = update
    inputs = config, "TensorScatter", past, update, starts
    check_op(*inputs, want=[want], opset=24, mode="circular")
    with pytest.raises(texelrt.TexelError, match="does not fit"):
        check_op(*inputs, opset=24)


def test_an_index_that_goes_through_a_view_is_computed_once():
    nodes = [
        helper.make_node("Transpose", ["x"], ["view"]),
        helper.make_node("CumSum", ["i", "axis"], ["rows"]),
        helper.make_node("Gather", ["view", "rows"], ["y"]),
    ]
    feeds = {"x": floats(3, 9), "i": np.array([1, 0, 2, 4])}
    assert check(model_of(nodes, feeds, constants={"axis": 0}), feeds).dispatches == 2


@pytest.mark.parametrize("options", [{}, {"backend": "webgpu"}, {"storage": "texture"}])
def test_compute_shaders_scatter_in_a_fixed_number_of_passes(options):
    order, updates = np.random.default_rng(0).permutation(20_001), floats(20_001)
    inputs = np.zeros_like(updates), order, updates
    want = [updates[np.argsort(order)]]
    assert check_op(options, "ScatterElements", *inputs, want=want).dispatches <= 10
