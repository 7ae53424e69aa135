"""Circular and hyperbolic functions. The built-ins promise too few digits, on too few inputs."""

from __future__ import annotations

import math

from texelrt.primitives import functions as fn
from texelrt.primitives.expr import Expr, apply, const, select

# The bits of 1 / (2 pi), after one word of zeros.
_TURNS = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA)
_LN2 = math.log(2)


def _turns(x: Expr) -> Expr:
    """The fraction of |x| / (2 pi), in 64 bits. Integers are safe from a compiler's algebra."""
    significand, exponent = fn.significand_and_exponent(x)
    start = apply("max", exponent, 118) - 118  # the earlier bits only add whole turns
    words = []
    for first in range(4):
        word = const(_TURNS[first], "u32")
        for skipped in range(1, 5):
            word = select(start >= 32 * skipped, const(_TURNS[first + skipped], "u32"), word)
        words.append(word)
    shift = start & 31
    high, low, rest = (words[at] << shift | words[at + 1] >> 1 >> (31 - shift) for at in range(3))
    carry = (significand.cast("f32") * 2.0**-32 * rest.cast("f32")).cast("u32")
    return significand.cast("u64") * (high.cast("u64") << 32 | low.cast("u64")) + carry.cast("u64")


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The quarter turns in |x|, and the sine and cosine of what is left."""
    turns, small = _turns(x), fn.absolute(x) < math.pi / 4
    high, low = (turns >> 32).cast("u32"), turns.cast("u32")
    quarters = (high + 2**29) >> 30
    left = (high - (quarters << 30)).bitcast("i32").cast("f32") + low.cast("f32") * 2.0**-32
    angle = select(small, fn.absolute(x), left * (math.tau * 2.0**-32))
    sine, cosine = (
        fn.polynomial(angle * angle, [(-1) ** (n // 2) / math.factorial(n) for n in powers])
        for powers in (range(9, 0, -2), range(10, -1, -2))
    )
    return select(small, 0, quarters), angle * sine, cosine


def _signed(x: Expr, negative: Expr, value: Expr) -> Expr:
    return select(fn.is_finite(x), select(negative, -value, value), math.nan)


def sin(x: Expr) -> Expr:
    quarters, sine, cosine = _reduced(x)
    return _signed(x, (quarters >= 2) ^ fn.sign_bit(x), select((quarters & 1).eq(0), sine, cosine))


def cos(x: Expr) -> Expr:
    quarters, sine, cosine = _reduced(x)
    return _signed(x, quarters - 1 < 2, select((quarters & 1).eq(0), cosine, sine))


def tan(x: Expr) -> Expr:
    quarters, sine, cosine = _reduced(x)
    odd = (quarters & 1).eq(1)
    return _signed(x, odd ^ fn.sign_bit(x), select(odd, cosine, sine) / select(odd, sine, cosine))


def _angle(rise: Expr, run: Expr) -> Expr:
    """The angle of a point with no negative coordinate."""
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    far = slope > math.tan(math.pi / 8)
    t = select(far, (slope - 1) / (slope + 1), slope)
    series = t * fn.polynomial(t * t, [(-1) ** (n // 2) / n for n in range(17, 0, -2)])
    angle = series + select(far, math.pi / 4, 0.0)
    return select(steep, math.pi / 2 - angle, angle)


def _other_side(x: Expr) -> Expr:
    return fn.sqrt((1 - x) * (1 + x))


def _within_one(x: Expr, value: Expr) -> Expr:
    return select(fn.magnitude_bits(x) <= fn.magnitude_bits(const(1, "f32")), value, math.nan)


def asin(x: Expr) -> Expr:
    return _within_one(x, fn.copy_sign(_angle(fn.absolute(x), _other_side(x)), x))


def acos(x: Expr) -> Expr:
    angle = _angle(_other_side(x), fn.absolute(x))
    return _within_one(x, select(x < 0, math.pi - angle, angle))


def atan(x: Expr) -> Expr:
    angle = _angle(apply("min", fn.absolute(x), 1e30), const(1, "f32"))
    return select(fn.is_nan(x), x, fn.copy_sign(angle, x))


def _half_exponentials(x: Expr) -> tuple[Expr, Expr]:
    """exp(|x|) / 2, which is finite for a little longer than exp(|x|), and exp(-|x|) / 2."""
    return fn.exp(fn.absolute(x) - _LN2), 0.5 * fn.decay(-fn.absolute(x))


def sinh(x: Expr) -> Expr:
    large, small = _half_exponentials(x)
    series = x * fn.polynomial(x * x, [1 / math.factorial(n) for n in range(9, 0, -2)])
    return select(fn.absolute(x) < 1, series, fn.copy_sign(large - small, x))


def cosh(x: Expr) -> Expr:
    large, small = _half_exponentials(x)
    return select(fn.absolute(x) < 2.0**-12, 1.0, large + small)


def _log_of_sum(size: Expr, excess: Expr) -> Expr:
    """log(1 + excess), where `excess` tends to 2 * size but overflows on the way."""
    huge = size > 2.0**26
    return fn.log1p(select(huge, size, excess)) + select(huge, _LN2, 0.0)


def asinh(x: Expr) -> Expr:
    size = fn.absolute(x)
    return fn.copy_sign(_log_of_sum(size, size + x * x / (1 + fn.sqrt(1 + x * x))), x)


def acosh(x: Expr) -> Expr:
    return select(x < 1, math.nan, _log_of_sum(x, (x - 1) + fn.sqrt((x - 1) * (x + 1))))


def atanh(x: Expr) -> Expr:
    size = fn.absolute(x)
    value = select(size < 1, 0.5 * fn.log1p(2 * size / (1 - size)), math.inf)
    return _within_one(x, fn.copy_sign(value, x))
