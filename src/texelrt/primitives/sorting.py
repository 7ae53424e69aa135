"""A stable merge sort, and the inverse of a list of indices, as maps.

No element is ever written to a place that data chooses: each place finds its own element. So the
results are the same on every run and every back end.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.expr import Expr
from texelrt.primitives.scans import count_leading
from texelrt.primitives.tensor import Map, Primitive, Tensor, tensor
from texelrt.primitives.types import INT32, NUMPY
from texelrt.primitives.walk import ancestors
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import Dim, ceil_div

# Whether, in a line, the element at one index goes before that at another. It allows no ties.
Precedes: TypeAlias = Callable[[Index, Index, Index], Expr]

_RUN = 32
_FEW_PAIRS = 2**20  # comparing this many pairs is quicker than the dispatches of a sort
_FEW_TO_SCAN = 2**22
_NONE = -1  # fills a run past the end of its line


def sort_key(value: Expr) -> Expr:
    """An integer that is ordered as the value is. NaN comes last, and the two zeros are equal."""
    if value.type != "f32":
        return value.cast("i32") if value.type == "bool" else value
    bits = value.bitcast("i32")
    size = bits & 0x7FFFFFFF
    return ex.select(fn.is_nan(value), 0x7FFFFFFF, ex.select(bits < 0, -size, size))


def argsort(values: Tensor, count: Dim, descending: bool = False) -> Tensor:
    """The indices of the first `count` of each row of a matrix, in order. Ties keep theirs."""

    def key(*at: Index) -> Expr:
        return ~sort_key(values[at]) if descending else sort_key(values[at])

    keys = tensor(values.shape, NUMPY[sort_key(ex.const(0, values.type)).type], key)

    def precedes(line: Index, i: Index, j: Index) -> Expr:
        a, b = keys[line, i], keys[line, j]
        return (a < b) | (a.eq(b) & (ex.index_value(i) < j))

    return sort_by(precedes, values.shape[0], values.shape[1], count)


def sort_by(precedes: Precedes, lines: Dim, length: Dim, count: Dim) -> Tensor:
    """For each line, the first `count` of its indices. Runs keep no more than that as they grow."""
    if lines == 0 or count == 0:
        return tensor([lines, count], INT32, lambda *at: ex.const(0, "i32"))
    whole = length <= _RUN or lines * length * length <= _FEW_PAIRS
    runs = _first_runs(precedes, lines, length, length if whole else _RUN, count)
    while runs.shape[1] > 1:
        runs = _merged(precedes, runs, length, count)
    return tensor([lines, count], INT32, lambda line, at: runs[line, 0, at])


def _first_runs(precedes: Precedes, lines: Dim, length: Dim, width: Dim, count: Dim) -> Tensor:
    """Sorts each run of `width` by counting, for each element, those that go before it."""

    def rank(line: Index, run: Index, i: Index) -> Expr:
        first = run * width

        def before(j: Index) -> Expr:
            real = ex.less(first + j, length)
            return ex.masked(real, precedes(line, first + j, first + i).cast("i32"), 0)

        return ex.masked(ex.less(first + i, length), ex.reduce("add", [width], before), _NONE)

    ranks = tensor([lines, ceil_div(length, width), width], INT32, rank)

    def element(line: Index, run: Index, place: Index) -> Expr:
        return ex.reduce(
            "max",
            [width],
            lambda i: ex.select(ranks[line, run, i].eq(place), run * width + i, _NONE),
        )

    return tensor([*ranks.shape[:2], min(width, count)], INT32, element)


def _merged(precedes: Precedes, runs: Tensor, length: Dim, count: Dim) -> Tensor:
    """Merges runs in pairs. Each place searches for how many before it came from the left."""
    lines, number, width = runs.shape

    def item(line: Index, run: Index, at: Expr) -> Expr:
        real = ex.less(run, number) & (at < width)
        return ex.masked(real, runs[line, run, ex.lookup(at, width)], _NONE)

    def element(line: Index, pair: Index, place: Index) -> Expr:
        def first(a: Expr, b: Expr) -> Expr:
            ordered = precedes(line, ex.lookup(a, length), ex.lookup(b, length))
            return (b < 0) | ((a >= 0) & ordered)

        def from_left(at: Index) -> Expr:
            right = item(line, pair * 2 + 1, ex.index_value(place - 1 - at))
            return first(runs[line, pair * 2, at], right)

        taken = count_leading(width, from_left, ex.apply("min", place, width))
        a, b = item(line, pair * 2, taken), item(line, pair * 2 + 1, ex.index_value(place) - taken)
        return ex.select(first(a, b), a, b)

    return tensor([lines, ceil_div(number, 2), min(2 * width, count)], INT32, element)


def sorted_vector(values: Tensor) -> tuple[Tensor, Tensor]:
    """A vector's order, and its values in that order."""
    (length,) = values.shape
    rows = argsort(tensor([1, length], values.dtype, lambda _, at: values[at]), length)
    order = tensor([length], INT32, lambda at: rows[0, at])
    return order, tensor([length], values.dtype, lambda at: values[ex.lookup(order[at], length)])


@dataclass(eq=False, kw_only=True)
class LastPlaces(Map):
    """Its value scans all of `indices` for each element. No target computes it that way."""

    indices: Tensor

    def searched(self, owner: Tensor) -> Primitive:
        """The same elements, for a target that has no atomics."""
        few = self.indices.size * owner.size <= _FEW_TO_SCAN
        result = (_scanned if few else _searched)(self.indices, owner.size)
        for made in ancestors([result]):
            if made.serial > owner.serial and isinstance(made.source, Primitive):
                made.origin = owner.origin
        assert isinstance(result.source, Primitive)
        return result.source


def last_places(indices: Tensor, extent: Dim) -> Tensor:
    """For each number below `extent`, its last place in a vector of such numbers, or -1."""
    if indices.size <= _RUN or extent <= 1:
        return _scanned(indices, extent)
    number = Var(extent)

    def step(at: Index, found: Expr) -> Expr:
        return ex.select(indices[at].eq(Index.of(number)), at, found)

    value = ex.fold(indices.size, ex.const(_NONE, "i32"), step)
    return Tensor([extent], INT32, LastPlaces((number,), (value,), indices=indices))


def _scanned(indices: Tensor, extent: Dim) -> Tensor:
    def element(number: Index) -> Expr:
        return ex.reduce("max", indices.shape, lambda i: ex.select(indices[i].eq(number), i, _NONE))

    return tensor([extent], INT32, element)


def _searched(indices: Tensor, extent: Dim) -> Tensor:
    length, (order, ascending) = indices.size, sorted_vector(indices)

    def element(number: Index) -> Expr:
        at = ex.lookup(count_leading(length, lambda at: ascending[at] <= number) - 1, length)
        return ex.select(ascending[at].eq(number), order[at], _NONE)

    return tensor([extent], INT32, element)
