"""Reshapes reductions for invocations that each run a whole one."""

from __future__ import annotations

from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.walk import Rewriter, substitute
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import ceil_div, is_multiple

_SHORT = 12  # a loop that the emitter writes out whole
_WINDOW = 5


def in_fours(value: Expr) -> Expr:
    """Makes each long reduction take four neighbouring terms at a time, with no guard on its size.

    Which element of a texel a term wants is then a literal, and terms share their fetches.
    """
    return Rewriter(replace=_in_fours)(value)


def _in_fours(expr: Expr) -> Expr | None:
    if expr.op != "reduce" or _is_at_most(expr.binds[-1], _SHORT):
        return None
    *outer, last = expr.binds
    coarse, fine, body = _divided(expr, last, 2 if is_multiple(last.extent + 2, 4) else 4)
    # The taps of a window's row overlap from lane to lane, so they are written out too.
    taps = [outer.pop()] if outer and _is_at_most(outer[-1], _WINDOW) else []
    return ex.reduce_over(expr.data, [*outer, coarse, *taps, fine], body)


def _is_at_most(variable: Var, count: int) -> bool:
    return isinstance(variable.extent, int) and variable.extent <= count


def _divided(reduction: Expr, variable: Var, step: int) -> tuple[Var, Var, Expr]:
    """A reduction's term with `variable` as `coarse * step + fine`."""
    coarse, fine = Var(ceil_div(variable.extent, step)), Var(step)
    index = Index.of(coarse) * step + Index.of(fine)
    term = substitute(reduction.args[0], [variable], [index])
    nothing = ex.identity(reduction.data, reduction.type)
    return coarse, fine, ex.masked(ex.less(index, variable.extent), term, nothing)
