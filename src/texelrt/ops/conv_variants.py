"""Deformable and causal convolution."""

from __future__ import annotations

from texelrt.errors import InputError, ModelError
from texelrt.ops.checks import (
    check_shape,
    of_rank,
    one_of,
)
from texelrt.ops.convolution import add_bias
from texelrt.ops.interpolation import blend
from texelrt.ops.sampling import taps_around
from texelrt.ops.table import Call, op
from texelrt.ops.windows import channels_last, read_window
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import in_order, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, contraction, tensor
from texelrt.sizes.index import Index, flatten
from texelrt.sizes.size import product


@op("DeformConv", word="conv_deformable")
def deform_conv(
    call: Call,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    groups = call.attribute("group", 1)
    if (
        x.rank != w.rank
        or x.rank < 3
        or groups < 1
        or w.shape[0] % groups
        or x.shape[1] != w.shape[1] * groups
    ):
        raise InputError(
            f"weights of {show(w.shape)} in {groups} groups do not suit {show(x.shape)}"
        )
    check_shape(bias, w.shape[:1], "the bias")
    samples = _samples(call, x, w, offsets, mask)
    each, depth, pixels = w.shape[0] // groups, w.shape[1], offsets.shape[2:]
    w = in_order(w, channels_last(w.rank))

    def factors(at: tuple[Index, ...], summed: tuple[Index, ...]) -> tuple[Expr, Expr]:
        (batch, group, output, *pixel), (*tap, channel) = at, summed
        value = samples[[batch, *pixel, *tap, group * depth + channel]]
        return value, w[[group * each + output, channel, *tap]]

    shape, order = (x.shape[0], groups, each, *pixels), (0, *range(3, x.rank + 1), 1, 2)
    y = contraction(shape, x.dtype, (*w.shape[2:], depth), factors, order)
    return add_bias(compose.reshape(y, (x.shape[0], w.shape[0], *pixels)), bias)


def _samples(call: Call, x: Tensor, w: Tensor, offsets: Tensor, mask: Tensor | None) -> Tensor:
    """What each tap reads, with the axes: batch, pixel..., tap..., channel."""
    window, rank = read_window(call, x.shape[2:], w.shape[2:]), x.rank - 2
    groups, area = call.attribute("offset_group", 1), product(window.kernel)
    if groups < 1 or x.shape[1] % groups:
        raise InputError(f"{groups} groups of offsets do not suit {show(x.shape)}")
    check_shape(offsets, [x.shape[0], groups * area * rank, *window.outputs], "offset")
    check_shape(mask, [x.shape[0], groups * area, *window.outputs], "mask")

    def element(batch: Index, *at: Index) -> Expr:
        pixel, tap, channel = at[:rank], at[rank:-1], at[-1]
        row = channel // (x.shape[1] // groups) * area + flatten(tap, window.kernel)
        taps = {
            2 + axis: taps_around(
                offsets[[batch, row * rank + axis, *pixel]] + source, x.shape[2 + axis]
            )
            for axis, source in enumerate(window.source(pixel, tap))
        }
        value = blend(x, [batch, channel, *pixel], taps)
        return value if mask is None else value * mask[[batch, row, *pixel]]

    shape = (x.shape[0], *window.outputs, *window.kernel, x.shape[1])
    return in_order(tensor(shape, x.dtype, element), range(len(shape)))


@op("CausalConvWithState", word="depthwise_conv_causal")
def causal_conv(
    call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None, past: Tensor | None = None
) -> list[Tensor]:
    of_rank(x, "the input", 3)
    of_rank(w, "the weight", 3)
    (batch, channels, length), taps = x.shape, w.shape[2]
    dilation = call.attribute("dilation", 1)
    if dilation < 1 or taps < 1:
        raise ModelError("the dilation and the kernel's size must be positive")
    history = (taps - 1) * dilation
    check_shape(w, [channels, 1, taps], "the weight")
    check_shape(bias, [channels], "the bias")
    check_shape(past, [batch, channels, history], "past_state")
    past = past or tensor([batch, channels, history], x.dtype, lambda *_: ex.const(0, "f32"))
    whole = compose.concat([past, x], 2)

    def factors(at: tuple[Index, ...], tap: tuple[Index, ...]) -> tuple[Expr, Expr]:
        return whole[at[0], at[1], at[2] + tap[0] * dilation], w[at[1], 0, tap[0]]

    y = add_bias(contraction(x.shape, x.dtype, [taps], factors), bias)
    if one_of(call, "activation", "none", "silu", "swish") != "none":
        y = compose.elementwise(lambda value: value * fn.sigmoid(value), y)
    return [y, compose.narrow(whole, 2, length, history)]
