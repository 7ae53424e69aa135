"""Operators that read an image at coordinates which come from data."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.errors import InputError, ModelError
from texelrt.ops.checks import (
    check_rank,
    check_shape,
    of_rank,
    one_of,
)
from texelrt.ops.interpolation import Tap, blend, cubic_taps, linear_taps, narrowed
from texelrt.ops.padding import reflected
from texelrt.ops.table import Call, op
from texelrt.ops.windows import channels_last
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import in_order, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim

_FAR = 2.0**29  # a coordinate is clamped to this, so that it is an i32 with room to spare
_MOST_SAMPLES = 4096  # along one edge of one bin of a region


def _whole(value: Expr) -> Expr:
    return ex.select(fn.is_nan(value), -_FAR, fn.clamp(value, -_FAR, _FAR)).cast("i32")


def taps_around(
    place: Expr, size: Dim, method: str = "linear", outside: str = "zeros", corners: bool = False
) -> list[Tap]:
    """The elements that a coordinate blends along one axis."""
    weights: Sequence[tuple[int, Expr | None]] = [(0, None)]
    place = fn.clamp(place, -_FAR, _FAR)
    floor = ex.apply("round" if method == "nearest" else "floor", place)
    if method.endswith("linear"):
        weights = linear_taps(place - floor)
    elif method.endswith("cubic"):
        weights = cubic_taps(place - floor, -0.75)
    taps = []
    for offset, weight in weights:
        at = ex.select(fn.is_nan(place), -_FAR, floor).cast("i32") + offset
        if outside == "reflection":
            taps.append(Tap(reflected(at, size, repeat_edge=not corners), weight))
        else:
            counts = (at >= 0) & (at < size) if outside == "zeros" else ex.TRUE
            taps.append(Tap(ex.lookup(at, size), weight, counts))
    return taps


@op("GridSample", word="grid_sample")
def grid_sample(call: Call, x: Tensor, grid: Tensor) -> Tensor:
    check_rank(x, "the input", 3)
    rank = x.rank - 2
    if grid.rank != x.rank or grid.shape[0] != x.shape[0] or grid.shape[-1] != rank:
        raise InputError(f"a grid of {show(grid.shape)} does not suit {show(x.shape)}")
    method = one_of(call, "mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    outside = one_of(call, "padding_mode", "zeros", "border", "reflection")
    corners = bool(call.attribute("align_corners", 0))

    def element(*at: Index) -> Expr:
        taps = {}
        for axis, size in enumerate(x.shape[2:]):
            unit = grid[[at[0], *at[2:], rank - 1 - axis]] + 1
            place = unit * 0.5 * (size - 1) if corners else (unit * size - 1) * 0.5
            taps[2 + axis] = taps_around(place, size, method, outside, corners)
        return narrowed(blend(x, at, taps), x.dtype)

    return tensor((*x.shape[:2], *grid.shape[1:-1]), x.dtype, element)


@op("AffineGrid", word="affine_grid")
def affine_grid(call: Call, theta: Tensor, size: Tensor) -> Tensor:
    shape = call.dims(size)
    image, rank = shape[2:], len(shape) - 2
    if rank < 1:
        raise InputError(f"the size {show(shape)} is not that of a batch of images")
    check_shape(theta, [shape[0], rank, rank + 1], "theta")

    def element(batch: Index, *at: Index) -> Expr:
        total = theta[batch, at[-1], rank]
        for axis, length in enumerate(image):
            span = ex.const(length - bool(call.attribute("align_corners", 0)), "f32")
            place = ex.const(2 * at[axis] + 1 - length, "f32") / ex.apply("max", span, 1.0)
            # The one point of an axis whose corners are aligned is its first corner.
            place = ex.select(span.eq(0), -1.0, place)
            total += theta[batch, at[-1], rank - 1 - axis] * place
        return total

    return tensor((shape[0], *image, rank), theta.dtype, element)


def _image_number(value: Expr, count: Dim) -> Expr:
    return ex.require((value >= 0) & (value < count), value, "a batch index is out of range")


@op("RoiAlign", word="roi_align")
def roi_align(call: Call, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
    of_rank(x, "the input", 4)
    of_rank(images, "batch_indices", 1)
    check_shape(rois, [images.shape[0], 4], "rois")
    bins = call.attribute("output_height", 1), call.attribute("output_width", 1)
    if min(bins) < 1 or not 0 <= call.attribute("sampling_ratio", 0) <= _MOST_SAMPLES:
        raise ModelError("the output's size or sampling_ratio is out of range")
    # The batch index is a fifth column, which leaves a binding for the errors.
    boxes = tensor(
        [images.shape[0], 5],
        FLOAT32,
        lambda roi, part: ex.masked(
            ex.less(part, 4),
            rois[roi, part] * call.attribute("spatial_scale", 1.0),
            _image_number(images[roi], x.shape[0]).cast("f32"),
        ),
    )
    shape = (images.shape[0], x.shape[1], *bins)
    y = tensor(shape, x.dtype, lambda *at: _bin(call, x, boxes, bins, at))
    return in_order(y, channels_last(4))  # the channels share all the work on coordinates


def _bin(call: Call, x: Tensor, boxes: Tensor, bins: Sequence[int], at: Sequence[Index]) -> Expr:
    mode = one_of(call, "coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    centred = mode == "half_pixel" and call.opset >= 16
    averages = one_of(call, "mode", "avg", "max") == "avg"
    starts, steps, counts = [], [], []
    for axis in range(2):
        low, high = (boxes[at[0], part - axis] - 0.5 * centred for part in (1, 3))
        length = high - low if centred else fn.maximum(high - low, 1.0)
        count = _samples(call, length, bins[axis])
        starts.append(low + length / bins[axis] * at[2 + axis])
        steps.append(length / bins[axis] / count.cast("f32"))
        counts.append(count)
    image = ex.lookup(boxes[at[0], 4], x.shape[0])

    def step(number: Index, total: Expr) -> Expr:
        row = ex.index_value(number) / ex.apply("max", counts[1], 1)
        taps, within = {}, ex.TRUE
        for axis, sample in enumerate((row, ex.index_value(number) - row * counts[1])):
            size = x.shape[2 + axis]
            place = starts[axis] + (sample.cast("f32") + 0.5) * steps[axis]
            within &= (place >= -1) & (place <= size)
            taps[2 + axis] = taps_around(fn.clamp(place, 0.0, size - 1), size, outside="border")
        source = [image, *at[1:]]
        if averages:
            return total + ex.select(within, blend(x, source, taps), 0.0)
        # ONNX takes the largest of the weighted corners, not of their sums.
        first, *others = (blend(x, source, {2: [a], 3: [b]}) for a in taps[2] for b in taps[3])
        for other in others:
            first = fn.maximum(first, other)
        value = ex.select(within, first, 0.0)
        return ex.select(ex.less(number, 1), value, fn.maximum(total, value))

    count = counts[0] * counts[1]
    total = ex.fold(_MOST_SAMPLES**2, ex.const(0, "f32"), step, count)
    return total / ex.apply("max", count, 1).cast("f32") if averages else total


def _samples(call: Call, length: Expr, bins: int) -> Expr:
    if ratio := call.attribute("sampling_ratio", 0):
        return ex.const(ratio, "i32")
    # Whole numbers, since a GPU's quotient of 14.0 and 7.0 may be just over 2.
    count = (ex.apply("max", _whole(ex.apply("ceil", length)), 0) + (bins - 1)) / bins
    fits = count <= _MOST_SAMPLES
    message = f"a region's bins are over {_MOST_SAMPLES} pixels wide"
    return ex.require(fits, ex.select(fits, count, 0), message)


@op("MaxRoiPool", word="pool_roi")
def max_roi_pool(call: Call, x: Tensor, rois: Tensor) -> Tensor:
    of_rank(x, "the input", 4)
    of_rank(rois, "rois", 2)
    check_shape(rois, [rois.shape[0], 5], "rois")
    bins = call.attribute("pooled_shape")
    if len(bins) != 2 or min(bins) < 1:
        raise ModelError(f"pooled_shape is {list(bins)}, but must be two positive sizes")

    def corner(roi: Index, part: int) -> Expr:
        value = rois[roi, part] * call.attribute("spatial_scale", 1.0)
        return _whole(value + fn.copy_sign(ex.const(0.5, "f32"), value))

    def span(roi: Index, axis: int, at: Index) -> tuple[Expr, Expr]:
        low, count = corner(roi, 2 - axis), bins[axis]
        length = ex.apply("max", corner(roi, 4 - axis) - low + 1, 1)
        whole, rest = length / count, length - length / count * count
        start = low + whole * at + rest * at / count
        end = low + whole * (at + 1) + (rest * (at + 1) + (count - 1)) / count
        start, end = (fn.clamp(edge, 0, x.shape[2 + axis]) for edge in (start, end))
        return start, end - start

    def element(roi: Index, channel: Index, row: Index, column: Index) -> Expr:
        image = ex.lookup(_image_number(_whole(rois[roi, 0]), x.shape[0]), x.shape[0])
        (top, height), (left, width) = span(roi, 0, row), span(roi, 1, column)

        def step(number: Index, peak: Expr) -> Expr:
            down = ex.index_value(number) / ex.apply("max", width, 1)
            across = ex.lookup(left + number - down * width, x.shape[3])
            return fn.maximum(peak, x[image, channel, ex.lookup(top + down, x.shape[2]), across])

        peak = ex.fold(x.shape[2] * x.shape[3], ex.identity("max", "f32"), step, height * width)
        return ex.select(height * width > 0, peak, 0.0)

    return tensor((rois.shape[0], x.shape[1], *bins), x.dtype, element)
