"""Sorting, searching and distinct values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from texelrt.errors import InputError
from texelrt.primitives.types import INT64
from texelrt.tensors.arrays import elementwise as each
from texelrt.tensors.arrays.creation import zeros
from texelrt.tensors.arrays.indexing import take
from texelrt.tensors.arrays.manipulation import ravel, reshape
from texelrt.tensors.arrays.operands import axis_of, common_type, operand, tensor, widened
from texelrt.tensors.dispatch import call, ints
from texelrt.tensors.operators import standard

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor


def _ordered(x: Any, axis: int | None, descending: bool) -> list[Tensor]:
    x = ravel(x) if axis is None else operand(x)
    axis = axis_of(axis or 0, x.ndim)
    operands = operand(x, widened("TopK", x.dtype)), ints([x.shape[axis]])
    return call(standard("TopK"), operands, {"axis": axis, "largest": int(descending)}, 2)


def sort(x: Any, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    return tensor(_ordered(x, axis, descending)[0], common_type(x))


def argsort(
    x: Any, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """It is always stable."""
    return _ordered(x, axis, descending)[1]


def searchsorted(x1: Any, x2: Any, side: str = "left", sorter: Any = None) -> Tensor:
    if side not in ("left", "right"):
        raise InputError(f"the side is 'left' or 'right', not {side!r}")
    dtype = common_type(x1, x2)
    table, values = tensor(x1 if sorter is None else take(x1, sorter), dtype), tensor(x2, dtype)
    if table.ndim != 1:
        raise InputError(f"only a vector can be searched, not the shape {table.shape}")
    length, found = table.shape[0], zeros(values.shape, INT64)
    steps = [1]
    while steps[-1] <= length:
        steps.append(steps[-1] * 2)
    for step in reversed(steps[:-1]):
        further = found + step
        entry = take(table, each.minimum(further, length) - 1)
        passed = _precedes(entry, values) if side == "left" else ~_precedes(values, entry)
        found = each.where(passed & (further <= length), further, found)
    return found


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    """NaN sorts last."""
    return (a < b) | (each.isnan(b) & ~each.isnan(a)) if a.dtype.kind not in "biu" else a < b


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Any) -> UniqueAll:
    """The values come sorted. All NaNs are one value, as in NumPy's `unique`."""
    x = operand(x)
    values, indices, inverse, counts = call(standard("Unique"), [x], {}, 4)
    return UniqueAll(values, indices, reshape(inverse, x.shape), counts)


def unique_counts(x: Any) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any) -> Tensor:
    return call(standard("Unique"), [operand(x)], {})[0]
