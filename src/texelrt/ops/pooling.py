"""Pooling."""

from __future__ import annotations

from texelrt.errors import UnsupportedError
from texelrt.ops.table import Call, op
from texelrt.ops.windows import read_window
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.sizes.index import Index


@op("MaxPool", word="pool_max")
def max_pool(call: Call, x: Tensor) -> Tensor:
    if call.wants(1):
        raise UnsupportedError("the indices have no GPU form")
    window = read_window(call, x.shape[2:], call.attribute("kernel_shape"))
    lowest = ex.identity("max", x.type)

    def element(*at: Index) -> Expr:
        def tap(*offset: Index) -> Expr:
            return compose.padded(x, [*at[:2], *window.source(at[2:], offset)], lowest)

        return ex.reduce("max", window.kernel, tap)

    return tensor((*x.shape[:2], *window.outputs), x.dtype, element)


@op("GlobalAveragePool", word="pool_average")
def global_average_pool(call: Call, x: Tensor) -> Tensor:
    return compose.retyped(compose.mean(x, range(2, x.rank)), x.dtype)
