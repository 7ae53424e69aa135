import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx.helper import make_graph, make_node, make_tensor_value_info
from support.gpu_tools import assert_close, check, expected, floats, model_of, open_session
from support.written import written

import texelrt


def body(nodes, inputs, outputs):
    """Ports are `name`, which is a float tensor, or `(name, type, shape)`."""

    def port(item):
        return make_tensor_value_info(*((item, T.FLOAT, None) if isinstance(item, str) else item))

    return make_graph(nodes, "body", list(map(port, inputs)), list(map(port, outputs)))


def branch(condition, then, otherwise, output="y"):
    then, otherwise = (body(nodes, [], nodes[-1].output) for nodes in (then, otherwise))
    return make_node("If", [condition], [output], then_branch=then, else_branch=otherwise)


def run_all(model, runs, **config):
    """Gives the stats after each run."""
    stats = []
    with open_session(model, **config) as session:
        for feeds in runs:
            for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
                assert_close(got, want)
            stats.append(session.stats)
    return stats


def test_a_branch_on_sizes_is_inlined():
    nodes = [
        make_node("Relu", ["x"], ["r"]),
        make_node("Size", ["r"], ["n"]),
        make_node("Less", ["n", "four"], ["few"]),
        branch("few", [make_node("Add", ["r", "x"], ["a"])], [make_node("Mul", ["r", "x"], ["b"])]),
    ]
    runs = [{"x": floats(size)} for size in (3, 6)]
    model = model_of(nodes, runs[0], constants={"four": np.int64(4)}, shapes={"x": ["n"]})
    assert [stats.dispatches for stats in run_all(model, runs)] == [1, 1]


def test_a_branch_on_data_has_one_plan_for_each_side(config):
    inner = branch(
        "low", [make_node("Mul", ["s", "x"], ["a"])], [make_node("Relu", ["s"], ["b"])], "c"
    )
    nodes = [
        make_node("Gather", ["x", "first"], ["head"]),
        make_node("Less", ["head", "zero"], ["low"]),
        branch(
            "low", [make_node("Add", ["x", "x"], ["s"]), inner], [make_node("Relu", ["x"], ["d"])]
        ),
    ]
    runs = [{"x": np.float32([head, 2, -3])} for head in (-1, 1, -2, 2)]
    model = model_of(nodes, runs[0], constants={"first": np.int64(0), "zero": np.float32(0)})
    stats = run_all(model, runs, **config)
    assert stats[1].plans_built == stats[3].plans_built


def recurrence(feeds):
    steps = [
        make_node("MatMul", ["h", "turned"], ["p"]),
        make_node("Add", ["p", "x"], ["next"]),
        make_node("Less", ["i", "stop"], ["more"]),
        make_node("Relu", ["next"], ["seen"]),
    ]
    inputs = [("i", T.INT64, []), ("go", T.BOOL, []), "h"]
    graph = body(steps, inputs, [("more", T.BOOL, []), "next", ("seen", T.FLOAT, [1, 4])])
    nodes = [
        make_node("Mul", ["w", "w"], ["turned"]),
        make_node("Loop", ["count", "yes", "x"], ["y", "all"], body=graph),
    ]
    return model_of(nodes, feeds, ["y", "all"], {"w": floats(4, 4) / 3, "yes": np.True_})


def loop_feeds(count, stop):
    return {"x": floats(1, 4), "count": np.array(count), "stop": np.array(stop)}


def test_a_loop_reuses_its_plans(config):
    runs = [loop_feeds(*limits) for limits in [(0, 9), (1, 9), (50, 14), (31, 99)]]
    stats = run_all(recurrence(runs[0]), runs, **config)
    assert stats[2].plans_built == stats[3].plans_built < 10


def test_a_loop_on_the_host_back_end():
    feeds = loop_feeds(5, 2)
    check(recurrence(feeds), feeds, backend="host", strict=False)


@pytest.mark.parametrize("backward", [0, 1])
def test_scan_along_other_axes(backward):
    steps = [make_node("Add", ["sum", "item"], ["next"]), make_node("Relu", ["next"], ["seen"])]
    scan = make_node(
        "Scan",
        ["start", "square"],
        ["y", "all"],
        body=body(steps, ["sum", "item"], ["next", "seen"]),
        num_scan_inputs=1,
        scan_input_axes=[1],
        scan_output_axes=[-1],
        scan_input_directions=[backward],
        scan_output_directions=[1 - backward],
    )
    feeds = {"start": floats(2), "x": floats(2, 5)}
    check(model_of([make_node("Mul", ["x", "x"], ["square"]), scan], feeds, ["y", "all"]), feeds)


def doubles():
    then = [
        make_node("Cast", ["x"], ["wide"], "widen", to=T.DOUBLE),
        make_node("Mul", ["wide", "wide"], ["square"], "square"),
        make_node("Cast", ["square"], ["narrow"], "narrow", to=T.FLOAT),
        make_node("Relu", ["narrow"], ["a"], "plain"),
    ]
    feeds = {"x": floats(3), "go": np.array(True)}
    return model_of([branch("go", then, [make_node("Relu", ["x"], ["b"])])], feeds), feeds


def test_one_warning_names_the_nodes_on_the_host():
    with pytest.warns(UserWarning, match="'widen', 'narrow'.*'square'") as seen:
        stats = check(*doubles(), strict=False)
    assert (len(seen), stats.host_nodes, stats.dispatches) == (1, 3, 1)


def test_strict_names_them_all_at_load():
    with pytest.raises(texelrt.TexelError, match="'widen', 'narrow'.*'square'") as error:
        open_session(doubles()[0])
    assert "plain" not in str(error.value)


def test_a_loop_with_no_end_is_refused():
    graph = body([], [("i", T.INT64, []), ("go", T.BOOL, []), "h"], [("go", T.BOOL, []), "h"])
    feeds = {"x": floats(2)}
    model = model_of([onnx.helper.make_node("Loop", ["", "", "x"], ["y"], body=graph)], feeds)
    with pytest.raises(texelrt.TexelError, match="never ends"):
        open_session(model).run(None, feeds)


def test_a_scan_output_of_no_steps_has_the_shape_that_a_step_would_give():
    loop = """h, y = Loop(n, , x) <body = step (int64 i, bool go, float[?, ?] a)
        => (bool on, float[?, ?] b, float[?, ?] c)
        { on = Identity(go) b = Neg(a) c = Transpose(a) }>"""
    scan = """y = Scan(x) <num_scan_inputs = 1,
        body = step (float[?] a) => (float[?] b) { b = Concat<axis = 0>(a, a) }>"""
    feeds = {"x": floats(2, 3), "n": np.array(0)}
    check(written(loop, feeds, free=True), feeds, [floats(0, 3, 2)])
    feeds = {"x": floats(0, 3)}
    check(written(scan, feeds, free=True), feeds, [floats(0, 6)])
