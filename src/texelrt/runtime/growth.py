"""Lets a decoder's `present` grow in the memory of its `past`, though neither ever changes.

Both are the first part of a longer array. Only the first append to a `past` may use the room after
it, and any other gets a copy.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from texelrt.backends.base import DeviceArray, Engine
from texelrt.primitives.types import Array, DType

_LEAST_SPARE, _SPARE_BYTES = 256, 2**22  # places along the axis, if they take no more than this
_MOST_RUNS = 4096  # that are copied when an array moves


@dataclass(frozen=True)
class Roomy:
    storage: Any
    axis: int


class Form(NamedTuple):
    """All that a plan needs to know of a `Prefix`. A cache's layers share one, to be quick."""

    shape: tuple[int, ...]
    room: int
    dtype: DType
    storage: Roomy

    def with_length(self, length: int) -> Form:
        return Form(_resized(self.shape, self.storage.axis, length), *self[1:])


class Prefix:
    """The first places of `whole` along an axis."""

    __slots__ = ("_claim", "dtype", "form", "shape", "storage", "whole")

    def __init__(self, whole: DeviceArray, form: Form) -> None:
        self.whole, self.form, self._claim = whole, form, {0: True}
        self.shape, _, self.dtype, self.storage = form

    @property
    def axis(self) -> int:
        return self.storage.axis

    def claim(self, length: int) -> bool:
        """Whether the caller may write up to `length`. Among threads too, only one may."""
        return length <= self.form.room and self._claim.pop(0, False)

    def numpy(self) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):  # the room after it may hold anything
            return np.ascontiguousarray(self.whole.numpy()[tuple(map(slice, self.shape))])


def _resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def as_prefix(result: Any, axis: int) -> Any:
    """A result that was appended to once, and so may well be again. It has no room yet."""
    if not hasattr(result, "storage") or math.prod(result.shape[:axis]) > _MOST_RUNS:
        return result
    storage = Roomy(result.storage, axis)
    return Prefix(result, Form(result.shape, result.shape[axis], result.dtype, storage))


class Growth(NamedTuple):
    """A result that a stage writes after one of its inputs."""

    past: str
    present: str


def make_room(
    engine: Engine, values: Mapping[str, Any], growths: Sequence[Growth], lengths: Sequence[int]
) -> dict[str, Prefix]:
    """Claims the room after each past. Gives roomier copies of those that have none."""
    full = {
        past: (values[past], length)
        for (past, _), length in zip(growths, lengths, strict=True)
        if not values[past].claim(length)
    }
    if not full:
        return {}
    most = engine.target.capabilities.binding_bytes
    wanted = [(old.whole, old.axis, _room(old, length, most)) for old, length in full.values()]
    copies = {}
    for (name, (old, _)), whole in zip(full.items(), engine.arrays.resized(wanted), strict=True):
        copies[name] = Prefix(whole, old.form._replace(room=whole.shape[old.axis]))
        copies[name].claim(0)
    return copies


def add_presents(values: dict[str, Any], growths: Sequence[Growth], lengths: Sequence[int]) -> None:
    """Comes after the run that wrote them."""
    before, grown, form = None, 0, None
    for (past, present), length in zip(growths, lengths, strict=True):
        old = values[past]
        if length != grown or old.form != before:
            before, grown, form = old.form, length, old.form.with_length(length)
        assert form is not None
        values[present] = Prefix(old.whole, form)


def _room(past: Prefix, length: int, most_bytes: int) -> int:
    place = math.prod(_resized(past.shape, past.axis, 1)) * past.whole.storage.dtype.itemsize
    step = max(1, min(_LEAST_SPARE, _SPARE_BYTES // place))
    # In whole steps, the next text's cache is likely to lie where this one's did.
    steps = -(-(length + max(length // 2, step)) // step)
    return min(steps * step, most_bytes // place)
