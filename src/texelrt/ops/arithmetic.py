"""Elementwise operators on numbers and booleans."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from texelrt.errors import UnsupportedError
from texelrt.ops.checks import choice, scalar
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives import trigonometry, types
from texelrt.primitives.compose import elementwise, needing
from texelrt.primitives.expr import Expr, apply, const, select
from texelrt.primitives.tensor import Need, Tensor
from texelrt.primitives.types import BOOL, DType

Binary = Callable[[Expr, Expr], Expr]


def unary(name: str, function: Callable[[Expr], Expr], dtype: DType | None = None) -> None:
    op(name, word="unary_{}")(lambda call, x: elementwise(function, x, dtype=dtype))


def periodic(name: str, function: Callable[[Expr], Expr]) -> None:
    op(name, word="unary_{}")(lambda call, x: elementwise(function, needing(Need.ANGLE, x)))


def stepwise(name: str) -> None:
    @op(name, word="unary_{}")
    def lower(call: Call, x: Tensor) -> Tensor:
        return elementwise(partial(apply, name.lower()), needing(Need.DECISION, x))


def binary(name: str, function: Binary, dtype: DType | None = None) -> None:
    op(name, word="binary_{}")(lambda call, a, b: elementwise(function, a, b, dtype=dtype))


def comparison(name: str, test: Binary) -> None:
    binary(name, lambda a, b: test(a, b) & ~(fn.is_nan(a) | fn.is_nan(b)), BOOL)


def variadic(name: str, function: Binary) -> None:
    op(name, word="binary_{}")(lambda call, *inputs: _tree(function, inputs))


def _tree(function: Binary, inputs: Sequence[Tensor]) -> Tensor:
    """Combines in pairs, so that a kernel can end wherever its bindings run out."""
    half = len(inputs) // 2
    if not half:
        return inputs[0]
    return elementwise(function, _tree(function, inputs[:half]), _tree(function, inputs[half:]))


def _sign(x: Expr) -> Expr:
    sign = select(x > 0, const(1, x.type), select(x < 0, const(-1, x.type), 0))
    return select(fn.is_nan(x), x, sign)


def _equal(a: Expr, b: Expr) -> Expr:
    return ~(a ^ b) if a.type == "bool" else a.eq(b)


unary("Abs", fn.absolute)
unary("Neg", operator.neg)
unary("Sign", _sign)
stepwise("Floor")
stepwise("Ceil")
stepwise("Round")
unary("Reciprocal", lambda x: fn.divide(const(1, "f32"), x))
unary("Sqrt", fn.sqrt)
unary("Exp", fn.exp)
unary("Expm1", fn.expm1)
unary("Log", fn.log)
unary("Log1p", fn.log1p)
unary("Erf", lambda x: fn.erf(x.cast("f32")).cast(x.type))  # opset 9 takes integers
periodic("Sin", trigonometry.sin)
periodic("Cos", trigonometry.cos)
periodic("Tan", trigonometry.tan)
unary("Asin", trigonometry.asin)
unary("Acos", trigonometry.acos)
unary("Atan", trigonometry.atan)
unary("Sinh", trigonometry.sinh)
unary("Cosh", trigonometry.cosh)
unary("Asinh", trigonometry.asinh)
unary("Acosh", trigonometry.acosh)
unary("Atanh", trigonometry.atanh)
unary("Not", operator.invert)
unary("BitwiseNot", operator.invert)
unary("IsNaN", fn.is_nan, BOOL)
binary("Add", operator.add)
binary("Sub", operator.sub)
binary("Mul", operator.mul)
binary("Div", fn.divide)
binary("And", operator.and_)
binary("Or", operator.or_)
binary("Xor", operator.xor)
binary("BitwiseAnd", operator.and_)
binary("BitwiseOr", operator.or_)
binary("BitwiseXor", operator.xor)
comparison("Equal", _equal)
comparison("Less", operator.lt)
comparison("LessOrEqual", operator.le)
comparison("Greater", operator.gt)
comparison("GreaterOrEqual", operator.ge)
variadic("Sum", operator.add)
variadic("Max", fn.maximum)
variadic("Min", fn.minimum)


@op("Mean", word="binary_{}")
def mean(call: Call, *inputs: Tensor) -> Tensor:
    return elementwise(lambda total: total / len(inputs), _tree(operator.add, inputs))


@op("IsInf", word="unary_{}")
def is_inf(call: Call, x: Tensor) -> Tensor:
    negative, positive = (
        const(call.attribute(name, 1), "bool") for name in ("detect_negative", "detect_positive")
    )
    return elementwise(
        lambda value: fn.is_inf(value) & select(fn.sign_bit(value), negative, positive),
        x,
        dtype=BOOL,
    )


@op("Mod", word="binary_{}")
def mod(call: Call, a: Tensor, b: Tensor) -> Tensor:
    function = choice(call, "fmod", 0, {0: fn.modulo, 1: fn.remainder})
    return elementwise(function, needing(Need.ANGLE, a) if a.type == "f32" else a, b)


@op("Pow", word="binary_{}")
def power(call: Call, base: Tensor, exponent: Tensor) -> Tensor:
    return elementwise(fn.power if base.type == "f32" else _integer_power, base, exponent)


def _integer_power(x: Expr, y: Expr) -> Expr:
    if y.type == "f32":
        # The root of an integer would have to be exact before it is cut to an integer again.
        whole = apply("floor", y).eq(y) & (fn.absolute(y) < 2.0**31)
        message = "an integer can be raised only to a whole power on a GPU"
        if whole is ex.FALSE:
            raise UnsupportedError(message)
        y = ex.require(whole, y, message).cast("i32")
    return fn.integer_power(x, y)


@op("BitShift", word="binary_{}")
def bit_shift(call: Call, x: Tensor, counts: Tensor) -> Tensor:
    left = choice(call, "direction", None, {"LEFT": True, "RIGHT": False})

    def element(value: Expr, count: Expr) -> Expr:
        valid = (count >= 0) & (count < types.bits(x.dtype))
        count = select(valid, count, 0)
        if left:
            return select(valid, value << count, 0)
        return select(valid, value >> count, select(value < 0, const(-1, x.type), 0))

    return elementwise(element, x, counts)


@op("Where")
def where(call: Call, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return elementwise(select, condition, then, otherwise, dtype=then.dtype)


@op("Clip", word="unary_{}")
def clip(call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    def bound(given: Tensor | None, name: str, absent: ex.Reduction) -> Expr:
        if given is not None:
            return scalar(given, name)
        value = call.attribute(name, math.nan)
        return ex.identity(absent, x.type) if math.isnan(value) else const(value, x.type)

    bounds = bound(low, "min", "max"), bound(high, "max", "min")
    return elementwise(lambda value: fn.clamp(value, *bounds), x)
