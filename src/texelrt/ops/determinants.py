"""Determinants, by Gaussian elimination with a kernel or two for each column."""

from __future__ import annotations

from texelrt.errors import InputError, UnsupportedError
from texelrt.ops.checks import check_rank
from texelrt.ops.reductions import position_of
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import elementwise, show
from texelrt.primitives.expr import Expr, select
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index

_MOST_ROWS = 64


@op("Det")
def determinant(call: Call, x: Tensor) -> Tensor:
    check_rank(x, "the input", 2)
    if x.shape[-1] != x.shape[-2]:
        raise InputError(f"the matrices must be square, not {show(x.shape)}")
    if x.shape[-1] > _MOST_ROWS:
        raise UnsupportedError(f"matrices of over {_MOST_ROWS} rows have no GPU form")
    result = tensor(x.shape[:-2], x.dtype, lambda *_: ex.const(1, "f32"))
    for _ in range(int(x.shape[-1])):
        result, x = _eliminated(result, x)
    return result


def _eliminated(product: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the first column's largest element into the product, and gives what is left."""
    batch, size = x.shape[:-2], int(x.shape[-1])
    best = position_of(elementwise(fn.absolute, compose.narrow(x, x.rank - 1, 0, 1)), x.rank - 2)

    def multiplied(*at: Index) -> Expr:
        row = best[(*at, 0, 0)].cast("i32")
        pivot = x[(*at, ex.lookup(row, size), 0)]
        return product[at] * select(row.eq(0), pivot, -pivot)

    def rest(*at: Index) -> Expr:
        *outer, i, j = at
        chosen = best[(*outer, 0, 0)].cast("i32")
        top, row = ex.lookup(chosen, size), ex.lookup(select(chosen.eq(i + 1), 0, i + 1), size)
        pivot = x[(*outer, top, 0)]
        factor = select(pivot.eq(0), 0.0, fn.divide(x[(*outer, row, 0)], pivot))
        return x[(*outer, row, j + 1)] - factor * x[(*outer, top, j + 1)]

    left = tensor((*batch, size - 1, size - 1), FLOAT32, rest)
    return tensor(batch, product.dtype, multiplied), left
