import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, check_op, expected, floats, model_of, open_session

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op, ways):
    gates = 3 * GATES[op]
    return [floats(ways, *shape) / 2 for shape in [(gates, 2), (gates, 3), (2 * gates,)]]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        (
            "RNN",
            {
                "activations": ["LeakyRelu", "Affine"],
                "activation_alpha": [0.25, 0.5],
                "activation_beta": [0.1],
            },
        ),
        ("GRU", {"clip": 0.75}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"clip": 0.75}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_both_directions_over_sequences_of_several_lengths(config, op, attributes):
    inputs = [floats(4, 3, 2), *weights(op, 2), np.int32([4, 0, 2]), floats(2, 3, 3)]
    inputs += [floats(2, 3, 3, seed=1), floats(2, 9)] if op == "LSTM" else []
    attributes = {"hidden_size": 3, "direction": "bidirectional", **attributes}
    check_op(config, op, *inputs, fixed=[1, 2, 3], outputs=2 + (op == "LSTM"), **attributes)


def test_new_lengths_compile_nothing(config):
    constants = dict(zip("wrb", weights("LSTM", 2), strict=True))
    outputs = ["y", "", "c"]
    node = helper.make_node("LSTM", [*"xwrb"], outputs, hidden_size=3, direction="bidirectional")
    model = model_of([node], {"x": floats(1)}, "yc", constants, shapes={"x": ["time", 1, 2]})
    compiled = []
    with open_session(model, **config) as session:
        for length in (75, 301, 128, 97):
            feeds = {"x": floats(length, 1, 2)}
            for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
                assert_close(got, want)
            compiled.append(session.stats.shaders_compiled)
    assert compiled[1] == compiled[-1]  # a short and a long sequence may get different tiles


def test_the_host_takes_long_sequences_with_lengths():
    inputs = floats(40, 2, 2), *weights("GRU", 1), np.int32([40, 7])
    check_op({"backend": "host", "strict": False}, "GRU", *inputs, hidden_size=3, outputs=2)


def stacked(op, **attributes):
    """Two layers, whose weights are constants. The second reads the first's forward direction."""
    first = dict(zip("wrb", weights(op, 2), strict=True))
    constants = first | {"w2": floats(2, 3 * GATES[op], 3) / 2, "way": np.array(0)}
    attributes |= {"hidden_size": 3, "direction": "bidirectional"}
    nodes = [
        helper.make_node(op, [*"xwrb", "lengths"], ["both"], **attributes),
        helper.make_node("Gather", ["both", "way"], ["forward"], axis=1),
        helper.make_node(op, ["forward", "w2", "r", "b", "lengths"], ["y", "h"], **attributes),
    ]
    inputs = {"x": floats(1), "lengths": np.int32([1])}
    shapes = {"x": ["time", "batch", 2], "lengths": ["batch"]}
    return model_of(nodes, inputs, "yh", constants, shapes=shapes)


def run_stacked(session, model, length, batch=2):
    feeds = {"x": floats(length, batch, 2), "lengths": np.int32([length, 3, 0][:batch])}
    before = session.stats
    for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
        assert_close(got, want)
    return {name: count - getattr(before, name) for name, count in vars(session.stats).items()}


@pytest.mark.parametrize(("op", "backend"), [("LSTM", "vulkan"), ("GRU", "webgpu")])
def test_any_length_is_one_submit_and_builds_no_plan(op, backend):
    model = stacked(op)
    with open_session(model, backend=backend) as session:
        run_stacked(session, model, 504)  # 63 turns
        for length in 257, 97, 496:
            added = run_stacked(session, model, length)
            assert (added["submits"], added["plans_built"]) == (1, 0)
        assert run_stacked(session, model, 333)["recordings"] == 0


def test_a_long_loop_is_cut_into_submits(monkeypatch):
    monkeypatch.setattr("texelrt.backends.pace._MOST_DISPATCHES", 50)
    model = stacked("RNN")
    with open_session(model, backend="vulkan") as session:
        session.warmup({"x": (99, 2, 2), "lengths": (2,)})
        assert run_stacked(session, model, 99)["submits"] > 1


def test_a_loop_keeps_its_place_when_other_kernels_are_cut(monkeypatch):
    monkeypatch.setattr("texelrt.plan.work.dispatch_budget", lambda capabilities: 30_000)
    model = stacked("RNN")
    with open_session(model, backend="vulkan", cache_dir="") as session:
        run_stacked(session, model, 120)


def test_a_loop_is_checked_profiled_and_saved(tmp_path):
    model, feeds = stacked("RNN"), {"x": floats(50, 2, 2), "lengths": np.int32([50, 3])}
    with open_session(model, backend="vulkan", cache_dir=str(tmp_path)) as session:
        run_stacked(session, model, 50)
        assert session.check(feeds).ok
        assert all(kernel.nodes for kernel in session.profile(feeds).kernels)
    with open_session(model, backend="vulkan", cache_dir=str(tmp_path)) as session:
        assert run_stacked(session, model, 60)["plans_built"] == 0
