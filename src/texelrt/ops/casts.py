"""Conversions between element types."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from texelrt.errors import ModelError, UnsupportedError
from texelrt.ops.checks import choice, result_dtype
from texelrt.ops.table import Call, op
from texelrt.primitives import functions as fn
from texelrt.primitives import types
from texelrt.primitives.compose import elementwise
from texelrt.primitives.expr import Expr, apply, const, select
from texelrt.primitives.tensor import Map, Tensor
from texelrt.primitives.types import DType

_POWERS_OF_TWO = "float8_e8m0fnu"
# What each rounding mode adds to a float's bits before its fraction is cut off.
_ROUND_UP = 2**23 - 1
_ROUNDINGS = {"up": _ROUND_UP, "nearest": 2**22, "down": 0}


def _drop_bits(x: Expr, count: int) -> Expr:
    """Rounds away the last bits of the significand, ties to even."""
    bits = x.bitcast("u32")
    bits = (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count << count
    return bits.bitcast("f32")


def rounded(x: Expr, dtype: DType, saturate: bool = True) -> Expr:
    """The nearest value of a float type. `saturate` is for the types of 8 bits."""
    bits, limits = types.bits(dtype), ml_dtypes.finfo(dtype)
    if bits == 32:
        return x
    if dtype.name == "bfloat16":
        return select(fn.is_nan(x), x, _drop_bits(x, 16))
    size, step, most = fn.absolute(x), float(limits.smallest_subnormal), float(limits.max)
    subnormal = apply("round", size * (1 / step)) * step
    size = select(size < float(limits.tiny), subnormal, _drop_bits(size, 23 - limits.nmant))
    beyond = most if saturate and bits == 8 else float(np.array(math.inf).astype(dtype))
    result = fn.copy_sign(select(size > most, beyond, size), x)
    if dtype.name.endswith("fnuz"):  # these have no negative zero
        result = select(size.eq(0), size, result)
    return select(fn.is_nan(x), x, result)


def _power_of_two(x: Expr, saturate: bool, increment: int) -> Expr:
    bits, least = fn.magnitude_bits(x), const(2**22, "u32")  # 2 ** -127, a subnormal float
    exponent = (bits + increment) >> 23
    # Below the normal floats there is one more power, and so another point to round at.
    upward = {_ROUND_UP: bits > least, 0: bits >= 2**23}.get(increment, bits >= 3 * 2**21)
    exponent = select(bits < 2**23, upward.cast("u32"), exponent)
    result = select(exponent.eq(0), least, apply("min", exponent, 254) << 23).bitcast("f32")
    invalid = fn.is_nan(x) if saturate else (exponent > 254) | (bits < least)
    return select(invalid, math.nan, result)


def _truncated(x: Expr, dtype: DType) -> Expr:
    """ONNX leaves floats out of range open. Here they are the same on every device.

    As in NumPy, types under 8 bits give 0, those under 32 wrap around, and so do unsigned ones
    below zero. The rest saturate.
    """
    width = max(32, types.bits(dtype))
    signed: types.Type = "i64" if width == 64 else "i32"
    type = types.compute_type(dtype)

    def saturated(type: types.Type) -> Expr:
        limits = np.iinfo(types.NUMPY[type])
        low, high = x <= float(limits.min), x >= float(limits.max + 1)
        inside = select(low | high | fn.is_nan(x), 0.0, x).cast(type)
        return select(low, limits.min, select(high, limits.max, inside))

    if types.bits(dtype) < 8:
        whole, held = saturated(signed), ml_dtypes.iinfo(dtype)
        return select((whole >= held.min) & (whole <= held.max), whole, 0).cast(type)
    if type == signed or types.bits(dtype) < 32:
        return saturated(signed).cast(type)
    return select(x < 0, saturated(signed).cast(type), saturated(type))


def converted(x: Expr, dtype: DType, saturate: bool = True, increment: int = _ROUND_UP) -> Expr:
    type = types.compute_type(dtype)
    if dtype.name == _POWERS_OF_TWO:
        return _power_of_two(x.cast("f32"), saturate, increment)
    if type == "f32":
        return rounded(x.cast("f32"), dtype, saturate)
    if x.type != "f32":
        return x.cast(type)
    return fn.magnitude_bits(x).ne(0) if type == "bool" else _truncated(x, dtype)


def cast(x: Tensor, dtype: DType, saturate: bool = True, increment: int = _ROUND_UP) -> Tensor:
    if x.dtype == dtype:
        return x
    result = elementwise(lambda value: converted(value, dtype, saturate, increment), x, dtype=dtype)
    if isinstance(result.source, Map) and x.type == result.type == "f32":
        result.source.rounds = x if types.bits(dtype) == 16 else None
    return result


@op("Cast", "CastLike")
def cast_to(call: Call, x: Tensor, like: Tensor | None = None) -> Tensor:
    dtype = result_dtype(call, "to", (like or x).dtype)
    saturate = bool(call.attribute("saturate", 1))
    return cast(x, dtype, saturate, choice(call, "round_mode", "up", _ROUNDINGS))


@op("BitCast")
def bit_cast(call: Call, x: Tensor) -> Tensor:
    dtype = result_dtype(call, "to", x.dtype)
    if types.bits(dtype) != types.bits(x.dtype):
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    if types.bits(dtype) < 16 and "f32" in (x.type, types.compute_type(dtype)):
        raise UnsupportedError("the bits of floats narrower than 16 have no GPU form")
    return elementwise(lambda value: _from_bits(_to_bits(value, x.dtype), dtype), x, dtype=dtype)


def _to_bits(x: Expr, dtype: DType) -> Expr:
    if x.type != "f32":
        return x.cast("u64" if types.bits(dtype) == 64 else "u32")
    x = rounded(x, dtype)  # arithmetic may have left more digits than the type has
    if dtype != types.FLOAT16:
        return x.bitcast("u32") >> (32 - types.bits(dtype))
    top = fn.magnitude_bits(x) >> 13
    size = select(fn.is_finite(x), top - (112 << 10), top & 0x7FFF)
    size = select(top < 113 << 10, (fn.absolute(x) * 2.0**24).cast("u32"), size)
    return size | (x.bitcast("u32") >> 31 << 15)


def _from_bits(bits: Expr, dtype: DType) -> Expr:
    if not types.is_float(dtype):
        return bits.cast(types.compute_type(dtype))
    if dtype != types.FLOAT16:
        return (bits << (32 - types.bits(dtype))).bitcast("f32")
    size = bits & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, const(224 << 23, "u32"), 112 << 23)
    value = select(size < 2**10, size.cast("f32") * 2.0**-24, normal.bitcast("f32"))
    return fn.copy_sign(value, (bits << 16).bitcast("f32"))
