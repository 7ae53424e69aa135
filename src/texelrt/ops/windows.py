"""The sliding window that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from texelrt.errors import InputError, ModelError
from texelrt.limits import MAX_ELEMENTS
from texelrt.ops.checks import one_of
from texelrt.ops.table import Call
from texelrt.primitives import compose
from texelrt.primitives.compose import show
from texelrt.primitives.tensor import Tensor
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div

_LONGEST = MAX_ELEMENTS // 2


@dataclass(frozen=True)
class Window:
    kernel: tuple[Dim, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    outputs: tuple[Dim, ...]
    overhangs: bool  # whether it may pass the end of the padding

    def source(self, output: Sequence[Index], offset: Sequence[Index]) -> list[Index]:
        """Where a tap of the window lies in the input. It may be in the padding."""
        parts = zip(output, offset, self.strides, self.dilations, self.before, strict=True)
        return [
            at * stride + tap * dilation - before for at, tap, stride, dilation, before in parts
        ]


def per_axis(call: Call, name: str, count: int, default: int) -> tuple[int, ...]:
    values = tuple(call.attribute(name, None) or [default] * count)
    if len(values) != count or not all(default <= value <= _LONGEST for value in values):
        raise ModelError(
            f"{name} is {list(values)}, but must be {count} values from {default} to {_LONGEST}"
        )
    return values


def padding_mode(call: Call) -> str:
    return one_of(call, "auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


def check_kernel(call: Call, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> None:
    if len(kernel) != len(sizes) or not sizes or not all(1 <= n <= _LONGEST for n in kernel):
        raise InputError(f"a window of {show(kernel)} does not suit an image of {show(sizes)}")
    declared = call.attribute("kernel_shape", None)
    if declared and list(declared) != list(kernel):
        raise InputError(f"kernel_shape is {list(declared)}, but the weights' is {show(kernel)}")


def read_window(
    call: Call, sizes: Sequence[Dim], kernel: Sequence[Dim], pools: bool = False
) -> Window:
    rank = len(sizes)
    check_kernel(call, sizes, kernel)
    strides, dilations = per_axis(call, "strides", rank, 1), per_axis(call, "dilations", rank, 1)
    pads: list[Dim] = [*per_axis(call, "pads", 2 * rank, 0)]
    mode, outputs = padding_mode(call), []
    overhangs = bool(call.attribute("ceil_mode", 0))
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            total = max(0, (ceil_div(size, stride) - 1) * stride + reach - size)
            pads[axis] = total // 2 if mode == "SAME_UPPER" else total - total // 2
            pads[rank + axis] = total - pads[axis]
        elif mode == "VALID":
            pads[axis] = pads[rank + axis] = 0
        room = size + pads[axis] + pads[rank + axis] - reach
        if max(reach, room + reach) > MAX_ELEMENTS:
            raise InputError(f"the window or the padded image is over {MAX_ELEMENTS:,} long")
        count = room // stride + 1
        if call.attribute("ceil_mode", 0):
            count = ceil_div(room, stride) + 1
            if (count - 1) * stride >= size + pads[axis]:  # the last window would start in padding
                count -= 1
        elif pools and room < 0 and size > 0:
            # ONNX leaves this open. onnxruntime rounds toward zero, and small images rely on it.
            count, overhangs = ceil_div(room, stride) + 1, True
        if count < 0 or (count == 0 and size > 0 and not pools):
            raise InputError(f"a window of {show(kernel)} is larger than the image, {show(sizes)}")
        outputs.append(count)
    before, after = tuple(pads[:rank]), tuple(pads[rank:])
    return Window(tuple(kernel), strides, dilations, before, after, tuple(outputs), overhangs)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def channels_first(x: Tensor) -> Tensor:
    if x.rank < 3:
        raise InputError(f"an image has rank 3 or more, not {x.rank}")
    return compose.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])
