"""ConvTranspose and Col2Im, which spread each input over a window, computed by gathering.

The outputs that lie a stride apart (a phase) are reached by the same taps, so no product is spent
on the zeros between inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from texelrt.errors import InputError
from texelrt.limits import MAX_ELEMENTS
from texelrt.ops.checks import (
    check_shape,
    of_rank,
)
from texelrt.ops.convolution import add_bias
from texelrt.ops.table import Call, op
from texelrt.ops.windows import channels_last, check_kernel, padding_mode, per_axis, read_window
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import in_order, padded, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, contraction, tensor
from texelrt.sizes.index import Index, flatten
from texelrt.sizes.size import Dim, ceil_div, product


@dataclass(frozen=True)
class _Spread:
    """One axis, on which the output `block * stride + phase - before` sums over `steps`."""

    kernel: Dim
    stride: int
    dilation: int
    before: Dim
    length: Dim

    @property
    def steps(self) -> Dim:
        if self.stride == 1:
            return self.kernel
        return ceil_div((self.kernel - 1) * self.dilation + 1, self.stride)

    @property
    def blocks(self) -> Dim:
        return ceil_div(self.before % self.stride + self.length, self.stride)

    def place(self, at: Index) -> tuple[Index, Index]:
        """An output's block and phase."""
        at += self.before % self.stride
        return at // self.stride, at % self.stride

    def source(self, block: Index, step: Index) -> Index:
        spacing = self.dilation if self.stride == 1 else 1
        return block + self.before // self.stride - step * spacing

    def tap(self, phase: Index, step: Index) -> tuple[Index, Expr]:
        """The kernel's element, and whether there is one."""
        if self.stride == 1:
            return step, ex.TRUE
        offset = phase + step * self.stride
        tap = offset // self.dilation
        return tap, ex.less(offset % self.dilation, 1) & ex.less(tap, self.kernel)


def _taps(
    axes: Sequence[_Spread], phases: Sequence[Index], steps: Sequence[Index]
) -> tuple[list[Index], Expr]:
    taps, exists = [], ex.TRUE
    for axis, phase, step in zip(axes, phases, steps, strict=True):
        tap, there = axis.tap(phase, step)
        taps.append(tap)
        exists &= there
    return taps, exists


def _read_axes(call: Call, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> list[_Spread]:
    rank, mode = len(sizes), padding_mode(call)
    check_kernel(call, sizes, kernel)
    strides, dilations = per_axis(call, "strides", rank, 1), per_axis(call, "dilations", rank, 1)
    extra, pads = per_axis(call, "output_padding", rank, 0), per_axis(call, "pads", 2 * rank, 0)
    wanted = call.attribute("output_shape", None)
    if wanted and len(wanted) not in (rank, rank + 2):
        raise InputError(f"output_shape {list(wanted)} does not suit an image of {show(sizes)}")
    axes = []
    for at, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        whole = (size - 1) * stride + (kernel[at] - 1) * dilations[at] + 1 + extra[at]
        before: Dim = 0 if mode == "VALID" else pads[at]
        length = whole if mode == "VALID" else whole - before - pads[rank + at]
        if wanted or mode.startswith("SAME"):
            length = wanted[at - rank] if wanted else size * stride
            total = max(whole - length, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        if length < 1 or whole > MAX_ELEMENTS:
            raise InputError(f"its attributes give no usable result for an image of {show(sizes)}")
        axes.append(_Spread(kernel[at], stride, dilations[at], before, length))
    return axes


@op("ConvTranspose", word="conv_transpose")
def conv_transpose(call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    groups = call.attribute("group", 1)
    if (
        x.rank != w.rank
        or x.rank < 3
        or groups < 1
        or w.shape[0] % groups
        or x.shape[1] != w.shape[0]
    ):
        raise InputError(
            f"weights of {show(w.shape)} in {groups} groups do not suit {show(x.shape)}"
        )
    each, axes = w.shape[1], _read_axes(call, x.shape[2:], w.shape[2:])
    check_shape(bias, [groups * each], "the bias")
    phased = _by_phase(in_order(x, channels_last(x.rank)), w, groups, axes)

    def element(batch: Index, channel: Index, *at: Index) -> Expr:
        places = [part for axis, i in zip(axes, at, strict=True) for part in axis.place(i)]
        return phased[[batch, *places, channel // each, channel % each]]

    shape = (x.shape[0], groups * each, *(axis.length for axis in axes))
    return add_bias(tensor(shape, x.dtype, element), bias)


def _by_phase(x: Tensor, w: Tensor, groups: int, axes: list[_Spread]) -> Tensor:
    """One product for all phases, with the axes: batch, (block, phase)..., group, channel."""
    rank, depth, each = len(axes), w.shape[0] // groups, w.shape[1]
    summed = (*(axis.steps for axis in axes), depth)

    def weight(group: Index, *at: Index) -> Expr:
        taps, exists = _taps(axes, at[:rank], at[rank + 1 : -1])
        return ex.masked(exists, w[[group * depth + at[-1], at[rank], *taps]], 0.0)

    weights = tensor((groups, *(axis.stride for axis in axes), each, *summed), w.dtype, weight)
    weights = in_order(weights, range(weights.rank))

    def factors(at: tuple[Index, ...], inner: tuple[Index, ...]) -> tuple[Expr, Expr]:
        blocks, phases, (group, channel) = at[1:-2:2], at[2:-2:2], at[-2:]
        source = map(_Spread.source, axes, blocks, inner)
        value = padded(x, [at[0], group * depth + inner[-1], *source])
        return value, weights[[group, *phases, channel, *inner]]

    places = [dim for axis in axes for dim in (axis.blocks, axis.stride)]
    return contraction((x.shape[0], *places, groups, each), x.dtype, summed, factors)


@op("Col2Im")
def col2im(call: Call, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    of_rank(x, "the input", 3)
    image, kernel = call.dims(image_shape), call.ints(block_shape)
    window = read_window(call, image, kernel)
    area = product(kernel)
    channels = x.shape[1] // area
    check_shape(x, [x.shape[0], channels * area, product(window.outputs)], "the input")
    axes = list(map(_Spread, kernel, window.strides, window.dilations, window.before, image))

    def element(batch: Index, channel: Index, *at: Index) -> Expr:
        blocks, phases = zip(*map(_Spread.place, axes, at), strict=True)

        def term(*steps: Index) -> Expr:
            taps, exists = _taps(axes, phases, steps)
            source = list(map(_Spread.source, axes, blocks, steps))
            for index, count in zip(source, window.outputs, strict=True):
                exists &= ex.inside(index, count)
            row = channel * area + flatten(taps, kernel)
            return ex.masked(exists, x[batch, row, flatten(source, window.outputs)], 0)

        return ex.reduce("add", [axis.steps for axis in axes], term)

    return tensor((x.shape[0], channels, *image), x.dtype, element)
