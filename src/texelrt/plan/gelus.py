"""Restates a GELU that is written out, which then takes less than half of the instructions.

`erf` and `tanh` take pains over the digits near zero, and adding 1 throws those away.
"""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map, Tensor
from texelrt.primitives.walk import ancestors, definition, loads, unscaled

_MODERATE = 16  # bounds the constants that join a polynomial, whose coefficients must stay in range


def restate_gelus(roots: Sequence[Tensor]) -> None:
    for tensor in ancestors(roots):
        source = tensor.source
        if not isinstance(source, Map) or (source.value.op, source.value.type) != ("mul", "f32"):
            continue
        a, b = source.value.args
        for factor, gate in ((a, b), (b, a)) if a.op == b.op == "load" else ():
            if (value := _gated(factor, gate)) is not None:
                tensor.source = Map(source.variables, (value,))


def _gated(factor: Expr, gate: Expr) -> Expr | None:
    """Their product anew, if the gate is a constant times `1 + erf` or `1 + tanh`."""
    gate, gain = unscaled(gate)
    terms = _defined(gate, "add")
    others = [x for x in terms.args if x is not ex.const(1, "f32")] if terms is not None else []
    curve = _defined(others[0], "select") if len(others) == 1 else None
    if curve is None or [x.type for x in loads([curve])] != ["f32"]:
        return None
    (argument,) = loads([curve])
    (inner, unit), (x, scale) = unscaled(argument), unscaled(factor)
    if not all(1 / _MODERATE <= number <= _MODERATE for number in (unit, gain, scale)):
        return None
    if curve is fn.tanh(argument):
        return x * (fn.sigmoid(inner * (2 * unit)) * (2 * gain * scale))
    return fn.gelu(x, unit, 2 * gain * scale) if inner is x and curve is fn.erf(argument) else None


def _defined(load: Expr, op: str) -> Expr | None:
    source = load.data.source if load.op == "load" else None
    return definition(load) if isinstance(source, Map) and source.value.op == op else None
