"""Running totals along an axis."""

from __future__ import annotations

import math

from texelrt.errors import InputError
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import axis_of, narrow, retyped
from texelrt.primitives.expr import Expr
from texelrt.primitives.scans import COMBINE, scan
from texelrt.primitives.tensor import Tensor


@op("CumSum", "CumProd")
def cumulative(call: Call, x: Tensor, which: Tensor) -> Tensor:
    if which.size != 1:
        raise InputError("the axis must be one number")
    axis = axis_of(call.ints(which)[0], x.rank)
    kind: ex.Reduction = "add" if call.op_type == "CumSum" else "mul"
    length, exclusive = x.shape[axis], bool(call.attribute("exclusive", 0))

    def facing(y: Tensor) -> Tensor:
        return narrow(y, axis, length - 1, length, -1) if call.attribute("reverse", 0) else y

    totals = scan(facing(x), axis, COMBINE[kind], ex.identity(kind, x.type), exclusive)
    return retyped(facing(totals), x.dtype)


@op("LogCumSumExp")
def log_cum_sum_exp(call: Call, x: Tensor) -> Tensor:
    axis = axis_of(call.attribute("axis", 0), x.rank)
    return retyped(scan(x, axis, _log_add_exp, ex.const(-math.inf, "f32")), x.dtype)


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    top = fn.maximum(a, b)
    return ex.select(fn.is_finite(top), top + fn.log1p(fn.decay(-fn.absolute(a - b))), top)
