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
from texelrt.primitives.types import Array

_LEAST_SPARE, _SPARE_BYTES = 256, 2**22  # places along the axis, if they take no more than this
_MOST_RUNS = 4096  # that are copied when an array moves


@dataclass(frozen=True)
class Roomy:
    storage: Any
    axis: int


class Prefix:
    """The first `length` places of `whole` along an axis."""

    __slots__ = ("_claim", "axis", "dtype", "shape", "sizes", "storage", "whole")

    def __init__(self, whole: DeviceArray, storage: Roomy, length: int) -> None:
        self.whole, self.storage, self.axis, self.dtype = whole, storage, storage.axis, whole.dtype
        self.shape = _resized(whole.shape, storage.axis, length)
        self.sizes = (*self.shape, whole.shape[storage.axis])
        self._claim = {0: True}

    def claim(self, length: int) -> bool:
        """Whether the caller may write up to `length`. Among threads too, only one may."""
        return length <= self.sizes[-1] and self._claim.pop(0, False)

    def numpy(self) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):  # the room after it may hold anything
            return np.ascontiguousarray(self.whole.numpy()[tuple(map(slice, self.shape))])


def _resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def as_prefix(result: Any, axis: int) -> Any:
    """A result that was appended to once, and so may well be again. It has no room yet."""
    if not hasattr(result, "storage") or math.prod(result.shape[:axis]) > _MOST_RUNS:
        return result
    return Prefix(result, Roomy(result.storage, axis), result.shape[axis])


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
        copies[name] = Prefix(whole, old.storage, old.shape[old.axis])
        copies[name].claim(0)
    return copies


def _room(past: Prefix, length: int, most_bytes: int) -> int:
    place = math.prod(_resized(past.shape, past.axis, 1)) * past.whole.storage.dtype.itemsize
    spare = max(length // 2, min(_LEAST_SPARE, _SPARE_BYTES // place))
    return min(length + spare, most_bytes // place)
