"""Conversions between element types."""

from __future__ import annotations

from texelrt.graph.ports import element_dtype
from texelrt.ops.table import Call, op
from texelrt.primitives import functions as fn
from texelrt.primitives import types
from texelrt.primitives.compose import elementwise
from texelrt.primitives.expr import Expr, apply, select
from texelrt.primitives.tensor import Map, Tensor
from texelrt.primitives.types import DType


def _drop_bits(x: Expr, count: int) -> Expr:
    """Rounds away the last bits of the significand, ties to even."""
    bits = x.bitcast("u32")
    rounded = (bits + (2 ** (count - 1) - 1) + ((bits >> count) & 1)) >> count << count
    return select(fn.is_nan(x), x, rounded.bitcast("f32"))


def _to_half(x: Expr) -> Expr:
    size = fn.absolute(x)
    subnormal = apply("round", x * 2.0**24) * 2.0**-24
    infinite = ((x.bitcast("u32") & 0x80000000) | 0x7F800000).bitcast("f32")
    return select(size >= 65520.0, infinite, select(size < 2.0**-14, subnormal, _drop_bits(x, 13)))


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    type = types.compute_type(dtype)
    if type != "f32" or dtype == types.FLOAT32:
        return elementwise(lambda value: value.cast(type), x, dtype=dtype)
    narrowed = _to_half if dtype == types.FLOAT16 else lambda value: _drop_bits(value, 16)
    result = elementwise(lambda value: narrowed(value.cast("f32")), x, dtype=dtype)
    if isinstance(result.source, Map) and x.type == "f32":
        result.source.rounds = x
    return result


@op("Cast")
def cast_to(call: Call, x: Tensor) -> Tensor:
    return cast(x, element_dtype(call.attribute("to"), "the result"))


@op("CastLike")
def cast_like(call: Call, x: Tensor, like: Tensor) -> Tensor:
    return cast(x, like.dtype)
