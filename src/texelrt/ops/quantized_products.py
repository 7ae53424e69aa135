"""Products and convolutions of quantized tensors.

Integer ones run on the float kernels, in pieces so short that every sum is exact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from texelrt.errors import InputError
from texelrt.ops.casts import cast
from texelrt.ops.convolution import add_bias, convolve
from texelrt.ops.microsoft import DOMAIN, plus
from texelrt.ops.quantization import (
    along,
    as_scalar,
    centred,
    decoding,
    dequantized,
    dynamic_quantize_linear,
    encoded,
    nearest_quotient,
    quantized,
    unpacked,
)
from texelrt.ops.reuse import refuse, standard
from texelrt.ops.table import Call, op
from texelrt.ops.windows import channels_first, channels_last
from texelrt.primitives import compose, types
from texelrt.primitives.compose import agree, checked_index, elementwise, in_order, show
from texelrt.primitives.expr import Expr, apply
from texelrt.primitives.tensor import Contraction, Map, Tensor, constant, tensor
from texelrt.primitives.types import FLOAT32, INT32, UINT8
from texelrt.sizes.size import ceil_div, product

_EXACT = 2**24  # float32 holds every integer up to here
_STEP = 32  # pieces are a multiple of this long, so that loads stay aligned


def _centred(call: Call, x: Tensor, zero: Tensor | None) -> tuple[Tensor, int]:
    """`x - zero` in floats, and the most that its magnitude can be."""
    refuse(**{f"an integer product of {x.dtype}": x.type == "f32" or types.bits(x.dtype) > 8})
    has_none = zero is None or (zero.array is not None and not zero.array.any())
    return centred(call, x, zero), 128 if has_none and x.type == "i32" else 255


def _heaviest(w: Tensor, zero: Tensor | None, summed: Sequence[int]) -> float:
    """The most that any of a sum's terms can add up to. Real weights stay far below their limit.

    The other factor lies within 255 steps around zero, so the worst has its highest value at each
    weight of one sign, and its lowest at the others.
    """
    offset = np.zeros((), np.int16) if zero is None else zero.array
    if w.array is None or w.empty or offset is None:
        return math.inf
    steps = np.subtract(w.array, offset, dtype=np.int16)
    total, sizes = (x.sum(tuple(summed), np.int64) for x in (steps, np.abs(steps)))
    return 255 * int((sizes + np.abs(total)).max() // 2)


def _whole(sums: Tensor) -> Tensor:
    """Matrix units do not promise exact sums, so one may be a hair below its integer."""
    source = sums.source
    while isinstance(source, Map) and source.value.op == "load":
        source = source.value.data.source
    if isinstance(source, Contraction):
        source.exact = True
    return elementwise(lambda total: apply("round", total).cast("i32"), sums, dtype=INT32)


def _for_rows(parameter: Tensor) -> Tensor:
    if parameter.size == 1:
        return as_scalar(parameter)
    return compose.reshape(parameter, [parameter.size, 1]) if parameter.rank == 1 else parameter


def _for_columns(parameter: Tensor) -> Tensor:
    return compose.reshape(parameter, ()) if parameter.size == 1 else parameter


@op("MatMulInteger", word="matmul_integer")
def matmul_integer(
    call: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if b.array is not None and b.rank == 2:
        b = in_order(b, (1, 0))
    a, a_most = _centred(call, a, _for_rows(a_zero) if a_zero else None)
    b_zero = _for_columns(b_zero) if b_zero else None
    right, b_most = _centred(call, b, b_zero)
    longest = _EXACT // (a_most * b_most) // _STEP * _STEP
    short = not a.rank or not b.rank or a.shape[-1] <= longest
    if short or (b.rank == 2 and _heaviest(b, b_zero, [0]) <= _EXACT):
        return _whole(compose.matmul(a, right))
    return _in_pieces(a, right, longest)


def _in_pieces(a: Tensor, b: Tensor, longest: int) -> Tensor:
    """One product with the pieces as its last batch axis, and then their sum."""
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    left = a if rows else compose.reshape(a, [1, a.size])
    right = b if columns else compose.reshape(b, [b.size, 1])
    depth = agree(left.shape[-1], right.shape[-2], "the inner sizes of the product")
    count = ceil_div(depth, longest)
    each = ceil_div(depth, count * _STEP) * _STEP if isinstance(depth, int) else longest
    sums = compose.matmul(
        tensor(
            (*left.shape[:-2], count, left.shape[-2], each),
            FLOAT32,
            lambda *at: compose.padded(left, [*at[:-3], at[-2], at[-3] * each + at[-1]]),
        ),
        tensor(
            (*right.shape[:-2], count, each, right.shape[-1]),
            FLOAT32,
            lambda *at: compose.padded(right, [*at[:-3], at[-3] * each + at[-2], at[-1]]),
        ),
    )
    total = compose.reduce("add", _whole(sums), [sums.rank - 3], keep=False)
    return compose.reshape(total, (*total.shape[:-2], *rows, *columns))


@op("ConvInteger", word="conv_integer")
def conv_integer(
    call: Call, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    if x.rank != w.rank or x.rank < 3:
        raise InputError(f"weights of {show(w.shape)} do not suit {show(x.shape)}")
    if w.array is not None and w.shape[1] > 1:
        w = in_order(w, channels_last(w.rank))
    x, x_most = _centred(call, x, as_scalar(x_zero) if x_zero else None)
    codes, w_zero = w, along(w_zero, w.shape, 0) if w_zero else None
    w, w_most = _centred(call, codes, w_zero)
    each = _EXACT // (x_most * w_most) // max(1, product(w.shape[2:]))
    if w.shape[1] <= each or _heaviest(codes, w_zero, range(1, w.rank)) <= _EXACT:
        return _whole(convolve(call, x, w))
    each = each // 8 * 8
    if not each or call.attribute("group", 1) > 1:
        return convolve(call, decoding(cast(x, INT32)), decoding(cast(w, INT32)))
    depth = agree(x.shape[1], w.shape[1], "the channels of the input and of the weights")
    pieces = [
        _whole(convolve(call, *(compose.narrow(t, 1, at, min(each, depth - at)) for t in (x, w))))
        for at in range(0, depth, each)
    ]
    return plus(*pieces)


def _requantized(sums: Tensor, scales: Sequence[Tensor], zero: Tensor) -> Tensor:
    """`scales` are those of the two factors and of the result."""
    dtype = scales[0].dtype
    both = cast(elementwise(Expr.__mul__, *scales[:2], dtype=FLOAT32), dtype)
    factor = cast(elementwise(nearest_quotient, both, _for_rows(scales[2]), dtype=FLOAT32), dtype)
    steps = elementwise(lambda total, f: total.cast("f32") * f, sums, factor, dtype=FLOAT32)
    return encoded(steps, _for_rows(zero))


@op("QLinearMatMul", word="matmul_integer")
def qlinear_matmul(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = matmul_integer(call, a, b, a_zero, b_zero)
    return _requantized(sums, [_for_rows(a_scale), _for_columns(b_scale), scale], zero)


@op("QLinearConv", word="conv_integer")
def qlinear_conv(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    sums = add_bias(conv_integer(call, x, w, x_zero, w_zero), bias)
    scales = [compose.reshape(x_scale, ()), along(w_scale, sums.shape, 1), scale]
    return _requantized(sums, scales, zero)


@op("MatMulIntegerToFloat", domain=DOMAIN, word="matmul_integer")
def matmul_integer_to_float(
    call: Call,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scale = elementwise(Expr.__mul__, _for_columns(a_scale), _for_columns(b_scale), dtype=FLOAT32)
    sums = matmul_integer(call, a, b, a_zero, b_zero)
    return plus(dequantized(sums, scale, None, a_scale.dtype), bias)


@op("DynamicQuantizeMatMul", domain=DOMAIN, word="matmul_integer")
def dynamic_quantize_matmul(
    call: Call,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    codes, scale, zero = dynamic_quantize_linear(call, a)
    return matmul_integer_to_float(call, codes, b, scale, b_scale, zero, b_zero, bias)


@op("MatMulNBits", domain=DOMAIN, word="matmul_nbits")
def matmul_nbits(
    call: Call,
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    refuse(weight_prepacked=call.attribute("weight_prepacked", 0))
    depth, width, block = map(call.attribute, ("K", "N", "block_size"))
    if min(depth, width, block) < 1:
        raise InputError("K, N and block_size must be positive")
    bits, blocks = call.attribute("bits", 4), ceil_div(depth, block)

    def spread(parameter: Tensor) -> Tensor:
        table = compose.reshape(parameter, [width, blocks])
        if groups is None:
            return along(table, (width, depth), 1, block)
        if groups.size < depth:
            raise InputError(f"g_idx must have {depth} values, not {show(groups.shape)}")
        index = compose.reshape(groups, [groups.size])
        return decoding(
            tensor(
                [width, depth], table.dtype, lambda n, k: table[n, checked_index(index[k], blocks)]
            )
        )

    def rows(x: Tensor, length: int) -> Tensor:
        return unpacked(compose.reshape(x, [width, x.size // width]), bits, length)

    codes = rows(packed, depth)
    if zeros is None:
        zeros = constant(2**bits // 2, UINT8)
    else:
        zeros = spread(rows(zeros, int(blocks)) if zeros.dtype == UINT8 else zeros)
    weights = decoding(dequantized(codes, spread(scales), zeros, a.dtype))
    return plus(compose.matmul(a, compose.transpose(weights, [1, 0])), bias)


def _scalar_dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantized(x, compose.reshape(scale, ()), _for_columns(zero) if zero else None, FLOAT32)


def _like(y: Tensor, scale: Tensor, zero: Tensor | None, x: Tensor) -> Tensor:
    return quantized(y, _for_columns(scale), _for_columns(zero or constant(0, x.dtype)))


@op("QLinearAdd", "QLinearMul", domain=DOMAIN)
def qlinear_binary(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    operands = _scalar_dequantized(a, a_scale, a_zero), _scalar_dequantized(b, b_scale, b_zero)
    return _like(standard(call, call.op_type.removeprefix("QLinear"), *operands), scale, zero, a)


@op("QLinearSigmoid", "QLinearLeakyRelu", domain=DOMAIN)
@op("QLinearGlobalAveragePool", "QLinearAveragePool", domain=DOMAIN)
def qlinear_unary(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    attributes = dict(call.node.attributes)
    turned = attributes.pop("channels_last", 0)
    value = _scalar_dequantized(channels_first(x) if turned else x, x_scale, x_zero)
    y = standard(call, call.op_type.removeprefix("QLinear"), value, **attributes)
    y = _like(y, scale, zero, x)
    return compose.transpose(y, channels_last(x.rank)) if turned else y
