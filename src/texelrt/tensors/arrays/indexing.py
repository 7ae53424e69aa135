"""NumPy's indexing: integers, slices, index arrays and masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from texelrt.errors import InputError
from texelrt.primitives.types import BOOL, INT32, INT64
from texelrt.tensors.arrays import manipulation as moving
from texelrt.tensors.arrays.manipulation import END
from texelrt.tensors.arrays.operands import RangeError, axis_of, kind_of, operand, tensor
from texelrt.tensors.dispatch import ints, op
from texelrt.tensors.integers import TracedInt, is_integer, is_readable

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor

_ALL = slice(None)


def nonzero(x: Any) -> tuple[Tensor, ...]:
    x = operand(x)
    if x.ndim == 0:
        raise InputError("a tensor of rank 0 has no indices")
    return moving.unstack(op("NonZero", x))


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    x = moving.ravel(x) if axis is None else operand(x)
    return op("Gather", x, _positions(indices), axis=axis_of(axis or 0, x.ndim))


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    x, places = moving.ravel(x) if axis is None else operand(x), _positions(indices)
    axis = axis_of(axis or 0, x.ndim)
    if places.ndim != x.ndim:
        raise InputError(f"indices of the shape {places.shape} do not suit {x.shape}")

    def spread(a: Any, like: Any) -> Tensor:
        shape = (1 if at == axis else size for at, size in enumerate(like.shape))
        return op("Expand", a, ints(shape))

    return op("GatherElements", spread(x, places), spread(places, x), axis=axis)


def _array(index: Any) -> Any:
    """An empty list is one of integers."""
    empty = isinstance(index, list | tuple) and not len(index)
    try:
        result = operand(index, INT64 if empty else None)
        if kind_of(result.dtype) != "f":
            return result
        found = f"an array of {result.dtype}"
    except InputError:
        found = type(index).__name__
    raise RangeError(
        f"an index is an integer, a slice, None, ..., or an array of integers or booleans; "
        f"not {found}"
    )


def _positions(indices: Any) -> Any:
    array = _array(indices)
    return array if array.dtype == INT32 else operand(array, INT64)


def index(x: Tensor, key: Any) -> Tensor:
    parts = [
        part
        if part is None or part is ... or isinstance(part, slice) or is_integer(part)
        else _array(part)
        for part in (key if isinstance(key, tuple) else (key,))
    ]
    # Index arrays keep their place in the result only if nothing stands between them.
    arrays = [at for at, part in enumerate(parts) if is_integer(part) or _is_array(part)]
    together = not arrays or arrays[-1] - arrays[0] < len(arrays)
    x, parts = _one_for_each_axis(x, parts)
    for size, part in zip(x.shape, parts, strict=True):
        _check_range(part, size)
    if any(map(_is_array, parts)):
        x = _sliced(x, [part if isinstance(part, slice) else _ALL for part in parts])
        picked = {
            at: _positions(part) for at, part in enumerate(parts) if not isinstance(part, slice)
        }
        return _gathered(x, picked, together)
    x = _sliced(x, [_single(part) if is_integer(part) else part for part in parts])
    return moving.squeeze(x, [at for at, part in enumerate(parts) if is_integer(part)])


def _is_array(part: Any) -> bool:
    return hasattr(part, "shape") and not is_integer(part)


def _is_mask(part: Any) -> bool:
    return _is_array(part) and part.dtype == BOOL


def _one_for_each_axis(x: Tensor, given: list[Any]) -> tuple[Tensor, list[Any]]:
    """Adds the new axes to `x`, spells the ellipsis out, and makes index arrays of masks."""
    used = sum(p.ndim if _is_mask(p) else p is not None and p is not ... for p in given)
    ellipses = sum(part is ... for part in given)
    if used > x.ndim or ellipses > 1:
        raise RangeError(f"too many indices for the shape {x.shape}")
    parts: list[Any] = []
    new_axes: list[int] = []
    for part in given if ellipses else [*given, ...]:
        if part is ...:
            parts += [_ALL] * (x.ndim - used)
        elif part is None or (_is_mask(part) and part.ndim == 0):
            new_axes.append(len(parts))
            parts += [_ALL] if part is None else _true_places(part.reshape(1))
        elif _is_mask(part):
            covered = x.shape[len(parts) - len(new_axes) :][: part.ndim]
            # An empty mask suits any axis, as in NumPy.
            pairs = zip(part.shape, covered, strict=True)
            if any(is_readable(a) and is_readable(b) and a not in (b, 0) for a, b in pairs):
                raise RangeError(f"a mask of the shape {part.shape} does not suit {x.shape}")
            parts += _true_places(part)
        else:
            parts.append(part)
    return moving.expand_dims(x, new_axes), parts


def _true_places(mask: Any) -> Sequence[Any]:
    return np.nonzero(mask) if isinstance(mask, np.ndarray) else nonzero(mask)


def _check_range(part: Any, size: Any) -> None:
    """The device checks the indices that only it can see."""
    seen = [part] if is_integer(part) else []
    if isinstance(part, np.ndarray) and part.size:
        seen = [int(part.min()), int(part.max())]
    for place in filter(is_readable, seen if is_readable(size) else ()):
        if not -size <= place < size:
            raise RangeError(f"the index {place!r} is out of range for an axis of {size!r}")


def _single(place: Any) -> slice:
    place = place if isinstance(place, TracedInt) else int(place)
    return slice(place, None if is_readable(place) and place == -1 else place + 1)


def _sliced(x: Tensor, parts: Sequence[slice]) -> Tensor:
    rows = [
        (*_bounds(part, x.shape[axis]), axis)
        for axis, part in enumerate(parts)
        if not (part.start is None and part.stop is None and part.step is None)
    ]
    if not rows:
        return x
    starts, stops, steps, axes = map(ints, zip(*rows, strict=True))
    return op("Slice", x, starts, stops, axes, steps)


def _bounds(part: slice, size: Any) -> tuple[Any, Any, int]:
    """As ONNX's Slice takes them."""
    try:
        start, stop = (
            x if x is None or isinstance(x, TracedInt) else max(-END, min(x.__index__(), END))
            for x in (part.start, part.stop)
        )
        step = 1 if part.step is None else max(-END, min(part.step.__index__(), END))
    except AttributeError:
        raise RangeError(f"the bounds of a slice are integers, not those of {part}") from None
    if step == 0:
        raise RangeError("the step of a slice cannot be 0")
    if not any(isinstance(x, TracedInt) for x in (start, stop, size)):
        # Counted from the front, so that one plan serves all such slices.
        start, stop, _ = slice(start, stop, step).indices(size)
        return (0, 0, 1) if start < 0 else (start, -END if stop < 0 else stop, step)
    if step < 0 and start is not None and is_readable(size) and start < -size:
        return 0, 0, 1  # ONNX would start at the first element
    first, last = (0, END) if step > 0 else (END, -END)
    return first if start is None else start, last if stop is None else stop, step


def _gathered(x: Tensor, picked: dict[int, Any], together: bool) -> Tensor:
    axes = list(picked)
    if len(axes) == 1:
        return op("Gather", x, picked[axes[0]], axis=axes[0])
    try:
        places = moving.broadcast_arrays(*picked.values())
    except ValueError as error:
        raise RangeError(f"the index arrays do not suit one another: {error}") from None
    front = moving.moveaxis(x, axes, range(len(axes)))
    result = op("GatherND", front, tensor(moving.stack(places, -1), INT64))
    rank = places[0].ndim
    return (
        moving.moveaxis(result, range(rank), range(axes[0], axes[0] + rank)) if together else result
    )
