"""The mean and variance of groups of channels, for `x` of [batch, channels, ...].

A small group is one row of its reader's kernel. A large one is read once, in runs of pixels, each
of which sums its deviations from the median of its first three values. That is one of a few
hundred at most, and no lone outlier, so it is near enough to their mean that little cancels.
"""

from __future__ import annotations

from collections.abc import Callable

from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Need, Tensor, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index, IndexLike, unflatten
from texelrt.sizes.size import Dim, ceil_div, hint, product, same

_LARGE_PLANE = 256
# A workgroup reads a group's few channels from each pixel, which wastes part of every access.
# Up to these sizes, that costs less than two more dispatches.
_ROW_PIXELS, _ROW_ELEMENTS, _CACHED_ELEMENTS = 1024, 2**16, 2**22
_WHOLE_ACCESS = 16  # channels

_Finish = Callable[[Expr], Expr]


def of_groups(x: Tensor, groups: Dim, finish: _Finish, teams: bool) -> list[Tensor]:
    """The means, and `finish` of the variances. Both are [batch, groups]."""
    each, pixels = x.shape[1] // groups, product(x.shape[2:])
    wastes_little = hint(each) >= _WHOLE_ACCESS or hint(x.size) <= _CACHED_ELEMENTS
    if teams and not same(each, 1) and wastes_little:
        is_small = pixels <= min(_ROW_PIXELS, _ROW_ELEMENTS // hint(each))
    else:
        is_small = pixels < _LARGE_PLANE
    return (_whole if is_small else _from_runs)(x, groups, finish)


def _whole(x: Tensor, groups: Dim, finish: _Finish) -> list[Tensor]:
    (batch, _, *space), each = x.shape, x.shape[1] // groups

    def averaged(term: Callable[[Index, Index, Expr], Expr]) -> Tensor:
        def element(n: Index, group: Index) -> Expr:
            def at(member: Index, *pixel: Index) -> Expr:
                return term(n, group, x[[n, group * each + member, *pixel]])

            return ex.reduce("add", [each, *space], at) / (each * product(space))

        return tensor([batch, groups], FLOAT32, element)

    mean = averaged(lambda n, group, value: value)
    variance = averaged(lambda n, group, value: _square(value - mean[n, group]))
    return [mean, compose.elementwise(finish, variance)]


def _from_runs(x: Tensor, groups: Dim, finish: _Finish) -> list[Tensor]:
    each, pixels = x.shape[1] // groups, product(x.shape[2:])
    length = min(512, max(64, 1 << (hint(x.size) >> 17).bit_length()))
    runs = _of_runs(x, length)

    def both(n: Index, group: Index) -> list[Expr]:
        def averaged(term: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
            def at(run: Index, member: Index) -> Expr:
                mean, squares = (runs[n, run, group * each + member, i] for i in range(2))
                return term(_count(pixels, run, length), mean, squares)

            return ex.reduce("add", [runs.shape[1], each], at) / (pixels * each)

        near = runs[n, 0, group * each, 0]  # a long sum of large means would lose their digits
        whole = near + averaged(lambda count, mean, _: count * (mean - near))
        variance = averaged(lambda count, mean, more: ex.fma(count, _square(mean - whole), more))
        return [whole, finish(variance)]

    return compose.unstacked(compose.side_by_side([x.shape[0], groups], FLOAT32, both))


def _of_runs(x: Tensor, length: int) -> Tensor:
    """[batch, runs, channels, 2]: a run's mean, and the sum of its squared deviations."""
    batch, channels, *space = x.shape
    pixels = product(space)

    def both(n: Index, run: Index, c: Index) -> list[Expr]:
        def value(step: IndexLike, beyond: Expr) -> Expr:
            at = run * length + step
            return ex.masked(ex.less(at, pixels), x[[n, c, *unflatten(at, space)]], beyond)

        first = x[[n, c, *unflatten(run * length, space)]]
        pivot = _median(first, value(1, first), value(2, first))

        def off(step: Index) -> Expr:
            return value(step, pivot) - pivot

        offs = ex.reduce("add", [length], off)
        squares = ex.reduce("add", [length], lambda step: _square(off(step)))
        shift = offs / _count(pixels, run, length)
        spread = ex.fma(-shift, offs, squares)
        return [pivot + shift, ex.select(spread < 0, 0.0, spread)]

    runs = compose.side_by_side([batch, ceil_div(pixels, length), channels], FLOAT32, both)
    return compose.needing(Need.ITSELF, runs)


def _count(pixels: Dim, run: Index, length: int) -> Expr:
    return ex.apply("min", ex.index_value(pixels - run * length), length).cast("f32")


def _median(a: Expr, b: Expr, c: Expr) -> Expr:
    return ex.apply("max", ex.apply("min", a, b), ex.apply("min", ex.apply("max", a, b), c))


def _square(value: Expr) -> Expr:
    return value * value
