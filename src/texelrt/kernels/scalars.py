"""Expressions' values in a shader. A 64-bit integer is two words, so it is exact everywhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from texelrt.primitives.expr import Expr
from texelrt.primitives.types import Type
from texelrt.shader.builder import Builder
from texelrt.shader.ir import Value


class Wide(NamedTuple):
    low: Value
    high: Value


Scalar: TypeAlias = Value | Wide


def is_wide(type: Type) -> bool:
    return type in ("i64", "u64")


def narrow(value: Scalar) -> Value:
    assert isinstance(value, Value)
    return value


def parts(value: Scalar) -> tuple[Value, ...]:
    return value if isinstance(value, Wide) else (value,)


def joined(values: Sequence[Value]) -> Scalar:
    return Wide(*values) if len(values) == 2 else values[0]


def to_words(value: Scalar) -> tuple[Value, ...]:
    if isinstance(value, Wide):
        return value
    if value.type == "bool":
        return (value.builder.select(value, value.builder.const(1, "u32"), 0),)
    return (value.bitcast("u32"),)


def from_words(words: Sequence[Value], type: Type) -> Scalar:
    if is_wide(type):
        return Wide(*words)
    return ~words[0].eq(0) if type == "bool" else words[0].bitcast(type)


def constant(b: Builder, expr: Expr) -> Scalar:
    if is_wide(expr.type):
        return Wide(b.const(expr.data, "u32"), b.const(expr.data >> 32, "u32"))
    if expr.type == "f32":
        return b.const(int.from_bytes(expr.data, "little"), "u32").bitcast("f32")
    return b.const(expr.data, expr.type)


def select(condition: Value, then: Scalar, otherwise: Scalar) -> Scalar:
    pairs = zip(parts(then), parts(otherwise), strict=True)
    return joined([condition.builder.select(condition, x, y) for x, y in pairs])


class Accumulator:
    """A variable that holds a scalar."""

    def __init__(self, b: Builder, start: Scalar) -> None:
        self._variables = [b.variable(part) for part in parts(start)]

    def get(self) -> Scalar:
        return joined([variable.get() for variable in self._variables])

    def set(self, value: Scalar) -> None:
        for variable, part in zip(self._variables, parts(value), strict=True):
            variable.set(part)


def apply(b: Builder, op: str, type: Type, *args: Scalar) -> Scalar:
    """One of `primitives.scalar.OPERATIONS`, on operands of `type`."""
    if op == "widen":
        return b.unpack_half(narrow(args[0]))[0].bitcast("u32")
    if not is_wide(type):
        return b.apply(op, *map(narrow, args))
    x, y, signed = Wide(*parts(args[0])), Wide(*parts(args[-1])), type == "i64"
    match op:
        case "and" | "or" | "xor":
            return Wide(b.apply(op, x.low, y.low), b.apply(op, x.high, y.high))
        case "not":
            return Wide(~x.low, ~x.high)
        case "eq":
            return x.low.eq(y.low) & x.high.eq(y.high)
        case "lt":
            return _less(x, y, signed)
        case "le":
            return ~_less(y, x, signed)
        case "min" | "max":
            return select(_less(x, y, signed), *((x, y) if op == "min" else (y, x)))
        case "shl" | "shr":
            return _shift(x, y.low, op == "shl", signed)
        case "div":
            return _divide_signed(x, y) if signed else _divide(x, y)
    return {"add": _add, "sub": _subtract, "mul": _multiply}[op](x, y)


def combine(b: Builder, kind: str, type: Type, x: Scalar, y: Scalar) -> Scalar:
    """One step of a reduction."""
    if type == "bool":
        kind = {"max": "or", "peak": "or", "min": "and", "add": "or", "mul": "and"}.get(kind, kind)
    if type == "f32" and kind == "add":
        return b.accumulate(narrow(x), narrow(y))
    if type == "f32" and kind in ("min", "max"):
        x, y = narrow(x), narrow(y)
        is_nan = (y.bitcast("u32") & 0x7FFFFFFF) > 0x7F800000
        return b.select((x < y if kind == "max" else y < x) | is_nan, y, x)
    return apply(b, "max" if kind == "peak" else kind, type, x, y)


def cast(b: Builder, value: Scalar, source: Type, target: Type) -> Scalar:
    if isinstance(value, Wide):
        if is_wide(target):
            return value
        return _to_float(value, source == "i64") if target == "f32" else value.low.bitcast(target)
    if not is_wide(target):
        return value.cast(target) if "f32" in (source, target) else value.bitcast(target)
    if source == "f32":
        size = b.apply("trunc", b.apply("abs", value))
        high = b.apply("floor", size * 2.0**-32)
        return _negated_if(value < 0, Wide((size - high * 2.0**32).cast("u32"), high.cast("u32")))
    high = (value >> 31).bitcast("u32") if source == "i32" else b.const(0, "u32")
    return Wide(value.bitcast("u32"), high)


def _to_float(x: Wide, signed: bool) -> Value:
    b = x.low.builder
    negative = _is_negative(x) if signed else b.const(False, "bool")
    size = _negated_if(negative, x)
    value = size.high.cast("f32") * 2.0**32 + size.low.cast("f32")
    return b.select(negative, b.apply("neg", value), value)


def _is_negative(x: Wide) -> Value:
    return x.high.bitcast("i32") < 0


def _negated_if(condition: Value, x: Wide) -> Wide:
    zero = x.low.builder.const(0, "u32")
    return Wide(*parts(select(condition, _subtract(Wide(zero, zero), x), x)))


def _add(x: Wide, y: Wide) -> Wide:
    low = x.low + y.low
    return Wide(low, x.high + y.high + to_words(low < x.low)[0])


def _subtract(x: Wide, y: Wide) -> Wide:
    return Wide(x.low - y.low, x.high - y.high - to_words(x.low < y.low)[0])


def _multiply(x: Wide, y: Wide) -> Wide:
    x0, x1, y0, y1 = x.low & 0xFFFF, x.low >> 16, y.low & 0xFFFF, y.low >> 16
    first = x1 * y0 + (x0 * y0 >> 16)
    second = x0 * y1 + (first & 0xFFFF)
    carried = x1 * y1 + (first >> 16) + (second >> 16)
    return Wide(x.low * y.low, carried + x.low * y.high + x.high * y.low)


def _less(x: Wide, y: Wide, signed: bool) -> Value:
    type = "i32" if signed else "u32"
    return (x.high.bitcast(type) < y.high.bitcast(type)) | (x.high.eq(y.high) & (x.low < y.low))


def _shift(x: Wide, count: Value, left: bool, signed: bool) -> Wide:
    b, near, steps = count.builder, count < 32, count & 31
    # A shift by 32 is undefined, so what crosses between the words goes in two steps.
    back = b.const(31, "u32") - steps
    if left:
        high = x.high << steps | x.low >> 1 >> back
        return Wide(b.select(near, x.low << steps, 0), b.select(near, high, x.low << steps))
    top, fill = x.high >> steps, b.const(0, "u32")
    if signed:
        top = (x.high.bitcast("i32") >> steps.bitcast("i32")).bitcast("u32")
        fill = (x.high.bitcast("i32") >> 31).bitcast("u32")
    low = x.low >> steps | x.high << 1 << back
    return Wide(b.select(near, low, top), b.select(near, top, fill))


def _divide_signed(x: Wide, y: Wide) -> Wide:
    quotient = _divide(_negated_if(_is_negative(x), x), _negated_if(_is_negative(y), y))
    return _negated_if(_is_negative(x) ^ _is_negative(y), quotient)


def _divide(x: Wide, y: Wide) -> Wide:
    """Long division, which operands that fit in one word skip."""
    b = x.low.builder
    zero, one = b.const(0, "u32"), b.const(1, "u32")
    small = (x.high | y.high).eq(0)
    quick = Wide(x.low / b.apply("max", y.low, one), zero)
    bits, remainder = Accumulator(b, select(small, quick, x)), Accumulator(b, Wide(zero, zero))
    with b.loop(b.select(small, 0, 64)):
        rest, old = Wide(*parts(bits.get())), Wide(*parts(remainder.get()))
        new = _shift(old, one, True, False)
        new = Wide(new.low | rest.high >> 31, new.high)
        fits = ~_less(new, y, False) | _is_negative(old)
        rest = _shift(rest, one, True, False)
        bits.set(Wide(rest.low | to_words(fits)[0], rest.high))
        remainder.set(select(fits, _subtract(new, y), new))
    return Wide(*parts(bits.get()))
