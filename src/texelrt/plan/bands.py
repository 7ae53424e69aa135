"""The bounds of a causal or windowed mask, which are straight lines and need no pass over it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import BOUNDED_QUERIES
from texelrt.primitives.walk import substitute
from texelrt.sizes.index import Index, Var

_LARGEST = 2**29  # a constant whose sums with sizes cannot wrap around


def bounds(kept: Expr, query: Var, key: Var) -> list[Expr] | None:
    """As `Attention.bounds` has them, if `kept` tests only the distance from a query to a key."""
    starts, ends = [(ex.const(0, "i32"), 0)], [(ex.index_value(key.extent), 0)]
    for test in _conjuncts(kept):
        if test.op not in ("le", "lt") or test.args[0].type != "i32":
            return None
        margin = test.args[1] - test.args[0] - int(test.op == "lt")  # not negative where it holds
        along, down = _slope(margin, key), _slope(margin, query)
        if along not in (1, -1) or down not in (0, -along) or margin.free - {query, key}:
            return None
        corner = substitute(margin, [query, key], [Index.of(0)] * 2)
        if along == 1:
            starts.append((0 - corner, int(down != 0)))
        else:
            ends.append((corner + 1, int(down != 0)))
    return _of_runs(starts, ends, query, key)


def _of_runs(
    starts: list[tuple[Expr, int]], ends: list[tuple[Expr, int]], query: Var, key: Var
) -> list[Expr]:
    """Each line is its value for query 0, and whether it rises. A run's ends have its extremes."""
    first = ex.index_value(Index.of(query) // BOUNDED_QUERIES * BOUNDED_QUERIES)
    last = ex.apply("min", first + (BOUNDED_QUERIES - 1), ex.index_value(query.extent - 1))

    def at(place: Expr, kind: str, lines: list[tuple[Expr, int]]) -> Expr:
        return reduce(partial(ex.apply, kind), (x + place if rises else x for x, rises in lines))

    start, plain_start = (at(place, "max", starts) for place in (first, last))
    plain_end, end = (at(place, "min", ends) for place in (first, last))
    # A query with no key gets whatever all its masked keys give.
    each_has_keys = (start < plain_end) & (plain_start < end)
    keys = ex.index_value(key.extent)
    live = ex.select(each_has_keys, start, 0), ex.select(each_has_keys, end, keys)
    return [*live, plain_start, plain_end]


def _conjuncts(test: Expr) -> Iterator[Expr]:
    if test.op == "and":
        for arg in test.args:
            yield from _conjuncts(arg)
    elif test.op == "not" and test.args[0].op in ("le", "lt"):
        a, b = test.args[0].args  # floats, for which this is wrong, make no band
        yield b < a if test.args[0].op == "le" else b <= a
    else:
        yield test


def _slope(expr: Expr, variable: Var) -> int | None:
    """How much a sum of indices grows with a variable. None for anything else."""
    if expr.op == "const":
        return 0 if abs(expr.constant) <= _LARGEST else None
    if expr.op == "index":
        terms = expr.indices[0].terms
        slope = terms.get(variable, 0)
        is_line = all(isinstance(atom, Var) for atom in terms)
        return slope if is_line and isinstance(slope, int) else None
    if expr.op not in ("add", "sub"):
        return None
    a, b = (_slope(arg, variable) for arg in expr.args)
    if a is None or b is None:
        return None
    return a + b if expr.op == "add" else a - b
