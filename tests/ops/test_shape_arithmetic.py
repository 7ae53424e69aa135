"""What exporters compute from shapes stays symbolic, so one plan serves every size."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.gpu_tools import assert_close, check, expected, floats, model_of, open_session
from support.written import written

node = helper.make_node
TO_FLOAT = node("Cast", ["n"], ["f"], to=TensorProto.FLOAT)
TO_SIZE = node("Cast", ["g"], ["m"], to=TensorProto.INT64)
CONSTANTS = {"seven": [7], "one": [1], "real": np.float32(7), "ratio": np.float32(0.7)}

# Each makes the size `m` from the size `n`.
CHAINS = {
    "padding to a window": [
        node("Mod", ["n", "seven"], ["a"]),
        node("Sub", ["seven", "a"], ["b"]),
        node("Mod", ["b", "seven"], ["c"]),
        node("Add", ["n", "c"], ["m"]),
    ],
    "integers": [
        node("Neg", ["n"], ["a"]),
        node("Abs", ["a"], ["b"]),
        node("Div", ["b", "seven"], ["c"]),
        node("Max", ["c", "one"], ["d"]),
        node("Concat", ["d", "n"], ["e"], axis=0),
        node("ReduceProd", ["e"], ["p"]),
        node("Cast", ["p"], ["g"], to=TensorProto.INT32),
        TO_SIZE,
    ],
    "a choice": [node("Equal", ["n", "one"], ["a"]), node("Where", ["a", "seven", "n"], ["m"])],
    "a scale": [TO_FLOAT, node("Mul", ["f", "ratio"], ["a"]), node("Floor", "a", "g"), TO_SIZE],
    "rounding up": [TO_FLOAT, node("Div", ["f", "real"], ["a"]), node("Ceil", "a", "g"), TO_SIZE],
    "a root": [TO_FLOAT, node("Sqrt", "f", "g"), TO_SIZE],
    "a range of floats": [
        TO_FLOAT,
        node("Squeeze", "f", "a"),
        node("Range", ["ratio", "a", "real"], ["b"]),
        node("Shape", "b", "m"),
    ],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_one_plan_serves_every_size(chain):
    nodes = [node("Shape", "x", "n"), *CHAINS[chain], node("ReduceMax", "x", "t")]
    nodes.append(node("Expand", "tm", "y"))
    model = model_of(nodes, {"x": floats(1)}, constants=CONSTANTS, shapes={"x": ["n"]})
    with open_session(model) as session:
        for size in (23, 30, 49, 50, 70, 121):
            feeds = {"x": floats(size)}
            assert_close(session.run(None, feeds)[0], expected(model, feeds)[0])
        assert session.stats.plans_built == 1


def test_a_size_that_a_kernel_reads_before_a_shape_does():
    nodes = [node("Shape", "x", "n"), node("Add", "nn", "m"), node("Cast", "m", "f", to=1)]
    nodes += [node("Mul", "xf", "a"), node("Tile", "am", "y")]
    feeds = {"x": floats(3)}
    check(model_of(nodes, feeds, shapes={"x": ["n"]}), feeds)


@pytest.mark.parametrize(
    ("nodes", "factor"),
    [
        ("d = Div(q, j) c = ConstantOfShape(d) i = Cast<to = 7>(c) y = Add(i, q)", 2**30 + 1),
        ("c = Cast<to = 6>(q) y = Cast<to = 7>(c)", 2**30 + 1),
        ("c = Cast<to = 1>(q) y = Add(x, c)", 2**30 + 1),
        ("y = Mul(q, q)", 2**31 + 3),
    ],
    ids=["a size and data", "a cast wraps", "a float", "64 bits wrap"],
)
def test_sizes_past_32_bits(language, nodes, factor):
    constants = {"k": np.int64([factor]), "j": np.int64([2**29])}
    model = written(f"s = Shape(x) q = Mul(s, k) {nodes}", {"x": floats(1)}, "y", constants, True)
    with open_session(model, **language) as session:
        for size in (1, 3, 5):
            feeds = {"x": floats(size)}
            assert_close(session.run(None, feeds)[0], expected(model, feeds)[0])


@pytest.mark.parametrize("declared", [[802816, 802816], [3], [2, 5]])
def test_a_stale_declared_shape_is_not_believed(declared):
    feeds = {"x": floats(2, 4)}
    model = written("a = Relu(x) s = Shape(a) y = Expand(a, s)", feeds, free=True)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, declared))
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, declared))
    check(model, feeds, [np.maximum(feeds["x"], 0)])
