"""Products with one vector. A small one takes less time than a dispatch, so it takes in more."""

from __future__ import annotations

import operator
from functools import reduce

from texelrt.kernels.kernel import Capabilities
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Contraction, Known, Map, Tensor
from texelrt.primitives.walk import Rewriter, definition, loads, nodes, substitute
from texelrt.sizes.index import Var
from texelrt.sizes.size import hint

_SMALL = 2**19  # weights for each core
_REACH = 8  # how many maps may stand between a norm's sum and its reader


def is_small_product(tensor: Tensor, capabilities: Capabilities) -> bool:
    source = tensor.source
    if not isinstance(source, Contraction) or len(source.loops) != 1:
        return False
    weights = hint(tensor.size * source.loops[0].extent)
    has_vector = any(_is_vector(x, source) for x in source.exprs)
    return has_vector and weights <= _SMALL * capabilities.parallelism


def _is_vector(operand: Expr, source: Contraction) -> bool:
    return all(
        v in source.loops or isinstance(v.extent, int) and v.extent == 1 for v in operand.free
    )


def with_its_norm(source: Contraction) -> Map | None:
    """The product of an RMS norm, in one pass: the norm's factor is applied to the finished sum."""
    (step,) = source.loops
    vector, matrix = sorted(source.exprs, key=lambda x: not _is_vector(x, source))
    factors = _factors(vector, step, _REACH)
    inside = [x for x in factors if step in x.free]
    outside = [_with_sum(x) for x in factors if step not in x.free]
    sums = [x for x in nodes(outside) if x.binds]
    if len(outside) != 1 or len(sums) != 1 or len(sums[0].binds) != 1 or len(inside) > 2:
        return None
    data = [x.data for x in loads(sums) if not isinstance(x.data.source, Known)]
    if sums[0].binds[0].extent != step.extent or not set(data) <= {x.data for x in loads(inside)}:
        return None
    total = ex.reduce_over("add", [step], reduce(operator.mul, inside) * matrix)
    return Map(source.variables, (total * outside[0],))


def _factors(value: Expr, step: Var, depth: int) -> list[Expr]:
    """Looks through so many views and products, but not past one with a factor of the whole row."""
    if value.op == "mul":
        parts = value.args
        whole = any(step not in part.free for part in parts)
        return list(parts) if whole else [x for part in parts for x in _factors(part, step, depth)]
    inner = definition(value) if value.op == "load" and depth else None
    if inner is None or inner.op not in ("load", "mul"):
        return [value]
    found = _factors(inner, step, depth - 1)
    return found if any(step not in x.free for x in found) else [value]


def _with_sum(value: Expr) -> Expr:
    """Writes out a statistic as far back as its sum's own loads, and a square among those."""
    for _ in range(_REACH):
        found = loads([value])
        if len(found) != 1 or not isinstance(source := found[0].data.source, Map):
            break
        summed = any(x.binds for x in nodes([value]))
        inner = substitute(source.value, source.variables, found[0].indices)
        if summed and not (inner.op == "mul" and inner.args[0] is inner.args[1]):
            break
        value = Rewriter(replace={found[0]: inner}.get)(value)
    return value
