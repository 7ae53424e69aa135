"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from texelrt.errors import InputError, UnsupportedError
from texelrt.ops.casts import cast
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import axis_of, elementwise
from texelrt.primitives.expr import Expr, select
from texelrt.primitives.tensor import Need, Tensor, tensor
from texelrt.primitives.types import FLOAT32, INT64, NUMPY
from texelrt.sizes.index import Index
from texelrt.sizes.size import product

Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def reduction(name: str, function: Reducer, integers: bool = True) -> None:
    @op(name)
    def lower(call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
        if x.type != "f32" and not integers:
            raise UnsupportedError("a GPU would not give the exact result for integers")
        chosen = call.axes(axes) or (
            [] if call.attribute("noop_with_empty_axes", 0) else range(x.rank)
        )
        unique = sorted({axis_of(axis, x.rank) for axis in chosen})
        return compose.retyped(function(x, unique, bool(call.attribute("keepdims", 1))), x.dtype)


def _extreme(kind: ex.Reduction, x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    result = compose.reduce(kind, x, axes, keep)
    if not x.empty or x.dtype.kind not in "iu":
        return result
    limits = np.iinfo(x.dtype)  # those of a narrow type are not those that it computes in
    nothing = ex.const(limits.max if kind == "min" else limits.min, x.type)
    return tensor(result.shape, x.dtype, lambda *_: nothing)


def _mean(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    if x.type == "f32":
        return compose.mean(x, axes, keep)
    wide = cast(x, NUMPY["u64" if x.type in ("u32", "u64") else "i64"])
    count = ex.const(product(x.shape[axis] for axis in axes), wide.type)
    total = compose.reduce("add", wide, axes, keep)
    return cast(elementwise(lambda value: fn.divide(value, count), total), x.dtype)


def _sum_of_squares(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return compose.reduce("add", x, axes, keep, lambda value: value * value)


def _then(function: Callable[[Expr], Expr], first: Reducer) -> Reducer:
    return lambda x, axes, keep: elementwise(function, first(x, axes, keep))


def _log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    peak = compose.reduce("peak", compose.needing(Need.LOGIT, x), axes)
    shift = elementwise(lambda top: select(fn.is_finite(top), top, 0.0), peak)
    powers = elementwise(lambda value, top: fn.exp(value - top), x, shift, dtype=FLOAT32)
    total = compose.reduce("add", powers, axes)
    result = elementwise(lambda whole, top: fn.log(whole) + top, total, shift)
    return result if keep else _without(result, axes)


def _without(x: Tensor, axes: Sequence[int]) -> Tensor:
    return compose.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in axes])


reduction("ReduceSum", partial(compose.reduce, "add"))
reduction("ReduceProd", partial(compose.reduce, "mul"))
reduction("ReduceMax", partial(_extreme, "max"))
reduction("ReduceMin", partial(_extreme, "min"))
reduction("ReduceMean", _mean)
reduction("ReduceL1", partial(compose.reduce, "add", before=fn.absolute))
reduction("ReduceSumSquare", _sum_of_squares)
reduction("ReduceL2", _then(fn.sqrt, _sum_of_squares), integers=False)
reduction("ReduceLogSum", _then(fn.log, partial(compose.reduce, "add")), integers=False)
reduction("ReduceLogSumExp", _log_sum_exp, integers=False)


def _rank_key(x: Expr, largest: bool) -> Expr:
    """A u32 that is greater for a better value. NaN is the best, as in NumPy."""
    if x.type == "f32":
        size = fn.magnitude_bits(x)
        key = select(fn.sign_bit(x), 2**31 - size, 2**31 + size)
    else:
        key = x.cast("u32") ^ (2**31 if x.type == "i32" else 0)
    return select(fn.is_nan(x), 2**32 - 1, key if largest else ~key)


def position_of(x: Tensor, axis: int, largest: bool = True, last: bool = False) -> Tensor:
    """Where along an axis the largest or smallest value is. The axis stays, with the size 1."""
    if x.shape[axis] == 0:
        raise InputError(f"axis {axis} is empty")
    if x.type in ("i64", "u64"):  # too wide to share a key with their position
        best = compose.reduce("max" if largest else "min", x, [axis])
        x, largest = elementwise(Expr.eq, x, best, dtype=NUMPY["bool"]), True
    flip = 0 if last else 2**32 - 1

    def key(*at: Index) -> Expr:
        place = ex.const(at[axis], "u32") ^ flip
        return _rank_key(x[at], largest).cast("u64") << 32 | place.cast("u64")

    best = compose.reduce("max", tensor(x.shape, NUMPY["u64"], key), [axis])
    return elementwise(lambda value: (value.cast("u32") ^ flip).cast("i64"), best, dtype=INT64)


@op("ArgMax", "ArgMin")
def arg_extreme(call: Call, x: Tensor) -> Tensor:
    axis, last = axis_of(call.attribute("axis", 0), x.rank), call.attribute("select_last_index", 0)
    result = position_of(x, axis, call.op_type == "ArgMax", bool(last))
    return result if call.attribute("keepdims", 1) else _without(result, [axis])


@op("Hardmax")
def hardmax(call: Call, x: Tensor) -> Tensor:
    axis, rows = axis_of(call.attribute("axis", -1 if call.opset >= 13 else 1), x.rank), x
    if x.empty:
        return x
    if call.opset < 13:
        rows = compose.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    best = position_of(rows, axis)

    def element(*at: Index) -> Expr:
        return best[compose.replaced(at, axis, 0)].eq(at[axis]).cast("f32")

    return compose.reshape(tensor(rows.shape, x.dtype, element), x.shape)
