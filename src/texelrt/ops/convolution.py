"""Convolution, as a product over channels-last tensors."""

from __future__ import annotations

from texelrt.errors import InputError
from texelrt.ops.table import Call, op
from texelrt.ops.windows import Window, channels_last, read_window
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import agree, in_order, padded, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map, Tensor, contraction, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import same


@op("Conv")
def conv(call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return add_bias(convolve(call, x, w), bias)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    agree(y.shape[1], bias.size, "the channels of the result and of the bias")
    return tensor(y.shape, y.dtype, lambda *at: y[at] + bias[at[1]])


def convolve(call: Call, x: Tensor, w: Tensor) -> Tensor:
    groups = call.attribute("group", 1)
    if x.rank != w.rank or x.rank < 3 or groups < 1 or w.shape[0] % groups:
        raise InputError(
            f"weights of {show(w.shape)} in {groups} groups do not suit {show(x.shape)}"
        )
    agree(x.shape[1], w.shape[1] * groups, "the channels of the input and of the weights")
    window = read_window(call, x.shape[2:], w.shape[2:])
    if groups == 1 and (small := _before_doubling(x)) and _is_plain_three(w, window):
        return _of_doubled(small, w)
    if groups == 1:
        return _dense(x, w, window)
    if w.shape[1] == 1:
        call.word = "depthwise_conv"
        return _depthwise(x, w, window, groups)
    return _grouped(x, w, window, groups)


def _dense(x: Tensor, w: Tensor, window: Window) -> Tensor:
    order = channels_last(x.rank)
    if w.shape[1] == 3:
        # A fourth channel of zeros makes each pixel of a picture one aligned load.
        x, w = (_with_four_channels(part) for part in (x, w))
    x, w = in_order(x, order), in_order(w, order)

    def factors(at: tuple[Index, ...], summed: tuple[Index, ...]) -> tuple[Expr, Expr]:
        *tap, channel = summed
        return padded(x, [at[0], channel, *window.source(at[2:], tap)]), w[[at[1], channel, *tap]]

    shape = (x.shape[0], w.shape[0], *window.outputs)
    return contraction(shape, x.dtype, (*window.kernel, w.shape[1]), factors, order)


def _before_doubling(x: Tensor) -> Tensor | None:
    """The picture that `x` repeats each pixel of, twice on each axis, as image decoders do."""
    if not isinstance(x.source, Map) or x.source.value.op != "load":
        return None
    load, (batch, channel, *pixel) = x.source.value, map(Index.of, x.source.variables)
    if load.indices != (batch, channel, *(at // 2 for at in pixel)):
        return None
    small: Tensor = load.data
    doubled = (*small.shape[:2], *(2 * size for size in small.shape[2:]))
    return small if small.dtype == x.dtype and all(map(same, doubled, x.shape)) else None


def _is_plain_three(w: Tensor, window: Window) -> bool:
    ones = {*window.strides, *window.dilations, *window.before, *window.after}
    return (
        w.array is not None and w.type == "f32" and window.kernel in ((3,), (3, 3)) and ones == {1}
    )


def _of_doubled(x: Tensor, w: Tensor) -> Tensor:
    """Two of three taps read the same pixel, so adding their weights saves 5 of 9 products.

    Which two depends on whether the result's pixel is even or odd: its phase.
    """
    rank, merged = x.rank - 2, compose.transpose(w, channels_last(w.rank))
    for done in range(rank):
        merged = _with_merged_taps(merged, done)
    x, merged = in_order(x, channels_last(x.rank)), in_order(merged, range(merged.rank))

    def factors(at: tuple[Index, ...], summed: tuple[Index, ...]) -> tuple[Expr, Expr]:
        (*tap, channel), pixel, phase = summed, at[2::2], at[3::2]
        source = [sum(parts, Index.of(-1)) for parts in zip(pixel, phase, tap, strict=True)]
        return padded(x, [at[0], channel, *source]), merged[[*phase, at[1], *summed]]

    shape = (x.shape[0], w.shape[0], *(dim for size in x.shape[2:] for dim in (size, 2)))
    y = contraction(shape, x.dtype, (*[2] * rank, w.shape[1]), factors, channels_last(len(shape)))
    return compose.reshape(y, (*shape[:2], *(2 * size for size in x.shape[2:])))


def _with_merged_taps(w: Tensor, axis: int) -> Tensor:
    """`w` is [phases..., output, taps..., channel], with a phase for each earlier axis."""
    place = 2 * axis + 1

    def weight(*at: Index) -> Expr:
        phase, rest = at[axis], (*at[:axis], *at[axis + 1 :])
        outer, middle = (w[compose.replaced(rest, place, tap)] for tap in (2 * rest[place], 1))
        return outer + ex.select(ex.less((phase + rest[place]) % 2, 1), 0.0, middle)

    shape = compose.resized(w.shape, place, 2)
    return tensor((*shape[:axis], 2, *shape[axis:]), FLOAT32, weight)


def _with_four_channels(x: Tensor) -> Tensor:
    return tensor(compose.resized(x.shape, 1, 4), x.dtype, lambda *at: padded(x, at))


def _depthwise(x: Tensor, w: Tensor, window: Window, groups: int) -> Tensor:
    order = channels_last(x.rank)
    x, w = in_order(x, order), in_order(w, (*range(1, w.rank), 0))

    def factors(at: tuple[Index, ...], tap: tuple[Index, ...]) -> tuple[Expr, Expr]:
        channel = at[1] // (w.shape[0] // groups)
        return padded(x, [at[0], channel, *window.source(at[2:], tap)]), w[[at[1], 0, *tap]]

    return contraction(
        (x.shape[0], w.shape[0], *window.outputs), x.dtype, window.kernel, factors, order
    )


def _grouped(x: Tensor, w: Tensor, window: Window, groups: int) -> Tensor:
    x, w = in_order(x, channels_last(x.rank)), in_order(w, channels_last(x.rank))
    each, depth = w.shape[0] // groups, w.shape[1]

    def factors(at: tuple[Index, ...], summed: tuple[Index, ...]) -> tuple[Expr, Expr]:
        (batch, group, output, *pixel), (*tap, channel) = at, summed
        value = padded(x, [batch, group * depth + channel, *window.source(pixel, tap)])
        return value, w[[group * each + output, channel, *tap]]

    shape, order = (x.shape[0], groups, each, *window.outputs), (0, *range(3, x.rank + 1), 1, 2)
    y = contraction(shape, x.dtype, (*window.kernel, depth), factors, order)
    return compose.reshape(y, (x.shape[0], w.shape[0], *window.outputs))
