"""Det, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from texelrt.errors import InputError, UnsupportedError
from texelrt.ops.arguments import expect_floats
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import FLOAT32, INT32
from texelrt.sizes.index import Index

_MOST_ROWS = 512  # each is a few dispatches


@op("Det")
def det(call: Call, x: Tensor) -> Tensor:
    expect_floats(x)
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise InputError(f"it takes square matrices, not {compose.show(x.shape)}")
    rows = int(x.shape[-1])
    if rows > _MOST_ROWS:
        raise UnsupportedError(f"a determinant of more than {_MOST_ROWS} rows has no GPU form")
    result, matrix = tensor(x.shape[:-2], FLOAT32, lambda *_: ex.const(1, "f32")), x
    for _ in range(rows):
        result, matrix = _eliminate(result, matrix, rows)
    return compose.retyped(result, x.dtype)


def _eliminate(so_far: Tensor, x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Removes the first column and a row. Zeros keep the shape, so all steps share shaders."""

    def largest(*at: Index) -> Expr:
        def step(row: Index, best: Expr) -> Expr:
            new, old = (fn.absolute(x[[*at, i, 0]]) for i in (row, ex.lookup(best, rows)))
            return ex.select((new > old) | fn.is_nan(new), row, best)

        return ex.fold(rows, ex.const(0, "i32"), step)

    pivots = tensor(so_far.shape, INT32, largest)

    def factor(*at: Index) -> Expr:
        pivot = x[[*at, ex.lookup(pivots[at], rows), 0]]
        return so_far[at] * ex.select(pivots[at].eq(0), pivot, -pivot)

    def rest(*at: Index) -> Expr:
        *batch, down, across = at
        chosen = ex.lookup(pivots[batch], rows)
        row = ex.lookup(ex.select(pivots[batch].eq(down + 1), 0, down + 1), rows)
        pivot = x[[*batch, chosen, 0]]
        ratio = ex.select(pivot.eq(0), 0.0, x[[*batch, row, 0]] / pivot)
        value = x[[*batch, row, across + 1]] - ratio * x[[*batch, chosen, across + 1]]
        return ex.masked(ex.less(down, rows - 1) & ex.less(across, rows - 1), value, 0.0)

    return tensor(so_far.shape, FLOAT32, factor), tensor(x.shape, FLOAT32, rest)
