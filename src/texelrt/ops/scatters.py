"""Operators that write at indices which come from data.

Each is a list of target rows with a row of updates for each. Which updates reach an output row is
found once for that row, and its elements then read them. Updates apply in their own order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from texelrt.errors import InputError, ModelError
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import (
    agree,
    axis_of,
    checked_index,
    elementwise,
    replaced,
    reshape,
    retyped,
    show,
)
from texelrt.primitives.expr import Expr
from texelrt.primitives.scans import COMBINE, Combine, count_leading
from texelrt.primitives.sorting import last_places, sorted_vector
from texelrt.primitives.tensor import Map, Tensor, tensor
from texelrt.primitives.types import INT32, INT64, NUMPY, Type
from texelrt.primitives.walk import substitute
from texelrt.sizes.index import Index, Var, flatten, unflatten
from texelrt.sizes.size import Dim, product, same

_BLOCK = 1024  # so many updates of one row are combined ahead, in parallel with other such blocks


@op("ScatterND")
def scatter_nd(call: Call, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if indices.rank == 0 or indices.shape[-1] > data.rank:
        raise InputError(f"indices of shape {show(indices.shape)} do not fit {show(data.shape)}")
    outer, leading = indices.shape[:-1], data.shape[: int(indices.shape[-1])]
    _check_updates(updates, [*outer, *data.shape[len(leading) :]])

    def target(*at: Index) -> Index:
        parts = [checked_index(indices[[*at, axis]], dim) for axis, dim in enumerate(leading)]
        return flatten(parts, leading)

    return _scatter(call, data, len(leading), _targets(outer, target), updates)


@op("ScatterElements", "Scatter")
def scatter_elements(call: Call, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = axis_of(call.attribute("axis", 0), data.rank)
    agree(indices.rank, data.rank, "the ranks of the indices and the data")
    _check_updates(updates, indices.shape)
    if any(n > data.shape[at] for at, n in enumerate(indices.shape) if at != axis):
        raise InputError(f"indices of shape {show(indices.shape)} do not fit {show(data.shape)}")
    # PyTorch expands its indices along the last axes, and then whole rows move together.
    depth, varying = data.rank, _varying_axes(indices)
    while depth - 1 > max([axis, *varying]) and indices.shape[depth - 1] == data.shape[depth - 1]:
        depth -= 1

    def target(*at: Index) -> Index:
        index = checked_index(indices[[*at, *[0] * (data.rank - depth)]], data.shape[axis])
        return flatten(replaced(at, axis, index), data.shape[:depth])

    return _scatter(call, data, depth, _targets(indices.shape[:depth], target), updates)


@op("MaxUnpool")
def max_unpool(call: Call, x: Tensor, indices: Tensor, given: Tensor | None = None) -> Tensor:
    _check_updates(x, indices.shape)
    shape = _unpooled_shape(call, x) if given is None else call.dims(given)
    agree(len(shape), x.rank, "the ranks of the input and the output")
    zeros = tensor(shape, x.dtype, lambda *at: ex.const(0, x.type))

    def target(*at: Index) -> Index:
        index = ex.require(indices[at] >= 0, indices[at], "an index is out of range")
        return checked_index(index, zeros.size)

    return _scatter(call, zeros, x.rank, _targets(x.shape, target), x)


def _unpooled_shape(call: Call, x: Tensor) -> list[Dim]:
    kernel = call.attribute("kernel_shape")
    rank = agree(len(kernel), x.rank - 2, "the ranks of the window and the image")
    strides, pads = call.attribute("strides", [1] * rank), call.attribute("pads", [0, 0] * rank)
    if (len(strides), len(pads)) != (rank, 2 * rank):
        raise ModelError("`strides` and `pads` do not match `kernel_shape`")
    return [*x.shape[:2]] + [
        (dim - 1) * strides[at] + kernel[at] - pads[at] - pads[at + len(kernel)]
        for at, dim in enumerate(x.shape[2:])
    ]


@op("TensorScatter")
def tensor_scatter(
    call: Call, past: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis, mode = axis_of(call.attribute("axis", -2), past.rank), call.attribute("mode", "linear")
    if axis == 0 or mode not in ("linear", "circular"):
        raise ModelError(f"cannot write along axis {axis} in the mode {mode!r}")
    agree(update.rank, past.rank, "the ranks of the update and the cache")
    room, length = past.shape[axis], update.shape[axis]
    _check_updates(update, [*past.shape[:axis], min(length, room), *past.shape[axis + 1 :]])
    if starts is not None:
        agree(starts.size, past.shape[0], "the counts of write indices and of batches")
    if update.empty:
        return past

    def first(batch: Index) -> Expr:
        start = ex.const(0, "i64") if starts is None else starts[batch]
        if mode == "circular":
            rest = (start - start / room * room).cast("i32")
            return ex.select(rest < 0, rest + room, rest)
        fits = (start >= 0) & (start <= room - length)
        return ex.require(fits, start.cast("i32"), "an update does not fit in the cache")

    firsts = tensor(past.shape[:1], INT32, first)

    def element(*at: Index) -> Expr:
        step = ex.index_value(at[axis]) - firsts[at[0]]
        step = ex.select(step < 0, step + room, step)
        return ex.select(
            step < length, update[replaced(at, axis, ex.lookup(step, length))], past[at]
        )

    return tensor(past.shape, past.dtype, element)


def _check_updates(updates: Tensor, shape: Sequence[Dim]) -> None:
    if list(updates.shape) != list(shape):
        raise InputError(f"the updates have the shape {show(updates.shape)}, not {show(shape)}")


def _varying_axes(x: Tensor) -> list[int]:
    """The axes that its values may depend on, looking through views."""
    variables = [Var(dim) for dim in x.shape]
    value = x[list(map(Index.of, variables))]
    while value.op == "load" and isinstance(source := value.data.source, Map):
        value = substitute(source.value, source.variables, value.indices)
    return [at for at, v in enumerate(variables) if v in value.free and not same(v.extent, 1)]


def _targets(shape: Sequence[Dim], target: Callable[..., Index]) -> Tensor:
    return tensor([product(shape)], INT32, lambda at: ex.index_value(target(*unflatten(at, shape))))


def _scatter(call: Call, data: Tensor, depth: int, targets: Tensor, updates: Tensor) -> Tensor:
    """`targets` count rows of `data`, which its first `depth` axes choose among."""
    reduction = call.attribute("reduction", "none")
    if reduction not in ("none", "mean", *COMBINE) or (reduction, data.type) == ("mean", "bool"):
        raise ModelError(f"there is no reduction {reduction!r} for {data.dtype}")
    if targets.empty or data.empty:
        return data
    rows, width = product(data.shape[:depth]), product(data.shape[depth:])
    table, news = reshape(data, [rows, width]), reshape(updates, [targets.size, width])
    if reduction == "none":
        result = _replace(table, targets, news)
    elif reduction == "mean":
        result = _mean(_Groups(targets, rows), table, news)
    else:
        result = _Groups(targets, rows).combine(COMBINE[reduction], table, news)
    return reshape(retyped(result, data.dtype), data.shape)


def _replace(table: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    """The last update of a row wins, as it does on a CPU."""
    last = last_places(targets, table.shape[0])

    def element(row: Index, column: Index) -> Expr:
        update = updates[ex.lookup(last[row], targets.size), column]
        return ex.select(last[row] >= 0, update, table[row, column])

    return tensor(table.shape, table.dtype, element)


class _Groups:
    """The updates sorted by their targets, so that each row's are a range."""

    def __init__(self, targets: Tensor, rows: Dim) -> None:
        self.targets, self.length = targets, targets.size
        self.order, ascending = sorted_vector(targets)
        self.starts = tensor(
            [rows + 1], INT32, lambda row: count_leading(self.length, lambda i: ascending[i] < row)
        )

    def size(self, row: Index) -> Expr:
        return self.starts[row + 1] - self.starts[row]

    def combine(self, combine: Combine, table: Tensor, updates: Tensor) -> Tensor:
        """Each row of `table` with all of its updates, in the type that they compute in."""
        length, starts, dtype = self.length, self.starts, NUMPY[table.type]
        terms = tensor(
            updates.shape, updates.dtype, lambda i, j: updates[ex.lookup(self.order[i], length), j]
        )
        blocked = length > 2 * _BLOCK
        if blocked:
            table = self._with_blocks(combine, table, terms)

        def element(row: Index, column: Index) -> Expr:
            first, blocks = self._whole_blocks(row)
            skipped = blocks * _BLOCK if blocked else ex.const(0, "i32")

            def step(i: Index, total: Expr) -> Expr:
                at = starts[row] + i
                at += ex.select(at < first * _BLOCK, ex.const(0, "i32"), skipped)
                return combine(total, terms[ex.lookup(at, length), column])

            count = self.size(row) - skipped
            return ex.fold(2 * _BLOCK, table[row, column], step, count, sweeps=True)

        return tensor(table.shape, dtype, element)

    def _whole_blocks(self, row: Index) -> tuple[Expr, Expr]:
        """The first block that holds only this row's updates, and how many do."""
        first = (self.starts[row] + (_BLOCK - 1)) / _BLOCK
        return first, ex.apply("max", self.starts[row + 1] / _BLOCK - first, 0)

    def _with_blocks(self, combine: Combine, table: Tensor, terms: Tensor) -> Tensor:
        count, dtype = self.length // _BLOCK, NUMPY[table.type]

        def block(at: Index, column: Index) -> Expr:
            def step(i: Index, total: Expr) -> Expr:
                return combine(total, terms[at * _BLOCK + i + 1, column])

            return ex.fold(_BLOCK - 1, terms[at * _BLOCK, column], step)

        totals = tensor([count, table.shape[1]], dtype, block)

        def element(row: Index, column: Index) -> Expr:
            first, blocks = self._whole_blocks(row)

            def step(i: Index, total: Expr) -> Expr:
                return combine(total, totals[ex.lookup(first + i, count), column])

            return ex.fold(count, table[row, column], step, blocks)

        return tensor(table.shape, dtype, element)


def _mean(groups: _Groups, table: Tensor, updates: Tensor) -> Tensor:
    """Of each element and its updates. No sum overflows where the mean would not."""
    if table.type != "f32":
        return _integer_mean(groups, table, updates)

    def shares(x: Tensor, row: Callable[[Index], Index]) -> Tensor:
        return tensor(
            x.shape, NUMPY["f32"], lambda i, j: x[i, j] / (groups.size(row(i)) + 1).cast("f32")
        )

    news = shares(updates, lambda at: ex.lookup(groups.targets[at], table.shape[0]))
    return groups.combine(COMBINE["add"], shares(table, lambda row: row), news)


def _integer_mean(groups: _Groups, table: Tensor, updates: Tensor) -> Tensor:
    """Sums the high and the low words apart, and rounds down."""
    wide: Type = "u64" if table.type == "u64" else "i64"

    def total(word: Callable[[Expr], Expr]) -> Tensor:
        old, new = (
            elementwise(lambda value: word(value.cast(wide)).cast("i64"), x, dtype=INT64)
            for x in (table, updates)
        )
        return groups.combine(COMBINE["add"], old, new)

    highs, lows = total(lambda value: value >> 32), total(lambda value: value & 0xFFFFFFFF)

    def element(row: Index, column: Index) -> Expr:
        count, high = (groups.size(row) + 1).cast("i64"), highs[row, column]
        top = high / count
        top -= (top * count > high).cast("i64")
        rest = (((high - top * count) << 32) + lows[row, column]).cast("u64") / count.cast("u64")
        return ((top << 32) + rest.cast("i64")).cast(table.type)

    return tensor(table.shape, table.dtype, element)
