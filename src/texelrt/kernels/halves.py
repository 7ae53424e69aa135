"""Packs floats as halves. Few devices promise what becomes of one that a half cannot hold."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from texelrt.kernels.context import ShaderContext
from texelrt.kernels.scalars import Scalar, narrow
from texelrt.shader.ir import Value

_INFINITY = 0x7F800000
_OVERFLOW = 0x477FF000  # the bits of 65520, the least float that rounds to an infinite half

# What a kernel's status word says, in place of an error's message.
LARGE_RESULT, LARGE_FACTOR = "a result overflows a half", "a factor overflows a half"


def watch(context: ShaderContext, values: Sequence[Scalar], message: str) -> None:
    """Reports a finite value that a half cannot hold. An infinite one loses nothing."""
    if excesses := _excesses(values):
        _report(context, reduce(partial(context.b.apply, "min"), excesses), message)


class Watch:
    """`watch` for a product's factors. A branch in its loop would cost a third of the time."""

    def __init__(self, context: ShaderContext) -> None:
        self._context, self._has_values = context, False
        self._least = context.b.variable(context.b.const(-1, "u32"))

    def add(self, values: Sequence[Value]) -> None:
        if excesses := _excesses(values):
            least = reduce(partial(self._context.b.apply, "min"), excesses, self._least.get())
            self._least.set(least)
            self._has_values = True

    def report(self) -> None:
        if self._has_values:
            _report(self._context, self._least.get(), LARGE_FACTOR)


def _excesses(values: Sequence[Scalar]) -> list[Value]:
    """Shifting drops the sign, and subtracting wraps the values that fit around to the top."""
    floats = dict.fromkeys(x for x in map(narrow, values) if not _is_half(x))
    return [(value.bitcast("u32") << 1) - 2 * _OVERFLOW for value in floats]


def _report(context: ShaderContext, least: Value, message: str) -> None:
    context.fail_if(least < 2 * (_INFINITY - _OVERFLOW), message)


def _is_half(value: Value) -> bool:
    if value.op == "select":
        return _is_half(value.args[1]) and _is_half(value.args[2])
    if value.op == "mul" and value.args[1].op == "const":
        return abs(value.args[1].number) <= 1 and _is_half(value.args[0])
    if value.op == "const":
        return not _OVERFLOW <= value.data & 0x7FFFFFFF < _INFINITY
    return value.op == "extract" and value.args[0].op == "unpack_half"


def to_halves(context: ShaderContext, values: Sequence[Scalar]) -> list[Value]:
    """Two to a word."""
    b, floats = context.b, list(map(narrow, values))
    pairs = zip(floats[::2], [*floats[1::2], b.const(0, "f32")], strict=False)
    pack = b.pack_half if context.capabilities.rounds_halves else _pack_any
    return [pack(*pair) for pair in pairs]


def _pack_any(low: Value, high: Value) -> Value:
    b = low.builder
    if (word := b.already_packed(low, high)) is not None:
        return word
    finite, special = [], b.const(0, "u32")
    for shift, value in ((0, low), (16, high)):
        bits = value.bitcast("u32")
        size = bits & 0x7FFFFFFF
        fits, is_number = size < _OVERFLOW, size <= _INFINITY
        code = bits >> 16 & 0x8000 | b.select(is_number, b.const(0x7C00, "u32"), 0x7E00)
        finite.append(b.select(fits, value, 0.0))
        special |= b.select(fits, 0, code << shift)
    return b.pack_half(*finite) | special
