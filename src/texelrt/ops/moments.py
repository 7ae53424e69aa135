"""The mean and variance of groups of large planes, from one pass over the data.

Each run of pixels gives the sum of its deviations from its own first value, and of their squares.
That value is one of a few, so it is near enough to their mean that nothing much cancels.
"""

from __future__ import annotations

from collections.abc import Callable

from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Need, Tensor, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index, unflatten
from texelrt.sizes.size import Dim, ceil_div, hint, product

LARGE_PLANE = 256


def of_groups(x: Tensor, groups: Dim) -> tuple[Tensor, Tensor]:
    """Both are [batch, groups], for `x` of [batch, channels, ...]."""
    (batch, channels, *space), each = x.shape, x.shape[1] // groups
    pixels = product(space)
    length = 64 if hint(x.size) >= 2**24 else 32 if hint(x.size) >= 2**22 else 16
    runs = ceil_div(pixels, length)

    def pixel(n: Index, c: Index, at: Index) -> Expr:
        return x[[n, c, *unflatten(at, space)]]

    def sum_of_run(n: Index, run: Index, power: Index, c: Index) -> Expr:
        def term(step: Index) -> Expr:
            at, first = run * length + step, pixel(n, c, run * length)
            off = ex.masked(ex.less(at, pixels), pixel(n, c, at), first) - first
            return ex.select(ex.less(power, 1), off, off * off)

        return ex.reduce("add", [length], term)

    sums = tensor([batch, runs, 2, channels], FLOAT32, sum_of_run)
    sums = compose.needing(Need.ITSELF, compose.in_order(sums, range(4)))

    def averaged(term: Callable[..., Expr]) -> Tensor:
        def element(n: Index, group: Index, run: Index, member: Index) -> Expr:
            c = group * each + member
            count = ex.apply("min", ex.index_value(pixels - run * length), length).cast("f32")
            first = pixel(n, c, run * length)
            return term(n, group, count, first, sums[n, run, 0, c], sums[n, run, 1, c])

        totals = compose.reduce(
            "add", tensor([batch, groups, runs, each], FLOAT32, element), [2, 3], keep=False
        )
        return compose.elementwise(lambda total: total / (pixels * each), totals)

    mean = averaged(lambda n, group, count, first, offs, _: ex.fma(count, first, offs))

    def squares(n: Index, group: Index, count: Expr, first: Expr, offs: Expr, more: Expr) -> Expr:
        shift = first - mean[n, group]
        return ex.fma(ex.fma(count, shift, 2 * offs), shift, more)

    return mean, averaged(squares)
