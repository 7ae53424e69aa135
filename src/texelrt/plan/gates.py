"""Makes an epilogue of a function of a product's two halves, such as SwiGLU or GEGLU.

The columns are taken in an order that brings the two sums of each result to one invocation.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from texelrt.kernels.kernel import axes_in_memory
from texelrt.plan.drafts import Gate, Use, inverse_order
from texelrt.primitives.compose import replaced, resized
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Contraction, Tensor
from texelrt.primitives.walk import substitute
from texelrt.sizes.index import Index, Var


def find_gate(tensor: Tensor, source: Contraction, uses: Sequence[Use]) -> Gate | None:
    """`uses` are all in one kernel, outside its loops and masks."""
    *outer, axis = axes_in_memory(tensor)
    found, width = list(dict.fromkeys(use.load for use in uses)), tensor.shape[axis]
    if len(found) != 2 or not isinstance(width, int) or width % 4 or width < 8:
        return None
    if not _has_rows_of_weights(source, source.variables[axis]):
        return None
    half = Tensor(resized(tensor.shape, axis, width // 2), tensor.dtype, source)
    half.order = tensor.order
    for first, second in (found, found[::-1]):
        moved = replaced(first.indices, axis, first.indices[axis] + width // 2)
        if moved != list(second.indices):
            continue
        order = inverse_order(half[first.indices], uses[0].draft.variables)
        if order is None:
            return None
        # Neighbouring columns stay together in twos, as halves and weights are stored.
        coarse, side, fine = Var(width // 4), Var(2), Var(2)
        column = Index.of(side) * (width // 2) + Index.of(coarse) * 2 + Index.of(fine)
        exprs = tuple(substitute(x, [source.variables[axis]], [column]) for x in source.exprs)
        variables = (*(source.variables[at] for at in outer), coarse, side, fine)
        return Gate(replace(source, variables=variables, exprs=exprs), first, second, side, order)
    return None


def _has_rows_of_weights(source: Contraction, column: Var) -> bool:
    """Whether each column's weights lie together, so that the columns' order costs nothing."""
    factors: list[Expr] = [x for x in source.exprs if column in x.free]
    if len(factors) != 1 or factors[0].op != "load" or not source.loops:
        return False
    weights: Tensor = factors[0].data
    if weights.array is None or weights.order is None:
        return False
    return factors[0].indices[weights.order[-1]].atom is source.loops[-1]
