"""Works out which keys a mask leaves to each query, so that attention can skip the others.

Unless the mask is a band, that is done on the device, since it may be data. A model's layers share
their mask, and so they share this work.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from texelrt.plan import bands
from texelrt.plan.outlining import Outliner
from texelrt.primitives import compose, types
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr, Reduction
from texelrt.primitives.tensor import BOUNDED_QUERIES, DOT, Attention, Map, Tensor, tensor
from texelrt.primitives.walk import (
    Description,
    Rewriter,
    definition,
    loads,
    nodes,
    reads,
    remake,
    substitute,
)
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import ceil_div, hint, product, roughly

# A key with a bias below this has no weight beside a key with none. Exporters mask with the lowest
# number of the type; logits so far apart would have lost every digit to rounding already.
_HOPELESS, _HOPELESS_IN_HALVES = -1e30, -60000.0
_MOST_NODES = 80
_FEW_KEYS = 256


class _Parts(NamedTuple):
    """The score is `plain` where `clean` holds, and else about as low as `bias`."""

    plain: Expr
    clean: Expr
    bias: Expr


def _parts(score: Expr, key: Var) -> _Parts | None:
    if key not in score.free:
        return _Parts(score, ex.TRUE, ex.const(0, "f32"))
    carriers = [at for at, arg in enumerate(score.args) if DOT in nodes([arg])]
    inner = _parts(score.args[carriers[0]], key) if len(carriers) == 1 else None
    if inner is None:
        return None
    match score.op, carriers[0]:
        case ("add", 0 | 1) | ("sub", 0):
            term = score.args[1 - carriers[0]]
            bias = ex.apply(score.op, inner.bias, term)
            return _Parts(inner.plain, inner.clean & term.eq(0.0), bias)
        case "select", 1 | 2:
            kept = score.args[0] if carriers[0] == 1 else ~score.args[0]
            bias = ex.select(kept, inner.bias, score.args[3 - carriers[0]])
            return _Parts(inner.plain, inner.clean & kept, bias)
    return None


def _only_drops(bias: Expr, low: float) -> bool:
    """Whether every key that is not clean is hopeless."""
    if bias.op != "select":
        return bias.op == "const" and bias.constant == 0
    _, kept, dropped = bias.args
    return dropped.op == "const" and dropped.constant < low and _only_drops(kept, low)


def _expanded(expr: Expr) -> Expr:
    """Each layer may have its own view or cast of the one mask."""
    while True:
        known = {load: found for load in loads([expr]) if (found := definition(load)) is not None}
        larger = Rewriter(replace=known.get)(expr)
        if not known or len(nodes([larger])) > _MOST_NODES:
            return expr
        expr = larger


def _decided(expr: Expr) -> Expr:
    """Exporters turn a test into one of two numbers, compute with that, and test the result."""
    done: dict[Expr, Expr] = {}
    for node in nodes([expr]):
        is_plain = node.args and not (node.binds or node.op in ("require", "masked"))
        done[node] = _chosen(node, [done[arg] for arg in node.args]) if is_plain else node
    return done[expr]


def _chosen(node: Expr, args: list[Expr]) -> Expr:
    """`node` with these arguments. A function of a choice between constants is such a choice."""
    changing = list(dict.fromkeys(arg for arg in args if arg.op != "const"))
    choice = changing[0] if len(changing) == 1 else None
    if choice is None or choice.op != "select" or any(x.op != "const" for x in choice.args[1:]):
        return _negated(args[0]) if node.op == "not" else remake(node, tuple(args), ())
    then, otherwise = (
        remake(node, tuple(value if arg is choice else arg for arg in args), ())
        for value in choice.args[1:]
    )
    if then.type == "bool" and then is not otherwise:
        return choice.args[0] if then is ex.TRUE else _negated(choice.args[0])
    return ex.select(choice.args[0], then, otherwise)


def _negated(test: Expr) -> Expr:
    return test.args[0] if test.op == "not" else ~test


class Masks:
    def __init__(self, outliner: Outliner) -> None:
        self._outliner = outliner
        self._made: dict[Hashable, Tensor] = {}

    def bounded(self, owner: Tensor, source: Attention) -> Attention:
        """`source` with its bounds, where finding them costs less than it may save."""
        key, query = source.loops[0], source.variables[-2]
        parts = _parts(source.score, key)
        if parts is None or parts.clean is ex.TRUE:
            return source
        low = _HOPELESS_IN_HALVES if source.halves or owner.dtype == types.FLOAT16 else _HOPELESS
        clean, hopeless = _decided(_expanded(parts.clean)), _decided(_expanded(parts.bias) < low)
        outer = [v for v in source.variables[:-2] if v in clean.free | hopeless.free]
        sharers = product(v.extent for v in source.variables[:-2] if v not in outer)
        # A single query has many lengths to come, and should not need a new plan for any.
        if hint(sharers) < 2 or (roughly(query.extent) != 1 and roughly(key.extent) <= _FEW_KEYS):
            return source
        only_drops = _only_drops(parts.bias, low) or hopeless is _negated(clean)
        if only_drops and (lines := bands.bounds(clean, query, key)):
            return replace(source, exprs=(*source.exprs, parts.plain, *lines))
        rows = [*outer, query if query in clean.free | hopeless.free else Var(1)]
        text = Description()
        names = [*map(text.name, [*rows, key]), *map(text.name, [clean, hopeless])]
        recipe = (*names, *text.lines, *text.tensors)
        if recipe not in self._made:
            self._made[recipe] = self._bounds(owner, rows, key, clean, hopeless)
        run = Index.of(query) // BOUNDED_QUERIES if rows[-1] is query else 0
        bounds = (self._made[recipe][[*map(Index.of, outer), run, at]] for at in range(4))
        return replace(source, exprs=(*source.exprs, parts.plain, *bounds))

    def _bounds(
        self, owner: Tensor, rows: list[Var], key: Var, clean: Expr, hopeless: Expr
    ) -> Tensor:
        shape, keys = [v.extent for v in rows], ex.index_value(key.extent)
        place = ex.index_value(Index.of(key))

        def of_query(*at: Index) -> list[Expr]:
            def over_keys(kind: Reduction, term: Expr) -> Expr:
                return ex.reduce(
                    kind, [key.extent], lambda j: substitute(term, [*rows, key], [*at, j])
                )

            first = over_keys("min", ex.select(hopeless, keys, place))
            end = over_keys("max", ex.select(hopeless, 0, place + 1))
            count = over_keys("add", clean.cast("i32"))
            # With no clean key, the least hopeless one wins, however low it is.
            live = ex.select(count > 0, first, 0), ex.select(count > 0, end, keys)
            return [*live, first, ex.select(count.eq(end - first), end, 0)]

        each = self._early(owner, compose.side_by_side(shape, types.INT32, of_query))
        return each if shape[-1] == 1 else self._early(owner, _in_runs(each))

    def _early(self, owner: Tensor, made: Tensor) -> Tensor:
        """Puts it in order right after what it reads, and so before every layer."""
        assert isinstance(made.source, Map)
        # A fraction, since the next whole number is taken.
        made.serial = max((x.serial for x in reads(made.source.exprs)), default=-1) + 0.25
        return self._outliner.adopt(owner, made)


def _in_runs(each: Tensor) -> Tensor:
    """The keys that count for any query of a run, and those that are plain for all."""
    *shape, count, _ = each.shape

    def element(*at: Index) -> Expr:
        *outer, run, which = at
        least = ex.equal(which, 0) | ex.equal(which, 3)

        def term(step: Index) -> Expr:
            query = ex.lookup(ex.index_value(run * BOUNDED_QUERIES + step), count)
            value = each[[*outer, query, which]]
            return ex.select(least, -value, value)

        top = ex.reduce("max", [BOUNDED_QUERIES], term)
        return ex.select(least, -top, top)

    return tensor([*shape, ceil_div(count, BOUNDED_QUERIES), 4], types.INT32, element)
