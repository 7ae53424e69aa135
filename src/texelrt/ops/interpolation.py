"""Reading between elements, which resizing and sampling share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives import types
from texelrt.primitives.compose import replaced
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import DType
from texelrt.sizes.index import Index, IndexLike


@dataclass(frozen=True)
class Tap:
    index: Index
    weight: Expr | None = None  # a lone tap has none, and keeps the element's type
    counts: Expr = ex.TRUE  # or else it reads as zero


def blend(x: Tensor, at: Sequence[IndexLike], taps: Mapping[int, Sequence[Tap]]) -> Expr:
    """The element at `at`, but along each axis in `taps` the weighted sum of those."""
    if not taps:
        return x[at]
    (axis, mine), *rest = taps.items()
    terms = []
    for tap in mine:
        value = blend(x, replaced(at, axis, tap.index), dict(rest))
        value = value if tap.weight is None else value.cast("f32") * tap.weight
        terms.append(ex.select(tap.counts, value, 0))
    return sum(terms[1:], terms[0])


def linear_taps(fraction: Expr) -> list[tuple[int, Expr]]:
    """Offsets from a coordinate's floor, with their weights."""
    return [(0, 1 - fraction), (1, fraction)]


def cubic_taps(fraction: Expr, a: float) -> list[tuple[int, Expr]]:
    return [
        (-1, _far(1 + fraction, a)),
        (0, _near(fraction, a)),
        (1, _near(1 - fraction, a)),
        (2, _far(2 - fraction, a)),
    ]


def cubic(distance: Expr, a: float) -> Expr:
    """Keys' cubic convolution kernel."""
    far = ex.select(distance < 2, _far(distance, a), 0.0)
    return ex.select(distance <= 1, _near(distance, a), far)


def _near(distance: Expr, a: float) -> Expr:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far(distance: Expr, a: float) -> Expr:
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def narrowed(value: Expr, dtype: DType) -> Expr:
    """A blend as an element of `dtype`. Integers round and saturate."""
    type = types.compute_type(dtype)
    if value.type == type or type == "bool":
        return value.cast(type)
    signed = type in ("i32", "i64")
    end = np.float32(2.0 ** (types.bits(dtype) - signed))
    top = float(np.floor(np.nextafter(end, np.float32(0))))
    return fn.clamp(ex.apply("round", value), -float(end) * signed, top).cast(type)
