"""Functions of single elements, with broadcasting and promotion."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from texelrt.errors import InputError
from texelrt.primitives.types import BOOL, FLOAT32, INT64, DType
from texelrt.tensors.arrays.operands import (
    apply,
    common_type,
    float_type,
    holds,
    kind_of,
    operand,
    tensor,
    widened,
)
from texelrt.tensors.dispatch import op
from texelrt.tensors.integers import is_integer, is_readable

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor

    Unary = Callable[[Any], Tensor]
    Binary = Callable[[Any, Any], Tensor]


def _of_floats(op_type: str) -> Unary:
    return lambda x: apply(op_type, float_type(x), x)


def _rounding(op_type: str) -> Unary:
    return lambda x: apply(op_type, float_type(x), x) if _is_float(x) else tensor(x)


def _binary(op_type: str, of_booleans: str | None = None) -> Binary:
    def function(x1: Any, x2: Any) -> Tensor:
        dtype = common_type(x1, x2)
        return apply(of_booleans if of_booleans and dtype == BOOL else op_type, dtype, x1, x2)

    return function


def _comparison(op_type: str) -> Binary:
    def function(x1: Any, x2: Any) -> Tensor:
        dtype = common_type(x1, x2)
        if any(is_integer(x) and is_readable(x) and not holds(dtype, x) for x in (x1, x2)):
            dtype = INT64 if dtype.itemsize < 8 else FLOAT32  # uint8 < 300 has an answer
        return op(op_type, *(operand(x, widened(op_type, dtype)) for x in (x1, x2)))

    return function


def _logical(op_type: str) -> Binary:
    return lambda x1, x2: apply(op_type, BOOL, x1, x2)


def _bitwise(op_type: str) -> Binary:
    def function(x1: Any, x2: Any) -> Tensor:
        dtype = _integer_type(x1, x2)
        return apply(op_type if dtype == BOOL else f"Bitwise{op_type}", dtype, x1, x2)

    return function


def _is_float(x: Any) -> bool:
    return kind_of(common_type(x)) == "f"


def _integer_type(*values: Any) -> DType:
    dtype = common_type(*values)
    if kind_of(dtype) == "f":
        raise InputError(f"bitwise functions take integers and booleans, not {dtype}")
    return dtype


def _floats(*values: Any) -> tuple[list[Tensor], DType]:
    """In at least 32 bits, for a function of several steps; and the type of its result."""
    dtype = float_type(*values)
    return [tensor(x, dtype if dtype.itemsize > 4 else FLOAT32) for x in values], dtype


acos, acosh, asin, asinh = map(_of_floats, ("Acos", "Acosh", "Asin", "Asinh"))
atan, atanh, cos, cosh = map(_of_floats, ("Atan", "Atanh", "Cos", "Cosh"))
exp, expm1, log, log1p = map(_of_floats, ("Exp", "Expm1", "Log", "Log1p"))
sin, sinh, tan, tanh = map(_of_floats, ("Sin", "Sinh", "Tan", "Tanh"))
sqrt, reciprocal = map(_of_floats, ("Sqrt", "Reciprocal"))
ceil, floor = map(_rounding, ("Ceil", "Floor"))
add, multiply = _binary("Add", "Or"), _binary("Mul", "And")
maximum, minimum = _binary("Max", "Or"), _binary("Min", "And")
equal, less, less_equal = map(_comparison, ("Equal", "Less", "LessOrEqual"))
greater, greater_equal = map(_comparison, ("Greater", "GreaterOrEqual"))
logical_and, logical_or, logical_xor = map(_logical, ("And", "Or", "Xor"))
bitwise_and, bitwise_or, bitwise_xor = map(_bitwise, ("And", "Or", "Xor"))


def subtract(x1: Any, x2: Any) -> Tensor:
    dtype = common_type(x1, x2)
    if dtype == BOOL:
        raise InputError("booleans cannot be subtracted; use ^, or convert them with astype")
    return apply("Sub", dtype, x1, x2)


def divide(x1: Any, x2: Any) -> Tensor:
    return apply("Div", float_type(x1, x2), x1, x2)


def remainder(x1: Any, x2: Any) -> Tensor:
    return apply("Mod", common_type(x1, x2), x1, x2)


def floor_divide(x1: Any, x2: Any) -> Tensor:
    dtype = common_type(x1, x2)
    if kind_of(dtype) == "f":
        (a, b), _ = _floats(x1, x2)
        # The quotient itself may round up to a whole number, as 1 / 0.1 does.
        quotient, whole = a / b, round((a - a % b) / b)
        exact = where(whole == 0, quotient * 0, whole)
        return tensor(where(isfinite(whole), exact, floor(quotient)), dtype)
    toward_zero = apply("Div", dtype, x1, x2)
    if dtype.kind in "bu":
        return toward_zero
    left = apply("Mod", dtype, x1, x2, fmod=1)
    return toward_zero - ((left != 0) & ((left < 0) ^ less(x2, 0)))


def pow(x1: Any, x2: Any) -> Tensor:
    return apply("Pow", common_type(x1, x2), x1, x2)


def square(x: Any) -> Tensor:
    return multiply(x, x)


def not_equal(x1: Any, x2: Any) -> Tensor:
    return op("Not", equal(x1, x2))


def logical_not(x: Any) -> Tensor:
    return apply("Not", BOOL, x)


def bitwise_invert(x: Any) -> Tensor:
    dtype = _integer_type(x)
    return apply("Not" if dtype == BOOL else "BitwiseNot", dtype, x)


def bitwise_left_shift(x1: Any, x2: Any) -> Tensor:
    return apply("BitShift", _integer_type(x1, x2), x1, x2, direction="LEFT")


def bitwise_right_shift(x1: Any, x2: Any) -> Tensor:
    return apply("BitShift", _integer_type(x1, x2), x1, x2, direction="RIGHT")


def abs(x: Any) -> Tensor:
    return apply("Abs", common_type(x), x)


def sign(x: Any) -> Tensor:
    return apply("Sign", common_type(x), x)


def negative(x: Any) -> Tensor:
    dtype = common_type(x)
    if dtype == BOOL:
        raise InputError("booleans cannot be negated; use ~")
    return apply("Neg", dtype, x)


def positive(x: Any) -> Tensor:
    return tensor(x)


def round(x: Any, decimals: int = 0) -> Tensor:
    if not decimals or (decimals > 0 and not _is_float(x)):
        return _rounding("Round")(x)
    (value,), _ = _floats(x)
    unit = 10.0 ** builtins.abs(decimals)
    result = round(value * unit) / unit if decimals > 0 else round(value / unit) * unit
    return tensor(result, common_type(x))


def trunc(x: Any) -> Tensor:
    return where(less(x, 0), ceil(x), floor(x)) if _is_float(x) else tensor(x)


def isnan(x: Any) -> Tensor:
    return op("IsNaN", operand(x, float_type(x)))


def isinf(x: Any) -> Tensor:
    return op("IsInf", operand(x, float_type(x)))


def isfinite(x: Any) -> Tensor:
    return ~(isnan(x) | isinf(x))


def where(condition: Any, x1: Any, x2: Any) -> Tensor:
    dtype = common_type(x1, x2)
    return op("Where", operand(condition, BOOL), operand(x1, dtype), operand(x2, dtype))


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """A bound of the same kind leaves the type as it is."""
    result = tensor(x)
    dtype = result.dtype
    for bound, function in ((min, maximum), (max, minimum)):
        if bound is None:
            continue
        if isinstance(bound, int) and not holds(result.dtype, bound):
            limits = np.iinfo(result.dtype)
            bound = builtins.min(builtins.max(bound, limits.min), limits.max)
        result = function(result, bound)
    return tensor(result, dtype) if kind_of(result.dtype) == kind_of(dtype) else result


def _bits(x: Tensor) -> Tensor:
    """A float's bits, as a signed integer."""
    return _bit_cast(x, np.dtype(f"i{x.dtype.itemsize}"))


def _bit_cast(x: Tensor, dtype: DType) -> Tensor:
    return op("BitCast", x, to=np_dtype_to_tensor_dtype(dtype))


def signbit(x: Any) -> Tensor:
    return _bits(tensor(x, float_type(x))) < 0


def copysign(x1: Any, x2: Any) -> Tensor:
    dtype = float_type(x1, x2)
    size, signed = _bits(tensor(x1, dtype)), _bits(tensor(x2, dtype))
    limits = np.iinfo(size.dtype)
    return _bit_cast((size & limits.max) | (signed & limits.min), dtype)


def nextafter(x1: Any, x2: Any) -> Tensor:
    dtype = float_type(x1, x2)
    a, b = tensor(x1, dtype), tensor(x2, dtype)
    bits, goal = _bits(a), _bits(b)
    limits = np.iinfo(bits.dtype)
    # By their bits, since a device may take a subnormal float for zero.
    size, wanted = bits & limits.max, goal & limits.max
    stepped = where(((bits < 0) == (goal < 0)) & (wanted > size), bits + 1, bits - 1)
    stepped = where(size == 0, (goal & limits.min) | 1, stepped)
    stepped = where((bits == goal) | ((size | wanted) == 0), goal, stepped)
    return where(isnan(a) | isnan(b), math.nan, _bit_cast(stepped, dtype))


def _sorted_sizes(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The larger magnitude, and the smaller over it: 1 for equal ones, and 0 for two zeros."""
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    return large, where(large == small, sign(large), small / large)


def atan2(x1: Any, x2: Any) -> Tensor:
    (y, x), dtype = _floats(x1, x2)
    angle = atan(_sorted_sizes(y, x)[1])
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return tensor(copysign(where(signbit(x), math.pi - angle, angle), y), dtype)


def hypot(x1: Any, x2: Any) -> Tensor:
    (a, b), dtype = _floats(x1, x2)
    large, ratio = _sorted_sizes(a, b)
    return tensor(where(isinf(a) | isinf(b), math.inf, large * sqrt(1 + ratio * ratio)), dtype)


def logaddexp(x1: Any, x2: Any) -> Tensor:
    (a, b), dtype = _floats(x1, x2)
    return tensor(maximum(a, b) + log1p(exp(where(a == b, 0, -abs(a - b)))), dtype)


def _logarithm(x: Any, base: int) -> Tensor:
    """A whole power of the base gives a whole number, which callers go on to round."""
    (value,), dtype = _floats(x)
    result = log(value) * (1 / math.log(base))
    whole = round(result)
    return tensor(where(pow(base, whole) == value, whole, result), dtype)


def log2(x: Any) -> Tensor:
    return _logarithm(x, 2)


def log10(x: Any) -> Tensor:
    return _logarithm(x, 10)


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    (x, y), _ = _floats(a, b)
    return (x == y) | ((abs(x - y) <= atol + rtol * abs(y)) & isfinite(y))
