"""Quantized weights as shader values."""

from __future__ import annotations

from operator import is_

from texelrt.kernels.context import ShaderContext
from texelrt.shader.ir import Value


def shared_scaling(weights: list[Value]) -> tuple[Value, ...]:
    """The scale, and the offset if any, that make them all from their codes. Or else nothing."""
    first = weights[0]
    alike = (x.op == first.op and all(map(is_, x.args[1:], first.args[1:])) for x in weights)
    return first.args[1:] if first.op in ("mul", "fma") and all(alike) else ()


def without_cast(context: ShaderContext, weight: Value) -> Value:
    """The same weight, where casts are slow: a code's bits go straight into a float's."""
    b = context.b
    if not context.capabilities.slow_casts:
        return weight
    if weight.op in ("fma", "mul"):
        return b.apply(weight.op, without_cast(context, weight.args[0]), *weight.args[1:])
    code, zero = weight, 0.0
    if weight.op == "sub" and weight.args[1].op == "const" and weight.args[1].number in range(256):
        code, zero = weight.args[0], weight.args[1].number
    if code.op != "cast" or (field := _field(code.args[0])) is None:
        return weight
    word, shift, mask, offset = field
    if mask << shift >= 2**23:
        word, shift = word >> shift // 8 * 8, shift % 8
    base = 2.0 ** (23 - shift)
    placed: Value = word & mask << shift | b.const(base, "f32").bitcast("u32")
    return placed.bitcast("f32") - (base + zero + offset)


def _field(code: Value) -> tuple[Value, int, int, int] | None:
    """The parts of `(word >> shift & mask) - offset`, if that is the value of a code."""
    if code.op not in ("and", "shr") or code.args[1].op != "const":
        return None
    word, number = code.args[0], code.args[1].data
    if (code.op, code.type) == ("and", "u32") and number <= 255:
        shifted = word.op == "shr" and word.args[1].op == "const"
        return (word.args[0], word.args[1].data, number, 0) if shifted else (word, 0, number, 0)
    if (code.op, code.type, number, word.op) != ("shr", "i32", 24, "bitcast"):
        return None
    word, left = word.args[0], 0
    if word.op == "shl" and word.args[1].op == "const" and word.args[1].data in (8, 16, 24):
        word, left = word.args[0], word.args[1].data
    # Turning its sign bit adds 128 to a signed byte.
    return (word ^ 0x80808080, 24 - left, 255, 128) if word.type == "u32" else None


def bound(weight: Value) -> Value:
    """A value of at least its magnitude, which the weights of a block share; or else itself."""
    b = weight.builder
    if (most := _largest(weight)) is not None:
        return b.const(most, "f32")
    if weight.op not in ("mul", "fma") or (most := _largest(weight.args[0])) is None:
        return weight
    scale, *offset = (b.apply("abs", arg) for arg in weight.args[1:])
    return b.apply("fma", scale, most, *offset) if offset else scale * most


def _largest(code: Value) -> float | None:
    """The magnitude that a float made from a few bits cannot pass."""
    if code.op == "sub":
        a, b = (abs(x.number) if x.op == "const" else _largest(x) for x in code.args)
        return None if a is None or b is None else a + b
    bits = code.args[0] if code.op == "cast" else None
    if bits is None or bits.op not in ("and", "shr") or bits.args[1].op != "const":
        return None
    number: int = bits.args[1].data
    most = number if bits.op == "and" else 2 ** (32 - number - (bits.type == "i32"))
    return float(most) if 0 <= most <= 255 else None
