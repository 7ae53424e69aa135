"""What exporters compute from shapes stays symbolic, so one plan serves every size."""

import numpy as np
import pytest
from gpu_tools import assert_close, check, expected, floats, model_of, open_session
from onnx import TensorProto, helper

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
