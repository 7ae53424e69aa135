"""Normalizations and softmax. Fusion makes each of them one kernel."""

from __future__ import annotations

from texelrt.errors import UnsupportedError
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives.compose import axis_of, elementwise
from texelrt.primitives.expr import Expr, apply
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index


@op("Softmax")
def softmax(call: Call, x: Tensor) -> Tensor:
    if call.opset >= 13:
        return compose.softmax(x, [axis_of(call.attribute("axis", -1), x.rank)])
    return compose.softmax(x, range(axis_of(call.attribute("axis", 1), x.rank), x.rank))


@op("LayerNormalization", word="layer_norm")
def layer_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    axes = range(axis_of(call.attribute("axis", -1), x.rank), x.rank)
    epsilon = call.attribute("epsilon", 1e-5)
    mean = compose.mean(x, axes)
    centred = elementwise(lambda value, middle: value - middle, x, mean, dtype=FLOAT32)
    variance = compose.mean(elementwise(lambda value: value * value, centred), axes)
    inverse = elementwise(lambda value: apply("rsqrt", value + epsilon), variance)
    y = elementwise(
        lambda v, factor, gain: v * factor * gain, centred, inverse, scale, dtype=x.dtype
    )
    return [y if bias is None else elementwise(lambda v, shift: v + shift, y, bias), mean, inverse]


@op("BatchNormalization", word="batch_norm")
def batch_norm(
    call: Call, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    if call.attribute("training_mode", 0) or call.wants(1):
        raise UnsupportedError("training has no GPU form")
    epsilon = call.attribute("epsilon", 1e-5)
    gain = elementwise(lambda s, v: s * apply("rsqrt", v + epsilon), scale, variance, dtype=FLOAT32)
    for parameter in (gain, bias, mean):
        compose.agree(x.shape[1] if x.rank > 1 else 1, parameter.shape[0], "the channels")

    def element(*at: Index) -> Expr:
        channel = at[1 : 1 + gain.rank] or [0]
        return (x[at] - mean[channel]) * gain[channel] + bias[channel]

    return tensor(x.shape, x.dtype, element)
