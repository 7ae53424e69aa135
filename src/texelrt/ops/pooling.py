"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.errors import ModelError, UnsupportedError
from texelrt.limits import MAX_ELEMENTS
from texelrt.ops.checks import check_rank
from texelrt.ops.table import Call, op
from texelrt.ops.windows import Window, read_window
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.expr import Expr, Reduction
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import FLOAT32, INT64
from texelrt.sizes.index import Index, flatten
from texelrt.sizes.size import product, same


def _window(call: Call, x: Tensor) -> Window:
    return read_window(call, x.shape[2:], call.attribute("kernel_shape"), pools=True)


def _pool(kind: Reduction, x: Tensor, window: Window, at: Sequence[Index]) -> Expr:
    def tap(*offset: Index) -> Expr:
        source = [*at[:2], *window.source(at[2:], offset)]
        return compose.padded(x, source, ex.identity(kind, x.type))

    return ex.reduce(kind, window.kernel, tap)


@op("MaxPool", word="pool_max")
def max_pool(call: Call, x: Tensor) -> list[Tensor]:
    window = _window(call, x)
    y = tensor((*x.shape[:2], *window.outputs), x.dtype, lambda *at: _pool("max", x, window, at))
    return [y, _places(call, x, y, window)] if call.wants(1) else [y]


def _places(call: Call, x: Tensor, peaks: Tensor, window: Window) -> Tensor:
    """Where in `x` each window's first peak lies."""
    image = x.shape[2:]

    def element(*at: Index) -> Expr:
        def tap(*offset: Index) -> Expr:
            source = window.source(at[2:], offset)
            value = x[[*at[:2], *source]]
            hit = value.eq(peaks[at]) | fn.is_nan(value)
            for index, dim in zip(source, image, strict=True):
                hit = ex.masked(ex.inside(index, dim), hit, ex.FALSE)
            return ex.select(hit, flatten(source, image), MAX_ELEMENTS)

        place = ex.reduce("min", window.kernel, tap)
        if call.attribute("storage_order", 0):
            place, rest = ex.const(0, "i32"), place
            for dim in reversed(image):
                place, rest = place * dim + (rest - rest / dim * dim), rest / dim
        return (place + flatten(at[:2], x.shape[:2]) * product(image)).cast("i64")

    return tensor(peaks.shape, INT64, element)


@op("AveragePool", word="pool_average")
def average_pool(call: Call, x: Tensor) -> Tensor:
    window = _window(call, x)
    if call.attribute("count_include_pad", 0) and call.attribute("ceil_mode", 0):
        if any(dilation > 1 for dilation in window.dilations):
            raise UnsupportedError(
                "ONNX and onnxruntime disagree on count_include_pad with ceil_mode and dilations"
            )

    def element(*at: Index) -> Expr:
        count = ex.const(1.0, "f32")
        for axis, index in enumerate(at[2:]):
            count *= _taps_counted(call, x, window, axis, index).cast("f32")
        return _pool("add", x, window, at) / ex.apply("max", count, 1.0)

    return tensor((*x.shape[:2], *window.outputs), x.dtype, element)


def _taps_counted(call: Call, x: Tensor, window: Window, axis: int, at: Index) -> Expr:
    """A window may pass the padding too, and that part never counts."""
    before, after, kernel = window.before[axis], window.after[axis], window.kernel[axis]
    with_padding = call.attribute("count_include_pad", 0)
    if not window.overhangs and (with_padding or same(before + after, 0)):
        return ex.const(kernel, "i32")
    size, dilation = x.shape[2 + axis], window.dilations[axis]
    start = at * window.strides[axis] - before
    first, end = (
        ex.apply("min", ex.apply("max", (edge - start + dilation - 1) // dilation, 0), kernel)
        for edge in ((-before, size + after) if with_padding else (0, size))
    )
    return end - first


@op("LpPool", word="pool_norm")
def lp_pool(call: Call, x: Tensor) -> Tensor:
    window, powers = _window(call, x), _powers(call, x)
    return tensor(
        (*x.shape[:2], *window.outputs),
        x.dtype,
        lambda *at: _root(call, _pool("add", powers, window, at)),
    )


def _powers(call: Call, x: Tensor) -> Tensor:
    p = call.attribute("p", 2)
    if p < 1:
        raise ModelError(f"p is {p}, but must be positive")
    return compose.elementwise(lambda value: _power(fn.absolute(value), p), x, dtype=FLOAT32)


def _power(x: Expr, p: int) -> Expr:
    if p == 1:
        return x
    return _power(x * x, p // 2) * (x if p % 2 else 1.0)


def _root(call: Call, x: Expr) -> Expr:
    p = call.attribute("p", 2)
    if p <= 2:
        return x if p == 1 else fn.sqrt(x)
    return ex.select(x.eq(0) | fn.is_inf(x), x, fn.exp(fn.log(x) / p))


def _image_axes(x: Tensor) -> range:
    check_rank(x, "the input", 2)
    return range(2, x.rank)


@op("GlobalAveragePool", word="pool_average")
def global_average_pool(call: Call, x: Tensor) -> Tensor:
    return compose.retyped(compose.mean(x, _image_axes(x)), x.dtype)


@op("GlobalMaxPool", word="pool_max")
def global_max_pool(call: Call, x: Tensor) -> Tensor:
    return compose.retyped(compose.reduce("max", x, _image_axes(x)), x.dtype)


@op("GlobalLpPool", word="pool_norm")
def global_lp_pool(call: Call, x: Tensor) -> Tensor:
    total = compose.reduce("add", _powers(call, x), _image_axes(x))
    return compose.elementwise(lambda value: _root(call, value), total, dtype=x.dtype)
