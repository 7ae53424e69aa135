"""Running totals and binary searches, as maps that every back end can run."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import elementwise, replaced, resized
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import INT32, NUMPY
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div

Combine: TypeAlias = Callable[[Expr, Expr], Expr]

COMBINE: dict[str, Combine] = {
    "add": lambda a, b: a | b if a.type == "bool" else a + b,
    "mul": lambda a, b: a & b if a.type == "bool" else a * b,
    "max": fn.maximum,
    "min": fn.minimum,
}
_BLOCK = 16
_SHORT = 64  # an axis this short is not worth the two more dispatches of a level of blocks


def scan(x: Tensor, axis: int, combine: Combine, nothing: Expr, exclusive: bool = False) -> Tensor:
    """Running totals along an axis, in the type that `x` computes in.

    Each element starts from the total of the blocks before its own, which is a shorter scan.
    """
    length, dtype = x.shape[axis], NUMPY[x.type]

    def along(at: tuple[Index, ...], start: Expr, first: Index, most: Dim, count: Expr) -> Expr:
        def step(i: Index, total: Expr) -> Expr:
            return combine(total, x[replaced(at, axis, first + i)])

        return ex.fold(most, start, step, count)

    def counted(index: Index) -> Expr:
        return ex.index_value(index + (not exclusive))

    if length <= _SHORT:
        return tensor(
            x.shape, dtype, lambda *at: along(at, nothing, Index.of(0), length, counted(at[axis]))
        )

    def total(*at: Index) -> Expr:
        first = at[axis] * _BLOCK
        return along(at, nothing, first, _BLOCK, ex.index_value(length - first))

    totals = tensor(resized(x.shape, axis, ceil_div(length, _BLOCK)), dtype, total)
    before = scan(totals, axis, combine, nothing, exclusive=True)

    def element(*at: Index) -> Expr:
        block = at[axis] // _BLOCK
        start = before[replaced(at, axis, block)]
        return along(at, start, block * _BLOCK, _BLOCK, counted(at[axis] % _BLOCK))

    return tensor(x.shape, dtype, element)


def tally(flags: Tensor) -> Tensor:
    """How many are true along the last axis, up to and with each."""
    ones = elementwise(lambda flag: flag.cast("bool").cast("i32"), flags, dtype=INT32)
    return scan(ones, flags.rank - 1, COMBINE["add"], ex.const(0, "i32"))


def last_of(vector: Tensor) -> Tensor:
    """Zero if it is empty."""
    return tensor((), vector.dtype, lambda: vector[vector.shape[0] - 1])


def count_leading(extent: Dim, holds: Callable[[Index], Expr], limit: Expr | None = None) -> Expr:
    """For how many of the first `limit` indices a test holds, given that those come first."""
    steps = 0
    while extent >= 2**steps:
        steps += 1 if isinstance(extent, int) else 4  # so that one plan serves a wide range
    steps, most = min(steps, 31), ex.index_value(extent) if limit is None else limit

    def step(i: Index, found: Expr) -> Expr:
        more = found + (ex.const(2 ** (steps - 1), "i32") >> i)
        return ex.select((more <= most) & holds(ex.lookup(more - 1, extent)), more, found)

    return ex.fold(steps, ex.const(0, "i32"), step)


def places_of(tallies: Tensor, count: Dim) -> Tensor:
    """Where the first `count` true flags are, given their tally. Any more are at the end."""
    (length,) = tallies.shape
    return tensor([count], INT32, lambda k: count_leading(length, lambda at: tallies[at] <= k))
