"""Elementwise operators on numbers and booleans."""

from __future__ import annotations

import operator
from collections.abc import Callable

from texelrt.errors import ModelError, UnsupportedError
from texelrt.ops.table import Call, op
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import elementwise
from texelrt.primitives.expr import Expr, const, select
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import BOOL, DType


def unary(name: str, function: Callable[[Expr], Expr], dtype: DType | None = None) -> None:
    op(name, word="unary_{}")(lambda call, x: elementwise(function, x, dtype=dtype))


def binary(name: str, function: Callable[[Expr, Expr], Expr], dtype: DType | None = None) -> None:
    @op(name, word="binary_{}")
    def lower(call: Call, a: Tensor, b: Tensor) -> Tensor:
        if a.type != b.type:
            raise ModelError(f"its inputs have different types, {a.dtype} and {b.dtype}")
        return elementwise(function, a, b, dtype=dtype)


def divide(a: Expr, b: Expr) -> Expr:
    return a / b if a.type == "f32" else select(b.eq(0), 0, a / select(b.eq(0), 1, b))


def modulo(a: Expr, b: Expr) -> Expr:
    rest = a - divide(a, b) * b
    return select(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


unary("Neg", operator.neg)
unary("Not", operator.invert)
unary("Sqrt", fn.sqrt)
unary("Exp", fn.exp)
unary("Erf", fn.erf)
unary("Tanh", fn.tanh)
unary("Sigmoid", fn.sigmoid)
unary("Relu", lambda x: fn.maximum(x, 0))
unary("IsNaN", fn.is_nan, BOOL)
binary("Add", operator.add)
binary("Sub", operator.sub)
binary("Mul", operator.mul)
binary("Div", divide)
binary("Mod", modulo)
binary("And", operator.and_)
binary("Equal", Expr.eq, BOOL)
binary("GreaterOrEqual", operator.ge, BOOL)


@op("Pow", word="binary_{}")
def power(call: Call, base: Tensor, exponent: Tensor) -> Tensor:
    def element(x: Expr, y: Expr) -> Expr:
        if y is const(2, y.type):
            return x * x
        raise UnsupportedError("only squares have a GPU form")

    return elementwise(element, base, exponent)


@op("Where")
def where(call: Call, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return elementwise(select, condition, then, otherwise, dtype=then.dtype)


@op("Clip", word="unary_{}")
def clip(call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    def element(value: Expr) -> Expr:
        for limit, bound, name in ((fn.maximum, low, "min"), (fn.minimum, high, "max")):
            if bound is not None:
                value = limit(value, bound[[0] * bound.rank])
            elif name in call.node.attributes:
                value = limit(value, call.attribute(name))
        return value

    return elementwise(element, x)
