"""Operators whose elements follow from their position: ranges, diagonals and windows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from texelrt.errors import InputError
from texelrt.ops.casts import cast, converted
from texelrt.ops.checks import check_rank, choice, of_rank, result_dtype, scalar, single
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives import trigonometry
from texelrt.primitives.compose import axis_of, show
from texelrt.primitives.expr import Expr, select
from texelrt.primitives.tensor import Tensor, constant, tensor
from texelrt.primitives.types import FLOAT32, INT32, INT64
from texelrt.sizes.formula import as_size, deferred
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim


def _size(call: Call, x: Tensor, what: str) -> Dim:
    return call.dims(cast(single(x, what), INT64))[0]


@op("Range")
def range_(call: Call, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    origin, _, spacing = scalar(start, "start"), single(limit, "limit"), scalar(delta, "delta")
    count: Dim
    if start.type == "f32":
        values = (call.tracing.contents(x, False).flat[0] for x in (start, limit, delta))
        count = as_size(deferred(_steps, *values))
    else:
        (low,), (high,), (step,) = call.dims(start), call.dims(limit), call.ints(delta)
        if not step:
            raise InputError("delta is 0")
        count = -((low - high) // step)
    return tensor(
        [max(count, 0)], start.dtype, lambda i: origin + spacing * ex.const(i, start.type)
    )


def _steps(first: float, last: float, stride: float) -> int:
    if not stride or not math.isfinite(last - first) or math.isnan(stride):
        raise InputError(f"there is no range from {first} to {last} in steps of {stride}")
    return math.ceil((float(last) - float(first)) / float(stride))


@op("EyeLike")
def eye_like(call: Call, x: Tensor) -> Tensor:
    of_rank(x, "the input", 2)
    dtype, k = result_dtype(call, "dtype", x.dtype), ex.const(call.attribute("k", 0), "i64")
    return tensor(x.shape, dtype, lambda row, column: converted(k.eq(column - row), dtype))


@op("Trilu")
def trilu(call: Call, x: Tensor, k: Tensor | None = None) -> Tensor:
    check_rank(x, "the input", 2)
    edge = fn.clamp(scalar(k, "k"), -(2**31), 2**31 - 1).cast("i32") if k else ex.const(0, "i32")

    def element(*at: Index) -> Expr:
        diagonal = at[-1] - at[-2]
        return select(
            edge <= diagonal if call.attribute("upper", 1) else edge >= diagonal, x[at], 0
        )

    return tensor(x.shape, x.dtype, element)


@op("OneHot")
def one_hot(call: Call, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis, count = axis_of(call.attribute("axis", -1), indices.rank + 1), _size(call, depth, "depth")
    if values.shape != (2,):
        raise InputError(f"the values must be a pair, not of the shape {show(values.shape)}")
    indices = cast(indices, INT64)

    def element(*at: Index) -> Expr:
        index = indices[(*at[:axis], *at[axis + 1 :])]
        return select(index.eq(at[axis]) | index.eq(at[axis] - count), values[1], values[0])

    return tensor((*indices.shape[:axis], count, *indices.shape[axis:]), values.dtype, element)


def _window(call: Call, size: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A polynomial in the cosine of the phase."""
    count = _size(call, size, "the size")
    period = ex.const(count - choice(call, "periodic", 1, {0: 1, 1: 0}), "f32")

    def element(at: Index) -> Expr:
        phase = fn.divide(ex.const(at, "f32"), period) * math.tau
        return fn.polynomial(trigonometry.cos(phase), coefficients)

    return cast(tensor([count], FLOAT32, element), result_dtype(call, "output_datatype", FLOAT32))


@op("HannWindow")
def hann_window(call: Call, size: Tensor) -> Tensor:
    return _window(call, size, [-0.5, 0.5])


@op("HammingWindow")
def hamming_window(call: Call, size: Tensor) -> Tensor:
    alpha, beta = (0.54, 0.46) if call.opset >= 29 else (25 / 46, 21 / 46)
    return _window(call, size, [-call.attribute("beta", beta), call.attribute("alpha", alpha)])


@op("BlackmanWindow")
def blackman_window(call: Call, size: Tensor) -> Tensor:
    return _window(call, size, [0.16, -0.5, 0.34])  # cos(2 t) is 2 cos(t) ** 2 - 1


@op("MelWeightMatrix")
def mel_weight_matrix(call: Call, *settings: Tensor) -> Tensor:
    bands, length, rate, low, high = (call.floats(single(x, "each input"))[0] for x in settings)
    if not (0 <= bands < 2**20 and length >= 0 and rate > 0 and 0 <= low <= high <= rate / 2):
        raise InputError(f"{bands:g} bands from {low:g} to {high:g} Hz do not fit {rate:g} Hz")
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), int(bands) + 2, False)
    edges = constant((length + 1) * 700 * np.expm1(mels) // rate, INT32)

    def element(row: Index, band: Index) -> Expr:
        left, middle, right = (edges[band + step].cast("f32") for step in range(3))
        at = ex.const(row, "f32")
        slope = select(at < middle, (at - left) / (middle - left), (right - at) / (right - middle))
        return select(at.eq(middle), 1.0, select((at > left) & (at < right), slope, 0.0))

    weights = tensor([int(length) // 2 + 1, int(bands)], FLOAT32, element)
    return cast(weights, result_dtype(call, "output_datatype", FLOAT32))
