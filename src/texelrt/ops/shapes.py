"""Operators that only rearrange elements, or that speak of shapes."""

from __future__ import annotations

import numpy as np

from texelrt.errors import InputError, ModelError
from texelrt.ops.checks import check_rank, choice, distinct_axes, of_rank, scalar
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import axis_of, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, constant, sizes, tensor
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div, hint, product


@op("Identity")
def identity(call: Call, x: Tensor) -> Tensor:
    return x


@op("Shape")
def shape(call: Call, x: Tensor) -> Tensor:
    return sizes(x.shape[call.attribute("start", 0) : call.attribute("end", None)])


@op("Size")
def size(call: Call, x: Tensor) -> Tensor:
    return sizes(x.size)


@op("ConstantOfShape")
def constant_of_shape(call: Call, shape: Tensor) -> Tensor:
    fill = constant(call.attribute("value", np.zeros(1, np.float32)))
    value = scalar(fill, "the value")
    return tensor(_listed(call, shape, "the shape"), fill.dtype, lambda *_: value)


def _listed(call: Call, x: Tensor, what: str) -> list[Dim]:
    if x.rank > 1:
        raise InputError(f"{what} must be a list, not of the shape {show(x.shape)}")
    return call.dims(x)


@op("Reshape")
def reshape(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    dims = _listed(call, shape, "the shape")
    if any(dim < -1 for dim in dims) or dims.count(-1) > 1:
        raise InputError(f"the shape {show(dims)} may hold one -1, and no other negative size")
    if not call.attribute("allowzero", 0):
        dims = [
            x.shape[axis] if dim == 0 and axis < x.rank else dim for axis, dim in enumerate(dims)
        ]
    if -1 in dims:
        axis = dims.index(-1)
        rest = product(dims[:axis] + dims[axis + 1 :])
        if rest <= 0:
            raise InputError(f"cannot reshape {show(x.shape)} to {show(dims)}")
        dims[axis] = x.size // rest
    return compose.reshape(x, dims)


@op("Flatten")
def flatten(call: Call, x: Tensor) -> Tensor:
    axis = call.attribute("axis", 1)
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return compose.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@op("Squeeze")
def squeeze(call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = call.axes(axes) or [axis for axis in range(x.rank) if x.shape[axis] == 1]
    dropped = {axis_of(axis, x.rank) for axis in chosen}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise InputError(f"cannot squeeze the axes {chosen} of {show(x.shape)}")
    return compose.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@op("Unsqueeze")
def unsqueeze(call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen, dims = call.axes(axes) or [], list(x.shape)
    for axis in sorted(distinct_axes(chosen, x.rank + len(chosen))):
        dims.insert(axis, 1)
    return compose.reshape(x, dims)


@op("Transpose")
def transpose(call: Call, x: Tensor) -> Tensor:
    return compose.transpose(x, call.attribute("perm", list(reversed(range(x.rank)))))


@op("Expand")
def expand(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    return compose.expand(x, _listed(call, shape, "the shape"))


@op("Concat")
def concat(call: Call, *parts: Tensor) -> Tensor:
    for part in parts:
        compose.agree(parts[0].rank, part.rank, "ranks")
    axis = axis_of(call.attribute("axis", 1), parts[0].rank)
    if len(parts) == 2:
        return compose.appended(parts[0], parts[1], axis)
    return compose.concat(parts, axis)


@op("Split")
def split(call: Call, x: Tensor, given: Tensor | None = None) -> list[Tensor]:
    axis, count = axis_of(call.attribute("axis", 0), x.rank), len(call.node.outputs)
    whole = x.shape[axis]
    lengths = call.dims(given) if given is not None else call.attribute("split", None)
    if call.attribute("num_outputs", count) != count:
        raise ModelError(f"num_outputs differs from the number of its outputs, {count}")
    if not lengths:
        each = ceil_div(whole, count) if call.opset >= 18 else whole // count
        lengths = [max(0, min(each, whole - each * part)) for part in range(count)]
    if len(lengths) != count or sum(lengths) != whole:
        raise InputError(f"cannot split {hint(whole)} into {count} parts of sizes {show(lengths)}")
    start: Dim = 0
    parts = []
    for length in lengths:
        parts.append(compose.narrow(x, axis, start, length))
        start += length
    return parts


@op("Slice")
def slice_(
    call: Call,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = call.attribute("starts") if starts is None else call.dims(starts)
    lasts = call.attribute("ends") if ends is None else call.dims(ends)
    chosen = call.axes(axes) or range(len(firsts))
    strides = [1] * len(firsts) if steps is None else call.ints(steps)
    if not len(firsts) == len(lasts) == len(chosen) == len(strides) or 0 in strides:
        raise InputError("starts, ends, axes and steps must be of one length, with no step of 0")
    chosen = distinct_axes(chosen, x.rank)
    for first, last, axis, step in zip(firsts, lasts, chosen, strides, strict=True):
        dim = x.shape[axis]
        top = dim if step > 0 else dim - 1
        first = _bound(first, dim, 0, top)
        last = _bound(last, dim, 0 if step > 0 else -1, top)
        span = last - first if step > 0 else first - last
        length = ceil_div(span, abs(step)) if span > 0 else 0
        x = compose.narrow(x, axis, first, length, step if abs(step) < 2**31 else 1)
    return x


def _bound(index: Dim, dim: Dim, low: Dim, high: Dim) -> Dim:
    if abs(hint(index)) >= 2**31 - 1:  # past any tensor's end, which needs no guard
        return high if index > 0 else min(low, high)
    return min(max(index + dim if index < 0 else index, low), high)


@op("Tile")
def tile(call: Call, x: Tensor, repeats: Tensor) -> Tensor:
    counts = _listed(call, repeats, "the repeats")
    if len(counts) != x.rank or any(count < 0 for count in counts):
        raise InputError(f"cannot repeat {show(x.shape)} by {show(counts)}")
    return tensor(
        [dim * count for dim, count in zip(x.shape, counts, strict=True)],
        x.dtype,
        lambda *at: x[[index % dim for index, dim in zip(at, x.shape, strict=True)]],
    )


def _blocks(call: Call, x: Tensor) -> tuple[int, bool]:
    """The side of a block, and whether the place in it is the outer part of the channel."""
    of_rank(x, "the input", 4)
    side = call.attribute("blocksize")
    if side < 1:
        raise ModelError(f"blocksize is {side}, but must be positive")
    return side, choice(call, "mode", "DCR", {"DCR": True, "CRD": False})


@op("DepthToSpace")
def depth_to_space(call: Call, x: Tensor) -> Tensor:
    side, outer = _blocks(call, x)
    batch, depth, height, width = x.shape
    if depth % side**2:
        raise InputError(f"{hint(depth)} channels do not make blocks of {side} by {side}")
    channels = depth // side**2

    def element(n: Index, c: Index, row: Index, column: Index) -> Expr:
        place = row % side * side + column % side
        channel = place * channels + c if outer else c * side**2 + place
        return x[n, channel, row // side, column // side]

    return tensor([batch, channels, height * side, width * side], x.dtype, element)


@op("SpaceToDepth")
def space_to_depth(call: Call, x: Tensor) -> Tensor:
    side, outer = _blocks(call, x)
    batch, channels, height, width = x.shape
    if height % side or width % side:
        raise InputError(f"{show(x.shape)} does not divide into blocks of {side} by {side}")

    def element(n: Index, c: Index, row: Index, column: Index) -> Expr:
        place, channel = (c // channels, c % channels) if outer else (c % side**2, c // side**2)
        return x[n, channel, row * side + place // side, column * side + place % side]

    return tensor([batch, channels * side**2, height // side, width // side], x.dtype, element)


@op("ReverseSequence")
def reverse_sequence(call: Call, x: Tensor, lengths: Tensor) -> Tensor:
    check_rank(x, "the input", 2)
    of_rank(lengths, "the lengths", 1)
    time = choice(call, "time_axis", 0, {0: 0, 1: 1})
    batch = choice(call, "batch_axis", 1, {1 - time: 1 - time})
    compose.agree(x.shape[batch], lengths.shape[0], "the batch and the number of lengths")

    def element(*at: Index) -> Expr:
        length, step = lengths[at[batch]], ex.index_value(at[time])
        valid = (length >= 0) & (length <= x.shape[time])
        length = ex.require(valid, length.cast("i32"), "a sequence length is out of range")
        source = ex.lookup(ex.select(step < length, length - 1 - step, step), x.shape[time])
        return x[compose.replaced(at, time, source)]

    return tensor(x.shape, x.dtype, element)
