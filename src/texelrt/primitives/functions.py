"""Scalar functions that are right for every input, built on what all shader languages promise.

Special values are found by their bits and put in by `select`, since a compiler may assume that no
arithmetic meets them. Tests on a constant operand fold away, so `power(x, 2)` is one product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from texelrt.primitives.expr import (
    FALSE,
    TRUE,
    Expr,
    Operand,
    apply,
    const,
    fma,
    fold,
    index_value,
    select,
)
from texelrt.sizes.index import Index

_SIGN = 0x80000000
_INFINITY = 0x7F800000
_FRACTION = 0x007FFFFF
_LN2 = math.log(2)


def _like(x: Expr, value: Operand) -> Expr:
    return value if isinstance(value, Expr) else const(value, x.type)


def magnitude_bits(x: Expr) -> Expr:
    return x.bitcast("u32") & 0x7FFFFFFF


def is_nan(x: Expr) -> Expr:
    return magnitude_bits(x) > _INFINITY if x.type == "f32" else FALSE


def is_inf(x: Expr) -> Expr:
    return magnitude_bits(x).eq(_INFINITY)


def is_finite(x: Expr) -> Expr:
    return magnitude_bits(x) < _INFINITY


def sign_bit(x: Expr) -> Expr:
    return x.bitcast("i32") < 0


def absolute(x: Expr) -> Expr:
    return apply("abs", x) if x.type == "f32" else select(x < 0, -x, x)


def copy_sign(magnitude: Expr | float, sign: Expr) -> Expr:
    bits = magnitude_bits(_like(sign, magnitude)) | (sign.bitcast("u32") & _SIGN)
    return bits.bitcast("f32")


def _keeping_nan(x: Expr, value: Expr) -> Expr:
    return select(is_nan(x), x, value)


def relu(x: Expr) -> Expr:
    # As integers, the negative floats other than NaN are those up to minus infinity.
    return select(x.bitcast("i32") <= _SIGN | _INFINITY if x.type == "f32" else x < 0, 0, x)


def maximum(a: Expr, b: Operand) -> Expr:
    """The larger value, or NaN if either is."""
    b = _like(a, b)
    return a | b if a.type == "bool" else _keeping_nan(a, select((a < b) | is_nan(b), b, a))


def minimum(a: Expr, b: Operand) -> Expr:
    b = _like(a, b)
    return a & b if a.type == "bool" else _keeping_nan(a, select((b < a) | is_nan(b), b, a))


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    """NaN stays, and `high` wins where the bounds cross."""
    raised = select(x < low, low, x)
    return _keeping_nan(x, select(raised > high, high, raised))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule, from the highest power down."""
    result = const(coefficients[0], "f32")
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def _is_signed(x: Expr) -> bool:
    return x.type in ("i32", "i64")


def divide(a: Expr, b: Expr) -> Expr:
    """Integers round toward zero, and give 0 for a divisor of 0."""
    if a.type != "f32":
        # The lowest integer over -1 overflows, which shaders leave undefined.
        flips = b.eq(-1) if _is_signed(b) else FALSE
        return select(b.eq(0), 0, select(flips, -a, a / select(b.eq(0) | flips, 1, b)))
    if b.op == "const" and 2.0**-126 <= abs(b.constant) <= 2.0**126:
        if abs(math.frexp(b.constant)[0]) == 0.5:
            return a * (1 / float(b.constant))
        if not b.constant.is_integer():
            return a / b
    if b.op == "const" and math.isinf(b.constant):
        return select(is_finite(a), copy_sign(0.0, a if b.constant > 0 else -a), math.nan)
    # Drivers multiply by a reciprocal. That of a huge divisor underflows, and a whole quotient
    # can come out just below itself, which a Floor would then turn into the wrong number.
    scale = select(absolute(b) > 2.0**126, 0.25, 1.0)
    quotient = a * scale / (b * scale)
    whole = apply("round", quotient)
    quotient = select((whole * b).eq(a) & is_finite(b), whole, quotient)
    return select(magnitude_bits(b).eq(0), a * copy_sign(math.inf, b), quotient)


def significand_and_exponent(x: Expr) -> tuple[Expr, Expr]:
    """The integers for which |x| = significand * 2 ** (exponent - 150)."""
    bits = magnitude_bits(x)
    return select(bits > _FRACTION, bits & _FRACTION | 2**23, bits), apply("max", bits >> 23, 1)


def remainder(a: Expr, b: Expr) -> Expr:
    """What `divide` leaves over, with the sign of `a`. It is exact, as C's `fmod` is."""
    if a.type != "f32":
        return select(b.eq(0), 0, a - divide(a, b) * b)
    (top, high), (bottom, low) = significand_and_exponent(a), significand_and_exponent(b)
    bottom, gap = apply("max", bottom, 1), apply("max", high, low) - low

    def reduced(value: Expr) -> Expr:
        return value - value / bottom * bottom

    def step(at: Index, rest: Expr) -> Expr:  # long division, 8 bits at a time
        return reduced(rest << apply("min", gap - index_value(at * 8).cast("u32"), 8))

    rest = fold(32, reduced(top), step, ((gap + 7) >> 3).cast("i32"))
    # Scaled by its exponent's bits, since a compiler may reorder factors until they overflow.
    bits = rest.cast("f32").bitcast("u32")
    size = select(rest.ne(0) & ((bits >> 23) + low > 150), bits + ((low - 150) << 23), 0)
    result = select(magnitude_bits(a) < magnitude_bits(b), a, copy_sign(size.bitcast("f32"), a))
    return select(is_finite(a) & ~is_nan(b) & magnitude_bits(b).ne(0), result, math.nan)


def modulo(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of `b`."""
    rest = remainder(a, b)
    # Written so that, on sizes, it never asks whether the remainder is zero: that would be a guard.
    result = select(select(b < 0, 0, rest) < select(b < 0, rest, 0), rest + b, rest)
    return copy_sign(result, b) if a.type == "f32" else result


def sqrt(x: Expr) -> Expr:
    ordinary = x.bitcast("u32") - 1 < _INFINITY - 1  # positive and finite
    return select(ordinary, apply("sqrt", x), select(x < 0, math.nan, x))


def _decay(x: Expr) -> Expr:
    return select(x < -104.0, 0.0, apply("exp", x))


def decay(x: Expr) -> Expr:
    """exp(x) for an x that is not positive, where nothing can overflow."""
    return _keeping_nan(x, _decay(x))  # the built-in need not


def exp(x: Expr) -> Expr:
    return _keeping_nan(x, select(x > 88.72283, math.inf, _decay(x)))


def expm1(x: Expr) -> Expr:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(8, 0, -1)])
    return select(absolute(x) < 0.5, series, exp(x) - 1)


def _log_near_one(offset: Expr, terms: int = 5) -> Expr:
    """log(1 + offset). Near 1 the built-in promises only an absolute error."""
    ratio = offset / (2 + offset)
    return ratio * polynomial(ratio * ratio, [2 / n for n in range(2 * terms - 1, 0, -2)])


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """The whole `n` and small `offset` for which |x| = (1 + offset) * 2 ** n."""
    bits = magnitude_bits(x).bitcast("i32")
    subnormal = bits <= _FRACTION
    bits = select(subnormal, bits.cast("f32").bitcast("i32"), bits)
    n = (bits - const(math.sqrt(0.5), "f32").bitcast("i32")) >> 23
    return (n - select(subnormal, 149, 0)).cast("f32"), (bits - (n << 23)).bitcast("f32") - 1


def _with_log_edges(x: Expr, value: Expr) -> Expr:
    value = select(sign_bit(x), math.nan, select(is_finite(x), value, x))
    return select(magnitude_bits(x).eq(0), -math.inf, value)


def log(x: Expr) -> Expr:
    n, offset = _log_parts(x)
    return _with_log_edges(x, fma(n, _LN2, _log_near_one(offset)))


def log1p(x: Expr) -> Expr:
    n, offset = _log_parts(1 + x)
    value = fma(n, _LN2, _log_near_one(select(n.eq(0), x, offset)))
    return _with_log_edges(1 + x, select(absolute(x) < 2.0**-25, x, value))


def _product_of_squares(x: Expr, count: Expr, bits: int) -> Expr:
    result = const(1, x.type)
    for bit in range(bits):
        result, x = select(((count >> bit) & 1).eq(1), result * x, result), x * x
    return result


def power(x: Expr, y: Expr) -> Expr:
    """C's `pow`, for a float `x` and any `y`. Small whole powers multiply, and so are exact."""
    if y is const(0.5, "f32"):
        return sqrt(x)
    given, y = y, y.cast("f32")
    whole = apply("floor", y).eq(y)
    odd = whole & apply("floor", y * 0.5).ne(y * 0.5) if given is y else (given & 1).eq(1)
    product = _product_of_squares(x, apply("min", absolute(y), 63.0).cast("u32"), 6)
    product = select(y < 0, divide(const(1, "f32"), product), product)
    multiplies = whole & (absolute(y) < 64) & ~is_nan(y)
    if multiplies is TRUE:
        return product

    n, offset = _log_parts(x)
    exponent = y * fma(_log_near_one(offset), 1 / _LN2, n)
    exponent = select(is_inf(x), copy_sign(256.0, y), exponent)
    exponent = select(magnitude_bits(x).eq(0), copy_sign(256.0, -y), exponent)
    size = select(exponent >= 128.0, math.inf, apply("exp2", apply("max", exponent, -256.0)))
    size = select(absolute(x).eq(1), 1.0, size)
    invalid = is_nan(x) | (is_nan(y) & x.ne(1)) | ((x < 0) & is_finite(x) & ~whole)
    general = select(invalid, math.nan, select(odd, copy_sign(size, x), size))
    return select(multiplies, product, general)


def integer_power(x: Expr, y: Expr) -> Expr:
    """It wraps around, and a negative power rounds toward zero."""
    count, width = absolute(y), 64 if y.type in ("i64", "u64") else 32

    def step(at: Index, result: Expr) -> Expr:
        bit = (count >> index_value(width - 1 - at).cast(y.type)) & 1
        return result * result * select(bit.eq(1), x, 1)

    if count.op == "const":
        result = _product_of_squares(x, count, min(width, count.constant.bit_length()))
    else:
        result = fold(width, const(1, x.type), step)
    return select((y < 0) & absolute(x).ne(1), 0, result)


# From here on the functions are fused into products, so each operation counts. They bound their
# input with the plain `min`, and leave a NaN to the branch that a false comparison chooses.


def sigmoid(x: Expr) -> Expr:
    return _keeping_nan(x, _logistic(x))


def _logistic(x: Expr) -> Expr:
    small = apply("exp", -absolute(x))
    return select(x < 0, small, 1.0) / (1 + small)


def tanh(x: Expr) -> Expr:
    """The built-in may give NaN for large inputs. Near zero the series avoids cancellation."""
    small = apply("exp", -2 * apply("min", absolute(x), 20.0))
    series = x * polynomial(x * x, [62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1])
    return select(_reaches(x, 0.25), copy_sign((1 - small) / (1 + small), x), series)


def _reaches(x: Expr, size: float) -> Expr:
    """Whether |x| >= size, which is false for NaN whatever a compiler assumes."""
    bits = const(size, "f32").bitcast("u32")
    return magnitude_bits(x) - bits <= _INFINITY - bits


# log2(erfc(x)) / x, fitted for the least absolute error in erfc. It keeps falling until that is 0.
_LOG_ERFC = (
    -4.06104482e-05, 0.00041192348, -0.00139712577, -0.000899904291,
    0.0283420309, -0.148513019, -0.918411374, -1.62790883,
)  # fmt: skip


def _erfc_of_magnitude(x: Expr, unit: float = 1.0, power: float = 0.0) -> Expr:
    """`erfc(|x| * unit) * 2 ** power`, to within 1e-7, with no division."""
    size = apply("min", absolute(x), 8.0 / unit)
    scaled = [c * unit ** (len(_LOG_ERFC) - at) for at, c in enumerate(_LOG_ERFC)]
    return apply("exp2", polynomial(size, [*scaled, power]))


def erf(x: Expr) -> Expr:
    series = x * polynomial(x * x, [2 / math.sqrt(math.pi) / n for n in (10, -3, 1)])
    return select(_reaches(x, 0.125), copy_sign(1 - _erfc_of_magnitude(x), x), series)


def gelu(x: Expr, unit: float = 0.5**0.5, gain: float = 1.0) -> Expr:
    """`gain * x * (1 + erf(x * unit)) / 2`."""
    tail = _erfc_of_magnitude(x, unit, math.log2(gain / 2))
    return x * select(x < 0, tail, gain - tail)


def gelu_tanh(x: Expr) -> Expr:
    near = apply("min", apply("max", x, -20.0), 20.0)
    gain = 2 * math.sqrt(2 / math.pi)
    return x * _logistic(near * fma(near * near, gain * 0.044715, gain))


def softplus(x: Expr) -> Expr:
    return relu(x) + _log_near_one(_decay(-absolute(x)), terms=7)


def mish(x: Expr) -> Expr:
    grown = _decay(apply("min", x, 20.0))
    gate = grown * (grown + 2)
    return x * (gate / (gate + 2))
