"""Scalar functions that are right for every input, built on what all shader languages promise."""

from __future__ import annotations

import math
from collections.abc import Sequence

from texelrt.primitives.expr import FALSE, Expr, Operand, apply, const, select


def _magnitude_bits(x: Expr) -> Expr:
    return x.bitcast("u32") & 0x7FFFFFFF


def is_nan(x: Expr) -> Expr:
    """Tests the bits, since a compiler may assume that `x == x`."""
    return _magnitude_bits(x) > 0x7F800000 if x.type == "f32" else FALSE


def is_inf(x: Expr) -> Expr:
    return _magnitude_bits(x).eq(0x7F800000)


def absolute(x: Expr) -> Expr:
    return apply("abs", x) if x.type == "f32" else select(x < 0, -x, x)


def copy_sign(magnitude: Expr, sign: Expr) -> Expr:
    return (_magnitude_bits(magnitude) | (sign.bitcast("u32") & 0x80000000)).bitcast("f32")


def maximum(a: Expr, b: Operand) -> Expr:
    """The larger value, or NaN if either is."""
    other = b if isinstance(b, Expr) else const(b, a.type)
    return a | other if a.type == "bool" else select((a < other) | is_nan(other), other, a)


def minimum(a: Expr, b: Operand) -> Expr:
    other = b if isinstance(b, Expr) else const(b, a.type)
    return a & other if a.type == "bool" else select((other < a) | is_nan(other), other, a)


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule, from the highest power down."""
    result = const(coefficients[0], "f32")
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result


def exp(x: Expr) -> Expr:
    return apply("exp", x)


def log(x: Expr) -> Expr:
    return apply("log", x)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def sigmoid(x: Expr) -> Expr:
    small = exp(-absolute(x))
    return select(x < 0, small, 1.0) / (1 + small)


def tanh(x: Expr) -> Expr:
    """The built-in may give NaN for large inputs. Near zero the series avoids cancellation."""
    small = exp(-2 * absolute(x))
    series = x * polynomial(x * x, [62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1])
    return select(absolute(x) < 0.25, series, copy_sign((1 - small) / (1 + small), x))


def erfc_of_magnitude(x: Expr) -> Expr:
    """erfc(|x|) to within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.3275911 * absolute(x))
    series = polynomial(t, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592])
    return series * t * exp(-(x * x))


def erf(x: Expr) -> Expr:
    series = x * (2 / math.sqrt(math.pi)) * polynomial(x * x, [1 / 10, -1 / 3, 1])
    return select(absolute(x) < 0.125, series, copy_sign(1 - erfc_of_magnitude(x), x))
