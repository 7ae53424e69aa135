"""Whole-tensor building blocks that many ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from texelrt.errors import InputError
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.expr import Expr, Reduction
from texelrt.primitives.tensor import (
    Fed,
    Map,
    Need,
    Shape,
    Tensor,
    Update,
    constant,
    contraction,
    tensor,
)
from texelrt.primitives.types import FLOAT32, NUMPY, DType, is_float
from texelrt.primitives.walk import substitute
from texelrt.sizes.index import Index, IndexLike, Var, flatten, unflatten
from texelrt.sizes.size import Dim, Size, ceil_div, hint, product, same

# The most tensors that one map reads of its own accord, which leaves room in the fewest bindings.
_FAN_IN = 3
# A longer reduction goes in two levels, so that it fills the device and no loop runs for long.
_LONGEST = 2**14
_PART = 2**11


def show(shape: Sequence[Dim]) -> str:
    return str(list(map(hint, shape)))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def agree(a: Dim, b: Dim, what: str = "sizes") -> Dim:
    """Checks that two sizes are equal, and gives the simpler one."""
    if a != b:
        raise InputError(f"{what} disagree: {hint(a)} and {hint(b)}")
    return b if isinstance(a, Size) and isinstance(b, int) else a


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if same(dim, 1):
                continue
            if same(result[axis], 1) or (hint(result[axis]) != hint(dim) and result[axis] == 1):
                result[axis] = dim
            elif hint(dim) == hint(result[axis]):
                result[axis] = agree(result[axis], dim)
            elif dim != 1:
                raise InputError(f"the shapes {' and '.join(map(show, shapes))} do not broadcast")
    return tuple(result)


def spread(shape: Sequence[Dim], onto: Sequence[Dim], indices: Sequence[Index]) -> list[Index]:
    """Where an element of the broadcast shape `onto` lies in an operand of `shape`."""
    skip = len(onto) - len(shape)
    return [
        index if not same(dim, 1) and dim == whole else Index.of(0)
        for dim, whole, index in zip(shape, onto[skip:], indices[skip:], strict=True)
    ]


def elementwise(
    function: Callable[..., Expr], *inputs: Tensor, dtype: DType | None = None
) -> Tensor:
    """Applies `function` with broadcasting. The type is the first input's unless given."""
    shape = broadcast_shapes(*(x.shape for x in inputs))
    return tensor(
        shape,
        inputs[0].dtype if dtype is None else dtype,
        lambda *at: function(*(x[spread(x.shape, shape, at)] for x in inputs)),
    )


def retyped(x: Tensor, dtype: DType) -> Tensor:
    """The same values under another type that computes alike. Floats are not rounded."""
    return x if x.dtype == dtype else elementwise(lambda value: value, x, dtype=dtype)


def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    whole = broadcast_shapes(x.shape, shape)
    return tensor(whole, x.dtype, lambda *at: x[spread(x.shape, whole, at)])


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if product(shape) != x.size:
        raise InputError(f"cannot reshape {show(x.shape)} to {show(shape)}")
    if x.array is not None and x.array.flags.c_contiguous:
        return constant(x.array.reshape([int(dim) for dim in shape]))
    return tensor(shape, x.dtype, lambda *at: x[unflatten(flatten(at, shape), x.shape)])


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    if sorted(axes) != list(range(x.rank)):
        raise InputError(f"{list(axes)} is not a permutation of {x.rank} axes")
    if x.array is not None and not x.empty:
        return constant(x.array.transpose(axes))
    return tensor(
        [x.shape[axis] for axis in axes],
        x.dtype,
        lambda *at: x[[at[axes.index(axis)] for axis in range(x.rank)]],
    )


def replaced(items: Sequence[IndexLike], axis: int, item: IndexLike) -> list[IndexLike]:
    return [*items[:axis], item, *items[axis + 1 :]]


def resized(shape: Sequence[Dim], axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def narrow(x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
    """`length` elements along an axis, from `start`."""
    if same(start, 0) and same(length, x.shape[axis]) and step == 1:
        return x
    return tensor(
        resized(x.shape, axis, length),
        x.dtype,
        lambda *at: x[replaced(at, axis, at[axis] * step + start)],
    )


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.rank > axis and part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _FAN_IN:
        step = -(-len(parts) // _FAN_IN)
        return concat([concat(parts[i : i + step], axis) for i in range(0, len(parts), step)], axis)
    shape = list(parts[0].shape)
    for part in parts[1:]:
        agree(part.rank, len(shape), "ranks")
        for at, dim in enumerate(part.shape):
            shape[at] = shape[at] + dim if at == axis else agree(shape[at], dim)

    def element(*at: Index) -> Expr:
        start, result = shape[axis], ex.const(0, parts[0].type)
        for part in reversed(parts):
            start -= part.shape[axis]
            index = at[axis] - start
            result = ex.masked(
                ex.inside(index, part.shape[axis]), part[replaced(at, axis, index)], result
            )
        return result

    whole = tensor(shape, parts[0].dtype, element)
    if isinstance(whole.source, Map):
        whole.source.joins = axis, tuple(parts)
    return whole


def appended(past: Tensor, rows: Tensor, axis: int) -> Tensor:
    """`concat`, of which the result may come back as the next run's `past`."""
    result = concat([past, rows], axis)
    if rows.empty or rows.rank < 2 or rows.array is not None or result is past:
        return result
    fresh = elementwise(lambda value: value, rows) if result is rows else result
    return as_append(fresh, past, rows, axis)


def as_append(
    result: Tensor, past: Tensor, rows: Tensor, axis: int, check: Tensor | None = None
) -> Tensor:
    """Notes that a map is `past` and then `rows`."""
    source, starts = result.source, resized([0] * rows.rank, axis, past.shape[axis])
    assert isinstance(source, Map)
    result.source = Update(
        source.variables, source.exprs, base=past, rows=rows, starts=starts, axis=axis, check=check
    )
    result.source.joins = source.joins
    return result


def updated(base: Tensor, rows: Tensor, starts: Sequence[Dim], in_place: bool) -> Tensor:
    """`base` with `rows` written from `starts` on."""
    spans = zip(starts, rows.shape, base.shape, strict=True)
    if not all(0 <= start <= whole - length for start, length, whole in spans):
        raise InputError(f"a write of {show(rows.shape)} at {show(starts)} is out of range")

    def element(*at: Index) -> Expr:
        return padded(rows, list(map(Index.__sub__, at, starts)), base[at])

    result = tensor(base.shape, base.dtype, element)
    source = result.source
    assert isinstance(source, Map)
    result.source = Update(
        source.variables,
        source.exprs,
        base=base,
        rows=rows,
        starts=tuple(starts),
        in_place=in_place,
    )
    return result


def padded(x: Tensor, indices: Sequence[IndexLike], fill: ex.Operand = 0) -> Expr:
    """An element of `x`, or `fill` where the indices are out of range."""
    within = ex.TRUE
    for index, dim in zip(indices, x.shape, strict=True):
        within &= ex.inside(index, dim)
    return ex.masked(within, x[indices], fill)


def checked_index(value: Expr, extent: Dim) -> Index:
    """An index from data. A negative one counts from the end, and one out of range is an error."""
    if value.op == "const" and -extent <= value.constant < extent:
        return Index.of(value.constant + extent if value.constant < 0 else value.constant)
    if extent == 0:
        raise InputError("an index is out of range: the axis is empty")
    if value.type in ("u32", "u64"):
        valid = value < extent
    else:
        valid = (value >= -extent) & (value < extent)
    value = ex.require(valid, value.cast("i32"), "an index is out of range")
    return ex.lookup(ex.select(value < 0, value + extent, value), extent)


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x`, with the wish that its axes lie in memory in this order, outermost first."""
    if isinstance(x.source, Fed):
        x = elementwise(lambda value: value, x)
    if x.order is None:
        x.order = tuple(order)
    return x


def needing(need: Need, x: Tensor) -> Tensor:
    x.need = max(x.need, need)
    return x


def reduce(
    kind: Reduction,
    x: Tensor,
    axes: Sequence[int],
    keep: bool = True,
    before: Callable[[Expr], Expr] = lambda value: value,
) -> Tensor:
    """Reduces `before(x)` over `axes`. Floats give float32, whatever they came as."""
    axes = sorted(axes)
    dtype = FLOAT32 if is_float(x.dtype) else x.dtype
    if not x.empty and product(x.shape[axis] for axis in axes) > _LONGEST:
        return retyped(reduce(kind, _parts(kind, x, axes, before), axes, keep), dtype)
    kept = [axis for axis in range(x.rank) if keep or axis not in axes]

    def element(*at: Index) -> Expr:
        def term(*inner: Index) -> Expr:
            position = dict(zip(kept, at, strict=True)) | dict(zip(axes, inner, strict=True))
            return before(x[[position[axis] for axis in range(x.rank)]])

        return ex.reduce(kind, [x.shape[axis] for axis in axes], term)

    shape = [1 if axis in axes else x.shape[axis] for axis in kept]
    return tensor(shape, dtype, element)


def side_by_side(shape: Sequence[Dim], dtype: DType, element: Callable[..., list[Expr]]) -> Tensor:
    """A few statistics of the same elements along one more axis, so one kernel makes them all."""
    variables = tuple(map(Var, shape))
    values = element(*map(Index.of, variables))

    def chosen(*at: Index) -> Expr:
        *others, result = (substitute(value, variables, at[:-1]) for value in values)
        for place in reversed(range(len(others))):
            result = ex.select(ex.less(at[-1], place + 1), others[place], result)
        return result

    result = tensor([*shape, len(values)], dtype, chosen)
    result.order = tuple(range(result.rank))
    return result


def unstacked(x: Tensor) -> list[Tensor]:
    """The slices along the last axis."""

    def at_place(place: int) -> Tensor:
        return tensor(x.shape[:-1], x.dtype, lambda *at: x[[*at, place]])

    return list(map(at_place, range(x.shape[-1])))


def _parts(
    kind: Reduction, x: Tensor, axes: Sequence[int], before: Callable[[Expr], Expr]
) -> Tensor:
    """The reductions of equal parts of the box `axes`, side by side along the first of them."""
    box = [x.shape[axis] for axis in axes]
    length = product(box)

    def element(*at: Index) -> Expr:
        def term(step: Index) -> Expr:
            place = at[axes[0]] * _PART + step
            position = dict(enumerate(at)) | dict(zip(axes, unflatten(place, box), strict=True))
            value = before(x[list(position.values())])
            return ex.masked(ex.less(place, length), value, ex.identity(kind, value.type))

        return ex.reduce(kind, [_PART], term)

    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]
    dtype = FLOAT32 if is_float(x.dtype) else NUMPY[x.type]
    return tensor(resized(shape, axes[0], ceil_div(length, _PART)), dtype, element)


def mean(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    count = 1 if x.empty else product(x.shape[axis] for axis in axes)  # as in onnxruntime
    return elementwise(lambda total: total / count, reduce("add", x, axes, keep))


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = reduce("peak", needing(Need.LOGIT, x), axes)
    powers = elementwise(lambda value, top: fn.decay(value - top), x, peak, dtype=FLOAT32)
    total = reduce("add", powers, axes)
    result = elementwise(lambda power, whole: power / whole, powers, total, dtype=x.dtype)
    if isinstance(result.source, Map) and list(axes) == [x.rank - 1]:
        result.source.softmax_of = x
    return result


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `matmul`."""
    if a.rank == 0 or b.rank == 0:
        raise InputError("a scalar has no matrix product")
    depth = agree(a.shape[-1], b.shape[-min(2, b.rank)], "the inner sizes of the product")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    if b.array is not None and b.rank == 2:
        b = in_order(b, (1, 0))  # a product with one row wants each sum's terms side by side

    def factors(at: tuple[Index, ...], summed: tuple[Index, ...]) -> tuple[Expr, Expr]:
        outer, row, column = (
            at[: len(batch)],
            at[len(batch) :][: len(rows)],
            at[len(batch) + len(rows) :],
        )
        return (
            a[[*spread(a.shape[:-2], batch, outer), *row, *summed]],
            b[[*spread(b.shape[:-2], batch, outer), *summed, *column]],
        )

    return contraction((*batch, *rows, *columns), a.dtype, [depth], factors)
