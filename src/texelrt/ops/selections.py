"""Operators that choose elements by their values: the greatest, the true and the distinct."""

from __future__ import annotations

from texelrt.errors import InputError
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import (
    axis_of,
    elementwise,
    narrow,
    reduce,
    replaced,
    reshape,
    resized,
    show,
    transpose,
)
from texelrt.primitives.expr import Expr
from texelrt.primitives.scans import last_of, places_of, tally
from texelrt.primitives.sorting import argsort, last_places, sort_by, sort_key, sorted_vector
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import BOOL, INT32, INT64
from texelrt.sizes.index import Index, flatten, unflatten
from texelrt.sizes.size import Dim, hint, product


def _take(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """Slices of `x` at places that are known to be in range."""
    return tensor(
        resized(x.shape, axis, places.size),
        x.dtype,
        lambda *at: x[replaced(at, axis, ex.lookup(places[at[axis]], x.shape[axis]))],
    )


def _others(rank: int, axis: int) -> list[int]:
    return [at for at in range(rank) if at != axis]


def _as_int64(x: Tensor) -> Tensor:
    return elementwise(lambda value: value.cast("i64"), x, dtype=INT64)


@op("TopK")
def top_k(call: Call, x: Tensor, given: Tensor | None = None) -> list[Tensor]:
    """The results are always sorted. NaN is the greatest, and of equals the first comes first."""
    axis = axis_of(call.attribute("axis", -1), x.rank)
    length, others = x.shape[axis], _others(x.rank, axis)
    counts = [call.attribute("k")] if given is None else call.dims(given)
    if len(counts) != 1 or not 0 <= counts[0] <= length:
        raise InputError(f"k must be one number from 0 to {hint(length)}, not {show(counts)}")
    outer, shape = [x.shape[at] for at in others], resized(x.shape, axis, counts[0])
    lines = reshape(transpose(x, [*others, axis]), [product(outer), length])
    order = argsort(lines, counts[0], descending=bool(call.attribute("largest", 1)))
    places = tensor(
        shape, INT32, lambda *at: order[flatten([at[i] for i in others], outer), at[axis]]
    )
    values = tensor(
        shape, x.dtype, lambda *at: x[replaced(at, axis, ex.lookup(places[at], length))]
    )
    return [values, _as_int64(places)]


@op("NonZero")
def non_zero(call: Call, x: Tensor) -> Tensor:
    """A scalar counts as a vector of one element, as it does in onnxruntime."""
    shape, zero = x.shape or (1,), ex.const(0, "i32")
    flags = elementwise(lambda value: sort_key(value).ne(0), x, dtype=BOOL)
    tallies = tally(reshape(flags, [x.size]))
    places = places_of(tallies, call.count(last_of(tallies)))

    def element(axis: Index, k: Index) -> Expr:
        result = zero
        for at, index in enumerate(unflatten(ex.lookup(places[k], x.size), shape)):
            result = ex.select(ex.equal(axis, at), ex.index_value(index), result)
        return result.cast("i64")

    return tensor([len(shape), places.size], INT64, element)


@op("Compress")
def compress(call: Call, x: Tensor, condition: Tensor) -> Tensor:
    if condition.rank != 1:
        raise InputError(f"the condition must be a vector, not {show(condition.shape)}")
    axis = call.attribute("axis", None)
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))
    tallies = tally(narrow(condition, 0, 0, min(condition.size, x.shape[axis])))
    return _take(x, axis, places_of(tallies, call.count(last_of(tallies))))


@op("Unique")
def unique(call: Call, x: Tensor) -> list[Tensor]:
    """All NaNs are one value, as in NumPy."""
    axis = call.attribute("axis", None)
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))
    length, others = x.shape[axis], _others(x.rank, axis)
    slices = reshape(transpose(x, [axis, *others]), [length, product(x.shape[i] for i in others)])
    order = _order_of_rows(slices)
    tallies = tally(_starts_a_group(_take(slices, 0, order)))
    count = call.count(last_of(tallies))
    starts = places_of(tallies, count + 1)
    firsts = _take(order, 0, narrow(starts, 0, 0, count))  # the sort is stable
    sizes = tensor([count], INT32, lambda group: starts[group + 1] - starts[group])
    groups = _take(elementwise(lambda n: n - 1, tallies), 0, last_places(order, length))
    if not call.attribute("sorted", 1):
        by_first, firsts = sorted_vector(firsts)
        sizes, groups = _take(sizes, 0, by_first), _take(last_places(by_first, count), 0, groups)
    return [_take(x, axis, firsts), *map(_as_int64, (firsts, groups, sizes))]


def _order_of_rows(rows: Tensor) -> Tensor:
    length, width = rows.shape
    if width == 1:
        return sorted_vector(reshape(rows, [length]))[0]

    def precedes(line: Index, i: Index, j: Index) -> Expr:
        def step(back: Index, verdict: Expr) -> Expr:
            a, b = (sort_key(rows[row, width - 1 - back]) for row in (i, j))
            return ex.select(a.eq(b), verdict, a < b)

        return ex.fold(width, ex.index_value(i) < j, step)

    return reshape(sort_by(precedes, 1, length, length), [length])


def _starts_a_group(rows: Tensor) -> Tensor:
    def differs(row: Index, column: Index) -> Expr:
        before = rows[ex.lookup(row - 1, rows.shape[0]), column]
        return sort_key(rows[row, column]).ne(sort_key(before))

    changes = reduce("or", tensor(rows.shape, BOOL, differs), [1], keep=False)
    length: Dim = rows.shape[0]
    return tensor([length], BOOL, lambda row: ex.less(row, 1) | changes[row])
