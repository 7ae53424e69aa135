"""Finds attention among primitives, however the exporter spelled it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import permutations

from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import DOT, Attention, Contraction, Map, Tensor
from texelrt.primitives.walk import Rewriter, definition, loads, nodes, substitute, unscaled
from texelrt.sizes.index import Index, Var

_REACH = 12  # how many maps may stand between the two products and the softmax


def find_attention(source: Contraction) -> Attention | None:
    """`source` as attention, if it is softmax(f(query @ key)) @ value."""
    if len(source.loops) != 1 or len(source.variables) < 2:
        return None
    (position,), (query_position, channel) = source.loops, source.variables[-2:]
    weights, value = source.exprs
    found = _softmax_input(weights, position)
    if found is None or channel in weights.free or query_position in value.free:
        return None
    score, zeroes = found
    product = _product_in(score)
    if product is None:
        return None
    score, load = product
    inner: Contraction = load.data.source
    if len(inner.loops) != 1:
        return None
    depth = Var(inner.loops[0].extent)
    bound, at = (*inner.variables, *inner.loops), (*load.indices, Index.of(depth))
    query, key = (substitute(expr, bound, at) for expr in inner.exprs)
    if position in query.free or query_position in key.free:
        return None
    halves = source.halves and inner.halves
    query, key, dot = _scaled_afterwards(query, key) if halves else (query, key, DOT)
    exprs = query, key, value, Rewriter(replace={load: dot}.get)(score)
    return Attention(source.variables, exprs, (position, depth), zeroes, halves=halves)


def _scaled_afterwards(query: Expr, key: Expr) -> tuple[Expr, Expr, Expr]:
    """Scaling the keys would unpack and round their halves again, in every workgroup."""
    (plain_query, first), (plain_key, second) = unscaled(query), unscaled(key)
    if second == 1 or not all(2**-8 <= number <= 1 for number in (first, second)):
        return query, key, DOT
    return plain_query, plain_key, DOT * (first * second)


def _softmax_input(weights: Expr, position: Var) -> tuple[Expr, bool] | None:
    """Looks through views, roundings and `where(isnan(p), 0, p)` for a softmax over `position`."""
    zeroes = False
    for _ in range(_REACH):
        if weights.op == "select" and weights.args[1] is ex.const(0, "f32"):
            test, _, weights = weights.args
            if (definition(test) if test.op == "load" else test) is not fn.is_nan(weights):
                return None
            zeroes = True
        if weights.op != "load" or not isinstance(weights.data.source, Map):
            return None
        source: Map = weights.data.source
        if source.softmax_of is not None:
            *others, last = weights.indices
            whole_row = last == Index.of(position) and weights.data.shape[-1] == position.extent
            if not whole_row or any(position in index.free for index in others):
                return None
            return source.softmax_of[weights.indices], zeroes
        if (score := _written_out(weights, position)) is not None:
            return score, zeroes
        inner = source.rounds[weights.indices] if source.rounds else definition(weights)
        if inner is None:
            return None
        weights = inner
    return None


def _written_out(weights: Expr, position: Var) -> Expr | None:
    """The `x` of `e / sum(e)`, where `e = exp(x - max(x))`."""
    powers, total = _operands(weights, fn.divide, 2) or (None, None)
    if powers is None or total is None or _term(total, position, "add") is not powers:
        return None
    shifted = _operands(powers, fn.exp, 1)
    score, peak = shifted and _operands(shifted[0], operator.sub, 2) or (None, None)
    return score if peak is not None and _term(peak, position, "max") is score else None


def _viewed(load: Expr) -> Expr:
    """What a chain of views leads to."""
    while load.op == "load" and (inner := definition(load)) is not None and inner.op == "load":
        load = inner
    return load


def _operands(load: Expr, function: Callable[..., Expr], count: int) -> list[Expr] | None:
    """The loads that `function` was given, if that is how the element is computed."""
    value = definition(load) if load.op == "load" else None
    found = loads([value]) if value is not None else []
    orders = permutations(found) if [x.type for x in found] == ["f32"] * count else ()
    return next(([*map(_viewed, order)] for order in orders if function(*order) is value), None)


def _term(load: Expr, position: Var, kind: str) -> Expr | None:
    """The term at `position` of a reduction over all of its values."""
    source = load.data.source
    if position in load.free or not isinstance(source, Map) or source.value.op != "reduce":
        return None
    loop = substitute(source.value, source.variables, load.indices)
    if loop.data != kind or [v.extent for v in loop.binds] != [position.extent]:
        return None
    return _viewed(substitute(loop.args[0], loop.binds, [Index.of(position)]))


def _product_in(score: Expr) -> tuple[Expr, Expr] | None:
    """Expands the maps that lead to a product, and gives the score with its one load of it."""
    known: dict[Tensor, int] = {}
    for _ in range(_REACH):
        distances = {load: _distance(load.data, known, _REACH) for load in loads([score])}
        nearest = min(distances, key=distances.__getitem__, default=None)
        if nearest is None or distances[nearest] > _REACH:
            return None
        if distances[nearest] == 0:
            # Under a mask, its indices could be out of range.
            hidden = loads(expr.args[1] for expr in nodes([score]) if expr.op == "masked")
            return None if nearest in hidden else (score, nearest)
        score = Rewriter(replace={nearest: definition(nearest)}.get)(score)
    return None


def _distance(tensor: Tensor, known: dict[Tensor, int], reach: int) -> int:
    """How many plain maps lie between a tensor and a product."""
    source = tensor.source
    if isinstance(source, Contraction):
        return 0
    if not reach or not isinstance(source, Map) or any(e.binds for e in nodes(source.exprs)):
        return _REACH + 1
    if tensor not in known:
        below = (_distance(load.data, known, reach - 1) for load in loads(source.exprs))
        known[tensor] = 1 + min(below, default=_REACH)
    return known[tensor]
