"""Operators that only rearrange elements, or that speak of shapes."""

from __future__ import annotations

import numpy as np

from texelrt.errors import InputError
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import axis_of, show
from texelrt.primitives.tensor import Tensor, constant, sizes, tensor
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
    fill = constant(call.attribute("value", np.zeros(1, np.float32)).reshape(()))
    return tensor(call.dims(shape), fill.dtype, lambda *_: fill[()])


@op("Reshape")
def reshape(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    dims = call.dims(shape)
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
    for axis in sorted(axis_of(axis, x.rank + len(chosen)) for axis in chosen):
        dims.insert(axis, 1)
    return compose.reshape(x, dims)


@op("Transpose")
def transpose(call: Call, x: Tensor) -> Tensor:
    return compose.transpose(x, call.attribute("perm", list(reversed(range(x.rank)))))


@op("Expand")
def expand(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    return compose.expand(x, call.dims(shape))


@op("Concat")
def concat(call: Call, *parts: Tensor) -> Tensor:
    return compose.concat(parts, axis_of(call.attribute("axis", 1), parts[0].rank))


@op("Split")
def split(call: Call, x: Tensor, given: Tensor | None = None) -> list[Tensor]:
    axis, count = axis_of(call.attribute("axis", 0), x.rank), len(call.node.outputs)
    whole = x.shape[axis]
    lengths = call.dims(given) if given is not None else call.attribute("split", None)
    if not lengths:
        each = ceil_div(whole, count)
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
    for first, last, axis, step in zip(firsts, lasts, chosen, strides, strict=True):
        axis = axis_of(axis, x.rank)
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


@op("Range")
def range_(call: Call, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    count: Dim
    if start.type == "f32":
        (first,), (last,), (stride,) = map(call.floats, (start, limit, delta))
        count = int(np.ceil((last - first) / stride)) if stride else -1
    else:
        (low,), (high,), (step,) = call.dims(start), call.dims(limit), call.ints(delta)
        count = -((low - high) // step) if step else -1
    origin, spacing = start[[0] * start.rank], delta[[0] * delta.rank]
    return tensor(
        [max(count, 0)], start.dtype, lambda i: origin + spacing * ex.const(i, start.type)
    )
