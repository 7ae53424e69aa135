"""Convolution, as a product over channels-last tensors."""

from __future__ import annotations

from texelrt.errors import InputError
from texelrt.ops.table import Call, op
from texelrt.ops.windows import Window, channels_last, read_window
from texelrt.primitives import compose
from texelrt.primitives.compose import agree, in_order, padded, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, contraction, tensor
from texelrt.sizes.index import Index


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
