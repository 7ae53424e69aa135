"""The layers that onnxruntime's quantizer and optimizer write in their own domain."""

from __future__ import annotations

import numpy as np

from texelrt.errors import ModelError
from texelrt.ops.checks import check_broadcasts, of_rank, single
from texelrt.ops.microsoft import DOMAIN, embed_layer_norm, plus
from texelrt.ops.microsoft_attention import attention_of_packed
from texelrt.ops.quantization import decoding, dequantized, encoded, nearest_quotient, quantized
from texelrt.ops.quantized_products import (
    matmul_integer,
    matmul_integer_to_float,
    qlinear_conv,
)
from texelrt.ops.reuse import standard
from texelrt.ops.table import Call, op
from texelrt.ops.windows import channels_first, channels_last
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import axis_of, elementwise
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Need, Tensor, constant, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import ceil_div

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = """-1 -0.69619280 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.09105004 0
    0.07958030 0.16093020 0.24611230 0.33791524 0.44070983 0.56261700 0.72295684 1"""
_FOUR_BIT_LEVELS = [*_FP4, *-_FP4], list(map(float, _NF4.split()))


def _one(parameter: Tensor) -> Tensor:
    return compose.reshape(single(parameter, "a scale or a zero point"), ())


def _decoded(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return _exact(dequantized(x, _one(scale), zero and _one(zero), FLOAT32))


def _exact(x: Tensor) -> Tensor:
    """Rounding it to a half would change codes."""
    compose.needing(Need.ITSELF, x)
    return x


@op("QGemm", domain=DOMAIN, word="matmul_integer")
def qgemm(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    a, b = (
        compose.transpose(x, [1, 0]) if call.attribute(f"trans{name}", 0) else x
        for x, name in ((of_rank(a, "A", 2), "A"), (of_rank(b, "B", 2), "B"))
    )
    sums = matmul_integer(call, a, b, a_zero and _one(a_zero), b_zero)
    for name, operand in (("C", bias), ("b_scale", b_scale)):
        if operand is not None:
            check_broadcasts(operand, sums, name)
    alpha = call.attribute("alpha", 1.0)
    factor = _exact(elementwise(lambda one, other: one * alpha * other, _one(a_scale), b_scale))
    if scale is not None:
        factor = _exact(elementwise(nearest_quotient, factor, _one(scale)))
    y = elementwise(lambda f, total: total.cast("f32") * f, factor, plus(sums, bias))
    if scale is None:
        return y
    if zero is None:
        raise ModelError("y_scale and y_zero_point come together")
    return encoded(_exact(y), _one(zero))


@op("MatMulBnb4", domain=DOMAIN, word="matmul_nbits")
def matmul_bnb4(call: Call, a: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    depth, width, block, kind = map(call.attribute, ("K", "N", "block_size", "quant_type"))
    if min(depth, width, block) < 1 or kind not in (0, 1):
        raise ModelError("K, N and block_size must be positive, and quant_type 0 or 1")
    packed = compose.reshape(packed, [ceil_div(width * depth, 2)])
    scales = compose.reshape(scales, [ceil_div(width * depth, block)])
    levels = constant(np.array(_FOUR_BIT_LEVELS[kind], np.float32))
    compose.needing(Need.ITSELF, levels)

    def weight(row: Index, column: Index) -> Expr:
        at = row * depth + column
        code = packed[at // 2] >> ex.const(4 - at % 2 * 4, "u32") & 15
        return levels[ex.lookup(code.cast("i32"), 16)] * scales[at // block]

    weights = decoding(tensor([width, depth], a.dtype, weight))
    turned = call.attribute("transB", 1)
    return compose.matmul(a, compose.transpose(weights, [1, 0]) if turned else weights)


@op("QLinearConcat", domain=DOMAIN)
def qlinear_concat(call: Call, scale: Tensor, zero: Tensor, *parts: Tensor) -> Tensor:
    if not parts or len(parts) % 3 or not all(parts):
        raise ModelError("each tensor comes with a scale and a zero point")
    codes = [
        quantized(_decoded(*parts[at : at + 3]), _one(scale), _one(zero))
        for at in range(0, len(parts), 3)
    ]
    return standard(call, "Concat", *codes, axis=call.attribute("axis"))


@op("QLinearWhere", domain=DOMAIN)
def qlinear_where(
    call: Call,
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sides = _decoded(x, x_scale, x_zero), _decoded(y, y_scale, y_zero)
    return quantized(_exact(standard(call, "Where", condition, *sides)), _one(scale), _one(zero))


@op("QLinearSoftmax", domain=DOMAIN, word="softmax")
def qlinear_softmax(
    call: Call, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor
) -> Tensor:
    is_old = call.attribute("opset") < 13
    axis = axis_of(call.attribute("axis", 1 if is_old else -1), x.rank)
    axes = range(axis, x.rank if is_old else axis + 1)
    shares = _exact(compose.softmax(_decoded(x, x_scale, x_zero), axes))

    def steps(share: Expr, step: Expr) -> Expr:
        # onnxruntime takes a whole number of steps to make 1.
        return share * ex.apply("floor", nearest_quotient(ex.const(1, "f32"), step))

    return encoded(_exact(elementwise(steps, shares, _one(scale))), _one(zero))


@op("QAttention", domain=DOMAIN, word="attention")
def quantized_attention(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    scale: Tensor,
    padding: Tensor | None = None,
    x_zero: Tensor | None = None,
    zero: Tensor | None = None,
    past: Tensor | None = None,
) -> list[Tensor]:
    weights = of_rank(weights, "weight", 2)
    packed = matmul_integer_to_float(call, x, weights, x_scale, scale, x_zero, zero, bias)
    return attention_of_packed(call, packed, padding, past, None)


@op("QEmbedLayerNormalization", domain=DOMAIN, word="layer_norm")
def quantized_embed_layer_norm(
    call: Call, ids: Tensor, segment_ids: Tensor | None, *rest: Tensor | None
) -> list[Tensor]:
    """`rest` is the three tables, gamma and beta, then the mask, their scales and zero points."""
    if len(rest) != 16:
        raise ModelError("it takes 18 inputs")
    words, places, segments, gain, shift = (
        x and scale and dequantized(x, _one(scale), zero and _one(zero), FLOAT32)
        for x, scale, zero in zip(rest[:5], rest[6:11], rest[11:], strict=True)
    )
    if not (words and places and gain and shift):
        raise ModelError("it lacks a table, gamma, beta or one of their scales")
    return embed_layer_norm(call, ids, segment_ids, words, places, segments, gain, shift, rest[5])


@op("QLinearConv", domain=DOMAIN, word="conv_integer")
def turned_qlinear_conv(call: Call, x: Tensor, *rest: Tensor) -> Tensor:
    if not call.attribute("channels_last", 0):
        return qlinear_conv(call, x, *rest)
    return compose.transpose(qlinear_conv(call, channels_first(x), *rest), channels_last(x.rank))


@op("NhwcMaxPool", domain=DOMAIN, word="pool_max")
def nhwc_max_pool(call: Call, x: Tensor) -> Tensor:
    y = standard(call, "MaxPool", channels_first(x), **call.node.attributes)
    return compose.transpose(y, channels_last(x.rank))
