import numpy as np
import pytest
from support.gpu_tools import check_op, floats


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij, ...jk -> ...ki", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,jA", [(3, 3, 4), (4, 2)]),
        ("ab,cd,bc,e->da", [(2, 3), (4, 5), (3, 4), (6,)]),
        ("a,b->ba", [(3,), (2,)]),
        ("i...i->...", [(3, 2, 3)]),
    ],
)
def test_einsum(config, equation, shapes):
    inputs = [floats(*shape) for shape in shapes]
    want = np.einsum(equation, *(x.astype(np.float64) for x in inputs)).astype(np.float32)
    check_op(config, "Einsum", *inputs, equation=equation, want=[want])
