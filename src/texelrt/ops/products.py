"""Matrix products."""

from __future__ import annotations

from texelrt.errors import InputError
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives.compose import elementwise, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor


@op("MatMul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return compose.matmul(a, b)


@op("Gemm", word="matmul_gemm")
def gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if a.rank != 2 or b.rank != 2:
        raise InputError(f"it takes matrices, not {show(a.shape)} and {show(b.shape)}")
    a = compose.transpose(a, [1, 0]) if call.attribute("transA", 0) else a
    b = compose.transpose(b, [1, 0]) if call.attribute("transB", 0) else b
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    product = compose.matmul(a, b)
    if c is None or beta == 0:
        return elementwise(lambda x: _scaled(x, alpha), product)
    return elementwise(lambda x, bias: _scaled(x, alpha) + _scaled(bias, beta), product, c)


def _scaled(value: Expr, factor: float) -> Expr:
    return (
        value * factor if factor == int(factor) else (value.cast("f32") * factor).cast(value.type)
    )
