"""Resize and Upsample. Coordinates are exact fractions, so no rounding picks the wrong pixel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from texelrt.errors import InputError, UnsupportedError
from texelrt.limits import check_shape as check_limits
from texelrt.ops.checks import (
    distinct_axes,
    one_of,
)
from texelrt.ops.interpolation import Tap, blend, cubic, cubic_taps, linear_taps, narrowed
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import replaced, resized, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.formula import Formula, as_size, deferred
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div, content, exact_quotient, hint

_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)

Ratio: TypeAlias = tuple[Dim, Dim]


@dataclass(frozen=True)
class Line:
    """The input coordinate `(slope * i + offset) / unit` of an output index."""

    slope: Dim
    offset: Dim
    unit: Dim

    def split(self, at: Index) -> tuple[Index | Expr, Expr]:
        """The coordinate's floor, and what is left of its numerator."""
        top = at * self.slope + self.offset
        lift = ceil_div(max(-top.low, 0), self.unit)
        reach = abs(top.high) + abs(top.low) + 2 * self.unit
        if reach < 2**31:
            return top // self.unit, ex.index_value(top % self.unit)
        if reach >= 2**63 or lift >= 2**30 or top.high // self.unit >= 2**30:
            raise UnsupportedError("its coordinates are too large for exact arithmetic")
        unit = _wide(self.unit)
        wide = ex.const(at, "i64") * _wide(self.slope) + _wide(self.offset + lift * self.unit)
        return (wide / unit).cast("i32") - lift, wide - wide / unit * unit

    def fraction(self, rest: Expr) -> Expr:
        return rest.cast("f32") / (
            self.unit if rest.type == "i32" else _wide(self.unit).cast("f32")
        )


def _wide(dim: Dim) -> Expr:
    """A size reaches a shader in 32 bits, so a larger one goes in parts."""
    if isinstance(dim, int) or -(2**30) < dim < 2**30:
        return ex.const(dim, "i64")
    return _wide(dim // 2**30) * 2**30 + ex.const(dim % 2**30, "i64")


@dataclass(frozen=True)
class Axis:
    axis: int
    size: Dim
    length: Dim  # of the result
    scale: Ratio
    line: Line


@op("Upsample", word="resize")
def upsample(call: Call, x: Tensor, scales: Tensor | None = None) -> Tensor:
    factors = call.attribute("scales") if scales is None else call.reals(scales)
    return _resize(call, x, range(x.rank), *_by_scales(x.shape, factors), None)


@op("Resize")
def resize(
    call: Call,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    if call.opset < 11:
        return upsample(call, x, roi)
    chosen = distinct_axes(call.attribute("axes", None) or range(x.rank), x.rank)
    shape = [x.shape[axis] for axis in chosen]
    scales, sizes = (None if given is None or given.empty else given for given in (scales, sizes))
    if scales is not None and sizes is None:
        lengths, ratios = _by_scales(shape, call.reals(scales))
    elif sizes is not None and scales is None:
        lengths, ratios = _by_sizes(call, shape, call.dims(sizes))
    else:
        raise InputError("it needs either scales or sizes, and not both")
    return _resize(call, x, chosen, lengths, ratios, roi)


def _simplest(value: float) -> Fraction:
    """What a float32 was meant as: a third, and not 0.33333334."""
    if not math.isfinite(value):
        raise InputError(f"a scale or a bound is {value}")
    tries = (Fraction(value).limit_denominator(2**bits) for bits in range(25))
    return next((f for f in tries if np.float32(float(f)) == value), Fraction(value))


@lru_cache(maxsize=1024)
def _term(which: int, scale: float) -> int:
    """A scale's numerator or its denominator, or 0 if it is not a positive number."""
    return _simplest(scale).as_integer_ratio()[which] if 0 < scale < math.inf else 0


def _by_scales(
    shape: Sequence[Dim], scales: Sequence[float | Formula]
) -> tuple[list[Dim], list[Ratio]]:
    ratios: list[Ratio] = [
        (as_size(deferred(_term, 0, scale)), as_size(deferred(_term, 1, scale))) for scale in scales
    ]
    if len(scales) != len(shape) or not all(top for top, _ in ratios):
        raise InputError(f"the scales {list(map(float, scales))} do not suit {show(shape)}")
    return [size * top // bottom for size, (top, bottom) in zip(shape, ratios, strict=True)], ratios


def _by_sizes(call: Call, shape: Sequence[Dim], sizes: list[Dim]) -> tuple[list[Dim], list[Ratio]]:
    if len(sizes) != len(shape) or any(
        new < 0 or (new > 0 and old == 0) for new, old in zip(sizes, shape, strict=True)
    ):
        raise InputError(f"the sizes {show(sizes)} do not suit {show(shape)}")
    ratios = list(map(_ratio, sizes, shape))
    policy = one_of(call, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return sizes, ratios
    top, bottom = ratios[0]
    for other in ratios[1:]:
        if (other[0] * bottom < top * other[1]) == (policy == "not_larger"):
            top, bottom = other
    rounded = [(2 * size * top + bottom) // (2 * bottom) for size in shape]
    return rounded, [(top, bottom)] * len(shape)


def _ratio(top: Dim, bottom: Dim) -> Ratio:
    if top == bottom or top == 0:
        return int(top == bottom), 1
    if (whole := exact_quotient(top, bottom)) is not None:
        return whole, 1
    if (whole := exact_quotient(bottom, top)) is not None:
        return 1, whole
    common = math.gcd(content(top), content(bottom))
    return top // common, bottom // common


def _line(mode: str, size: Dim, length: Dim, scale: Ratio, box: Sequence[Fraction]) -> Line:
    up, down = scale
    if mode == "asymmetric":
        return Line(down, 0, up)
    if mode == "tf_half_pixel_for_nn":
        return Line(2 * down, down, 2 * up)
    if mode == "half_pixel_symmetric":
        return Line(2 * down, down + (size - 1) * up - length * down, 2 * up)
    if mode == "half_pixel" or (mode == "pytorch_half_pixel" and length > 1):
        return Line(2 * down, down - up, 2 * up)
    if mode != "tf_crop_and_resize":
        return Line(size - 1, 0, length - 1) if length > 1 else Line(0, 0, 1)
    unit = math.lcm(*(bound.denominator for bound in box))
    start, end = (int(bound * unit) * (size - 1) for bound in box)
    if length == 1:
        return Line(0, start + end, 2 * unit)
    return Line(end - start, start * (length - 1), unit * (length - 1))


def _resize(
    call: Call,
    x: Tensor,
    chosen: Sequence[int],
    lengths: list[Dim],
    scales: list[Ratio],
    roi: Tensor | None,
) -> Tensor:
    mode = one_of(call, "coordinate_transformation_mode", *_MODES)
    mode = "asymmetric" if call.opset < 11 else mode
    crops = mode == "tf_crop_and_resize"
    bounds = [Fraction(0)] * len(chosen) + [Fraction(1)] * len(chosen)
    if crops and roi is not None and not roi.empty:
        bounds = list(map(_simplest, call.floats(roi)))
        if len(bounds) != 2 * len(chosen):
            raise InputError(f"roi has {len(bounds)} values, where {2 * len(chosen)} are needed")
    shape, axes = x.shape, []
    for at, (axis, length, scale) in enumerate(zip(chosen, lengths, scales, strict=True)):
        size, box, shape = x.shape[axis], bounds[at :: len(chosen)], resized(shape, axis, length)
        if length > 0 and (scale[0] != scale[1] or box != [0, 1]):
            axes.append(Axis(axis, size, length, scale, _line(mode, size, length, scale, box)))
    check_limits("the result", list(map(hint, shape)), InputError)
    read = _reader(call, x, axes)

    def element(*at: Index) -> Expr:
        within = ex.TRUE
        for axis in axes if crops else ():
            floor, rest = axis.line.split(at[axis.axis])
            within &= (_value(floor) >= 0) & (_value(floor) + rest.ne(0).cast("i32") < axis.size)
        outside = narrowed(ex.const(call.attribute("extrapolation_value", 0.0), "f32"), x.dtype)
        return ex.select(within, read(at), outside)

    return tensor(shape, x.dtype, element)


def _value(index: Index | Expr) -> Expr:
    return index if isinstance(index, Expr) else ex.index_value(index)


def _reader(call: Call, x: Tensor, axes: list[Axis]) -> Callable[[Sequence[Index]], Expr]:
    """Gives the result's element at an index."""
    method = one_of(call, "mode", "nearest", "linear", "bilinear", "cubic")
    if method == "nearest" or not axes:
        return lambda at: blend(x, at, {a.axis: [_nearest(call, a, at[a.axis])] for a in axes})
    dtype = x.dtype
    if method == "cubic" or call.attribute("antialias", 0):
        # Wide filters go an axis at a time, those that shrink the most first.
        for axis in sorted(axes, key=lambda axis: hint(axis.length) / hint(axis.size)):
            x = _filtered(call, x, axis, method == "cubic")
        axes = []

    def read(at: Sequence[Index]) -> Expr:
        taps = {axis.axis: _taps(call, axis, at[axis.axis], False) for axis in axes}
        return narrowed(blend(x, at, taps), dtype)

    return read


def _nearest(call: Call, axis: Axis, at: Index) -> Tap:
    how = one_of(call, "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if call.opset < 11:
        how = "ceil" if axis.scale[0] < axis.scale[1] else "floor"
    line = axis.line
    if how == "ceil":
        line = replace(line, offset=line.offset + line.unit - 1)
    elif how != "floor":
        nudge = line.unit - (how == "round_prefer_floor")
        line = Line(2 * line.slope, 2 * line.offset + nudge, 2 * line.unit)
    return Tap(ex.lookup(line.split(at)[0], axis.size))


def _taps(call: Call, axis: Axis, at: Index, is_cubic: bool) -> list[Tap]:
    floor, rest = axis.line.split(at)
    fraction = axis.line.fraction(rest)
    if not is_cubic:
        return [Tap(ex.lookup(floor + n, axis.size), w) for n, w in linear_taps(fraction)]
    weights = dict(cubic_taps(fraction, call.attribute("cubic_coeff_a", -0.75)))
    if call.attribute("exclude_outside", 0):
        weights = {n: _if_inside(floor + n, axis.size, w) for n, w in weights.items()}
        total = sum(weights.values(), ex.const(0, "f32"))
        weights = {n: weight / total for n, weight in weights.items()}
    return [Tap(ex.lookup(floor + n, axis.size), weight) for n, weight in weights.items()]


def _if_inside(index: Index | Expr, size: Dim, weight: Expr) -> Expr:
    return ex.select((_value(index) >= 0) & (_value(index) < size), weight, 0.0)


def _filtered(call: Call, x: Tensor, axis: Axis, is_cubic: bool) -> Tensor:
    up, down = axis.scale

    def plain(*at: Index) -> Expr:
        return blend(x, at, {axis.axis: _taps(call, axis, at[axis.axis], is_cubic)})

    def antialiased(*at: Index) -> Expr:
        """The filter is stretched by the factor that the axis shrinks by."""
        floor, rest = axis.line.split(at[axis.axis])
        reach = ceil_div((2 if is_cubic else 1) * down, up)
        scale = _wide(up).cast("f32") / _wide(down).cast("f32")

        def weight(tap: Index) -> Expr:
            distance = fn.absolute((axis.line.fraction(rest) - (tap + 1 - reach)) * scale)
            if is_cubic:
                value = cubic(distance, call.attribute("cubic_coeff_a", -0.75))
            else:
                value = ex.apply("max", 1 - distance, 0.0)
            if call.attribute("exclude_outside", 0):
                return _if_inside(floor + (tap + 1 - reach), axis.size, value)
            return value

        def term(tap: Index) -> Expr:
            source = ex.lookup(floor + (tap + 1 - reach), axis.size)
            return weight(tap) * x[replaced(at, axis.axis, source)].cast("f32")

        return ex.reduce("add", [2 * reach], term) / ex.reduce("add", [2 * reach], weight)

    shrinks = call.attribute("antialias", 0) and up < down
    return tensor(
        resized(x.shape, axis.axis, axis.length), FLOAT32, antialiased if shrinks else plain
    )
