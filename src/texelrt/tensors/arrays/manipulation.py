"""Functions that only move elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from texelrt.errors import InputError
from texelrt.tensors.arrays.operands import (
    Axes,
    axes_of,
    axis_of,
    common_type,
    operand,
    sizes_of,
    tensor,
)
from texelrt.tensors.dispatch import ints, op
from texelrt.tensors.integers import is_integer, is_readable

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor

END = 2**31 - 1  # a bound past the end of any axis


def reshape(x: Any, shape: Any, *, copy: bool | None = None) -> Tensor:
    return op("Reshape", operand(x), ints(sizes_of(shape)), allowzero=1)


def ravel(x: Any) -> Tensor:
    x = operand(x)
    return reshape(x, [x.size])


def permute_dims(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """With no axes, it reverses them."""
    x = operand(x)
    order = list(range(x.ndim))[::-1] if axes is None else list(axes_of(axes, x.ndim))
    return tensor(x) if order == list(range(x.ndim)) else op("Transpose", x, perm=order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    x = operand(x)
    order, a, b = list(range(x.ndim)), axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    order[a], order[b] = b, a
    return permute_dims(x, order)


def matrix_transpose(x: Any) -> Tensor:
    return swapaxes(x, -1, -2)


def moveaxis(x: Any, source: Axes, destination: Axes) -> Tensor:
    x = operand(x)
    moved, places = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(moved) != len(places):
        raise InputError(f"{len(moved)} axes cannot move to {len(places)} places")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def expand_dims(x: Any, axis: Axes = 0) -> Tensor:
    x = operand(x)
    axes = axes_of(axis, x.ndim + len(sizes_of(axis)))
    return op("Unsqueeze", x, ints(axes)) if axes else tensor(x)


def squeeze(x: Any, axis: Axes = None) -> Tensor:
    x = operand(x)
    axes = [at for at in axes_of(axis, x.ndim) if axis is not None or x.shape[at] == 1]
    if any(is_readable(x.shape[at]) and x.shape[at] != 1 for at in axes):
        raise _ShapeError(f"cannot squeeze the axes {axes} of {x.shape}")
    return op("Squeeze", x, ints(axes)) if axes else tensor(x)


class _ShapeError(InputError, ValueError):
    """The standard asks for a ValueError."""


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    result: list[int] = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        # A size that data decides cannot be compared, and is taken to be the one.
        size = next((size for size in sizes if not is_readable(size)), sizes[0])
        for other in sizes if is_readable(size) else ():
            if other != size and size == 1:
                size = other
            elif other != size and other != 1:
                raise _ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(size)
    return tuple(result[::-1])


def broadcast_to(x: Any, shape: Any) -> Tensor:
    x, sizes = operand(x), sizes_of(shape)
    if all(map(is_readable, (*x.shape, *sizes))):
        if broadcast_shapes(x.shape, sizes) != tuple(sizes):
            raise _ShapeError(f"the shape {x.shape} does not broadcast to {tuple(sizes)}")
    return op("Expand", x, ints(sizes))


def broadcast_arrays(*arrays: Any) -> list[Tensor]:
    parts = list(map(operand, arrays))
    shape = broadcast_shapes(*(x.shape for x in parts))
    return [op("Expand", x, ints(shape)) for x in parts]


def concat(arrays: Sequence[Any], axis: int | None = 0) -> Tensor:
    arrays = list(arrays)
    if not arrays:
        raise InputError("there are no arrays to join")
    dtype = common_type(*arrays)
    parts = [operand(x, dtype) for x in arrays]
    if axis is None:
        return concat(list(map(ravel, parts)))
    return op("Concat", *parts, axis=axis_of(axis, parts[0].ndim))


def stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    arrays = list(arrays)
    dtype = common_type(*arrays)
    return concat([expand_dims(operand(x, dtype), axis) for x in arrays], axis)


def hstack(arrays: Sequence[Any]) -> Tensor:
    parts = [_of_rank_at_least(x, 1) for x in arrays]
    return concat(parts, int(any(part.ndim > 1 for part in parts)))


def vstack(arrays: Sequence[Any]) -> Tensor:
    return concat([_of_rank_at_least(x, 2) for x in arrays])


def _of_rank_at_least(x: Any, rank: int) -> Tensor:
    x = tensor(x)
    return expand_dims(x, tuple(range(rank - x.ndim))) if x.ndim < rank else x


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    x = x[..., offset:] if offset >= 0 else x[..., -offset:, :]
    *outer, rows, columns = x.shape
    length = min(rows, columns)
    square = reshape(x[..., :length, :length], [*outer, length * length])
    return square[..., :: length + 1]


def narrow(x: Any, axis: int, start: Any, stop: Any = END) -> Tensor:
    return op("Slice", x, ints([start]), ints([stop]), ints([axis]))


def unstack(x: Any, axis: int = 0) -> tuple[Tensor, ...]:
    x = tensor(x)
    axis = axis_of(axis, x.ndim)
    return tuple(squeeze(narrow(x, axis, at, at + 1), axis) for at in range(x.shape[axis]))


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Into so many equal parts, or at these places."""
    x = tensor(x)
    axis, places = axis_of(axis, x.ndim), indices_or_sections
    if is_integer(places):
        count, length = int(places), x.shape[axis]
        if count < 1 or length % count:
            raise _ShapeError(f"{length!r} elements do not split into {count} equal parts")
        places = [length // count * part for part in range(1, count)]
    return [narrow(x, axis, *pair) for pair in itertools.pairwise([0, *sizes_of(places), END])]


def flip(x: Any, axis: Axes = None) -> Tensor:
    x = operand(x)
    axes = axes_of(axis, x.ndim)
    if not axes:
        return tensor(x)
    back = ints([-1] * len(axes))
    return op("Slice", x, back, ints([-END] * len(axes)), ints(axes), back)


def roll(x: Any, shift: Any, axis: Axes = None) -> Tensor:
    result = tensor(x)
    if axis is None:
        return reshape(roll(ravel(result), sum(sizes_of(shift)), 0), result.shape)
    shifts, axes = sizes_of(shift), sizes_of(axis)
    (count,) = broadcast_shapes([len(shifts)], [len(axes)])
    for step in range(count):
        at = axis_of(axes[step % len(axes)], result.ndim)
        if length := result.shape[at]:
            cut = length - shifts[step % len(shifts)] % length
            result = concat([narrow(result, at, cut), narrow(result, at, 0, cut)], at)
    return result


def tile(x: Any, repetitions: Any) -> Tensor:
    x, counts = operand(x), sizes_of(repetitions)
    x = expand_dims(x, range(len(counts) - x.ndim))
    return op("Tile", x, ints([1] * (x.ndim - len(counts)) + counts)) if x.ndim else x


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    x = ravel(x) if axis is None else operand(x)
    axis = axis_of(axis or 0, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not is_integer(repeats):
        try:
            places = np.repeat(np.arange(int(length)), np.asarray(repeats).astype(np.int64))
        except ValueError as error:
            raise _ShapeError(f"these repeats do not suit an axis of {length}: {error}") from None
        return op("Gather", x, places, axis=axis)
    outer, inner = math.prod(before), math.prod(after)
    copies = op("Expand", reshape(x, [outer, length, 1, inner]), ints([repeats, 1]))
    return reshape(copies, [*before, length * repeats, *after])


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """The modes are constant, edge, reflect and wrap."""
    x = operand(x)
    pairs = [sizes_of(pair) for pair in ([pad_width] if is_integer(pad_width) else pad_width)]
    if len(pairs) == 2 and all(map(is_integer, pad_width)):
        pairs = [list(pad_width)]
    pairs *= x.ndim if len(pairs) == 1 else 1
    widths = [pair[0] for pair in pairs] + [pair[-1] for pair in pairs]
    if len(pairs) != x.ndim or any(is_readable(width) and width < 0 for width in widths):
        raise _ShapeError(f"the widths {pad_width!r} do not pad the shape {x.shape}")
    return op("Pad", x, ints(widths), operand(constant_values, x.dtype), mode=mode)
