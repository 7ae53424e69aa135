import pytest
from support.gpu_tools import check_op, floats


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
