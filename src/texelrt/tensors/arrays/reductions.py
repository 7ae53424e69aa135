"""Sums, extremes and statistics along axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from texelrt.errors import InputError
from texelrt.primitives.types import BOOL, FLOAT32, INT64, DType
from texelrt.tensors.arrays import elementwise as each
from texelrt.tensors.arrays.creation import full
from texelrt.tensors.arrays.manipulation import concat, expand_dims, narrow, ravel, reshape
from texelrt.tensors.arrays.operands import (
    Axes,
    as_dtype,
    axes_of,
    axis_of,
    common_type,
    float_type,
    kind_of,
    operand,
    tensor,
    widened,
)
from texelrt.tensors.dispatch import ints, op
from texelrt.tensors.integers import is_readable

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor


def _reduce(op_type: str, x: Any, dtype: DType, axis: Axes, keepdims: bool) -> Tensor:
    x = operand(operand(x, dtype), widened(op_type, dtype))
    axes = axes_of(axis, x.ndim)
    return tensor(op(op_type, x, ints(axes), keepdims=int(keepdims)) if axes else x, dtype)


def _total_type(x: Any, dtype: Any) -> DType:
    """Integers are added up in 64 bits."""
    own = common_type(x)
    if dtype is not None or kind_of(own) == "f":
        return own if dtype is None else as_dtype(dtype)
    return np.dtype(np.uint64) if own.kind == "u" else INT64


def _filled(x: Any, axis: Axes) -> Any:
    x = operand(x)
    for at in axes_of(axis, x.ndim):
        if is_readable(x.shape[at]) and x.shape[at] == 0:
            raise InputError(f"axis {at} of {x.shape} is empty, and has no extreme")
    return x


def sum(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceSum", x, _total_type(x, dtype), axis, keepdims)


def prod(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceProd", x, _total_type(x, dtype), axis, keepdims)


def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceMax", _filled(x, axis), common_type(x), axis, keepdims)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceMin", _filled(x, axis), common_type(x), axis, keepdims)


def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceMin", x, BOOL, axis, keepdims)


def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceMax", x, BOOL, axis, keepdims)


def count_nonzero(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum(operand(x, BOOL), axis, keepdims=keepdims)


def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    return all(each.isclose(a, b, rtol, atol))


def mean(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    dtype = float_type(x) if dtype is None else as_dtype(dtype)
    x = operand(x, dtype)
    count = math.prod(x.shape[at] for at in axes_of(axis, x.ndim))
    if is_readable(count) and count:
        return _reduce("ReduceMean", x, dtype, axis, keepdims)
    # The mean of nothing is NaN, where ReduceMean gives 0.
    return tensor(sum(x, axis, FLOAT32, keepdims=keepdims) / count, dtype)


def _variance(x: Any, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    """In at least 32 bits."""
    x = tensor(x, float_type(x) if float_type(x).itemsize > 4 else FLOAT32)
    squares = each.square(x - mean(x, axis, keepdims=True))
    if not correction:
        return mean(squares, axis, keepdims=keepdims)
    count = tensor(math.prod(x.shape[at] for at in axes_of(axis, x.ndim)), x.dtype)
    return sum(squares, axis, keepdims=keepdims) / each.maximum(count - correction, 0)


def var(
    x: Any, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0
) -> Tensor:
    return tensor(_variance(x, axis, correction or ddof, keepdims), float_type(x))


def std(
    x: Any, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0
) -> Tensor:
    return tensor(each.sqrt(_variance(x, axis, correction or ddof, keepdims)), float_type(x))


def _position(op_type: str, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = _filled(x, axis)
    x = operand(x, widened(op_type, x.dtype))
    if axis is not None:
        return op(op_type, x, axis=axis_of(axis, x.ndim), keepdims=int(keepdims))
    result = op(op_type, ravel(x), axis=0, keepdims=0)
    return reshape(result, [1] * x.ndim) if keepdims else result


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _position("ArgMax", x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _position("ArgMin", x, axis, keepdims)


def _running(op_type: str, x: Any, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    dtype = _total_type(x, dtype)
    x = operand(operand(x, dtype), widened(op_type, dtype))
    x = ravel(x) if axis is None else x
    axis = axis_of(axis or 0, x.ndim)
    result = tensor(op(op_type, x, np.array(axis, np.int64)), dtype)
    if initial is None:
        return result
    return concat([full(_resized(x, axis), initial, dtype), result], axis)


def _resized(x: Any, axis: int) -> list[int]:
    return [1 if at == axis else size for at, size in enumerate(x.shape)]


def cumulative_sum(
    x: Any, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Tensor:
    return _running("CumSum", x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Any, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Tensor:
    return _running("CumProd", x, axis, dtype, 1 if include_initial else None)


def diff(x: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    result = tensor(x)
    axis = axis_of(axis, result.ndim)
    if n < 0:
        raise InputError(f"the order of a difference cannot be {n}")
    if n and (prepend is not None or append is not None):
        parts = [part for part in (prepend, result, append) if part is not None]
        dtype, edge = common_type(*parts), _resized(result, axis)
        parts = [operand(part, dtype) for part in parts]
        result = concat([part if part.ndim else full(edge, part) for part in parts], axis)
    minus = each.not_equal if result.dtype == BOOL else each.subtract
    for _ in range(n):
        result = minus(narrow(result, axis, 1), narrow(result, axis, 0, -1))
    return result


def isin(x1: Any, x2: Any, *, invert: bool = False) -> Tensor:
    found = any(each.equal(expand_dims(x1, -1), ravel(x2)), -1)
    return ~found if invert else found
