"""Matrix products."""

from __future__ import annotations

from texelrt.errors import InputError
from texelrt.ops.checks import (
    check_broadcasts,
    check_shape,
    of_rank,
)
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import elementwise, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, contraction, tensor
from texelrt.sizes.index import Index


@op("MatMul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return compose.matmul(a, b)


@op("Gemm", word="matmul_gemm")
def gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.rank != 2 or (a.rank != 2 and call.opset < 29):
        raise InputError(f"it takes matrices, not {show(a.shape)} and {show(b.shape)}")
    if call.attribute("transA", 0) and a.rank > 1:
        a = compose.transpose(a, [*range(a.rank - 2), a.rank - 1, a.rank - 2])
    b = compose.transpose(b, [1, 0]) if call.attribute("transB", 0) else b
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    product = compose.matmul(a, b)
    if c is None or beta == 0:
        return elementwise(lambda x: _scaled(x, alpha), product)
    check_broadcasts(c, product, "the bias")
    return elementwise(lambda x, bias: _scaled(x, alpha) + _scaled(bias, beta), product, c)


def _scaled(value: Expr, factor: float) -> Expr:
    if factor.is_integer():
        return value * factor
    return (value.cast("f32") * factor).cast(value.type)


@op("GroupedMatMul", word="matmul_grouped")
def grouped_matmul(
    call: Call, x: Tensor, w: Tensor, groups: Tensor, bias: Tensor | None = None
) -> Tensor:
    of_rank(w, "the weights", 3)
    of_rank(groups, "group_indices", 2)
    w = compose.transpose(w, [0, 2, 1]) if call.attribute("transB", 0) else w
    count, depth, width = w.shape
    check_shape(x, [groups.shape[0], depth], "the input")
    check_shape(bias, [count, width], "the bias")

    def group(at: tuple[Index, ...]) -> Index:
        value = groups[at[:2]]
        valid = (value >= 0) & (value < count)
        return ex.lookup(ex.require(valid, value, "a group index is out of range"), count)

    y = contraction(
        (*groups.shape, width),
        x.dtype,
        [depth],
        lambda at, summed: (x[at[0], summed[0]], w[group(at), summed[0], at[2]]),
    )
    if bias is None:
        return y
    return tensor(y.shape, y.dtype, lambda *at: y[at] + bias[group(at), at[2]])
