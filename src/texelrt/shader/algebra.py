"""Keeps a driver from regrouping arithmetic, in a language that has no word to forbid it.

Drivers treat floats as real numbers: `1 - x + 1e-8` becomes `(1 + 1e-8) - x`, and `x - x` becomes
zero even for NaN. An operand is hidden from them by adding, to its bits, a zero that is known only
at run time. The multiply-adds of sums and polynomials need none, so inner loops pay nothing.
"""

from __future__ import annotations

from texelrt.shader.ir import Shader, Value, walk

STRICT = ("add", "sub", "mul", "div")
_TRANSPARENT = ("select", "neg", "abs", "min", "max")
_OPAQUE = ("const", "bitcast", "cast", "extract")
# What a driver can see of how a value was made.
_NOTHING, _FREE_ARITHMETIC, _STRICT_ARITHMETIC = range(3)


def operands_to_hide(shader: Shader) -> set[tuple[Value, int]]:
    """Each as an instruction, and a position among its arguments."""
    seen: dict[Value, int] = {}
    hidden: set[tuple[Value, int]] = set()
    for value in walk(shader.body):
        if value.op in _TRANSPARENT:
            seen[value] = max(seen.get(arg, _NOTHING) for arg in value.args)
        elif value.type == "f32" and value.op not in _OPAQUE:
            seen[value] = _STRICT_ARITHMETIC if value.op in STRICT else _FREE_ARITHMETIC
        if value.op not in (*_TRANSPARENT, "bitcast", "store", "pack_half"):
            # Strict arithmetic is kept apart from what feeds it, and from what it feeds.
            least = _FREE_ARITHMETIC if value.op in STRICT else _STRICT_ARITHMETIC
            hidden |= {
                (value, at)
                for at, arg in enumerate(value.args)
                if arg.type == "f32"
                and (seen.get(arg, _NOTHING) >= least or _is_zero_factor(value, at))
            }
        if _cancels(value):
            hidden.add((value, 1))
            hidden.discard((value, 0))
    return hidden


def _is_zero_factor(value: Value, at: int) -> bool:
    """From a literal zero a driver would tell the result, though the other operand be NaN."""
    operand = value.args[at]
    multiplies = value.op in ("mul", "div", "fma") and at < 2
    return multiplies and operand.op == "const" and operand.number == 0


def _cancels(value: Value) -> bool:
    """`x - x`, `x / x` or `-x + x`. Hiding both sides would leave them equal."""
    if value.type != "f32" or value.op not in ("add", "sub", "div"):
        return False
    a, b = (arg.args[0] if arg.op == "neg" else arg for arg in value.args)
    return a is b
