import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, check_op, expected, floats, model_of, open_session

from texelrt import InputError


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 7), (7, 3)),
        ((2, 1, 9, 8), (3, 8, 12)),
        ((40,), (40, 6)),
        ((3, 40), (40,)),
        ((4, 0), (0, 3)),
    ],
)
def test_matmul(config, a, b):
    check_op(config, "MatMul", floats(*a), floats(*b, seed=1))


def test_gemm_with_transposed_constant_weights(config):
    inputs = floats(9, 5), floats(6, 9), floats(6)
    check_op(config, "Gemm", *inputs, fixed=[1, 2], transA=1, transB=1, alpha=0.5, beta=2.0)


@pytest.mark.parametrize("rows", [1, 5])
def test_chosen_experts_are_read_where_they_lie(config, rows):
    nodes = [
        helper.make_node("Gather", ["experts", "chosen"], ["mine"]),
        helper.make_node("Transpose", ["mine"], ["turned"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["x", "turned"], ["y"]),
    ]
    feeds = {"x": floats(3, 1, rows, 64), "chosen": np.int64([[3, 0], [-1, 1], [2, 2]])}
    model = model_of(nodes, feeds, constants={"experts": floats(4, 48, 64) / 8})
    with open_session(model, **config) as session:
        assert_close(session.run(None, feeds)[0], expected(model, feeds)[0])
        assert session.stats.bytes_moved < 6 * 48 * 64 * 2  # less than the chosen ones, in halves
        if config.get("backend") != "gl":
            with pytest.raises(InputError, match="out of range"):
                session.run(None, feeds | {"chosen": feeds["chosen"] + 1})
