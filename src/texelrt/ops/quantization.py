"""To and from quantized tensors. Quantized weights stay narrow, and their readers decode them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx.helper import np_dtype_to_tensor_dtype

from texelrt.errors import InputError, ModelError
from texelrt.graph.ports import element_dtype
from texelrt.ops.casts import cast
from texelrt.ops.reuse import refuse, standard
from texelrt.ops.table import Call, op
from texelrt.primitives import compose, types
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import axis_of, elementwise, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map, Tensor, constant, tensor
from texelrt.primitives.types import FLOAT32, UINT8, DType
from texelrt.primitives.walk import reads
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div, hint, roughly

_ONE_SWEEP = 2**15  # elements whose range one workgroup finds sooner than two dispatches do
_FEW = 4096  # decoding so few weights beforehand costs no memory to speak of


def nearest_quotient(a: Expr, b: Expr) -> Expr:
    """`a / b` rounded as IEEE 754 does. A GPU may be 2.5 ULP off, which would change codes."""
    bits = [x.bitcast("i32") for x in (a, b)]
    high, low = (word >> 23 & 0xFF for word in bits)
    top, bottom = (word & 0x7FFFFF | 0x800000 for word in bits)
    halved = (top < bottom).cast("i32")
    top <<= halved
    # 25 bits of the quotient: a guess, and what its small remainder adds. No quotient is a tie.
    guess = (top.cast("f32") / bottom.cast("f32") * 2.0**24).cast("i32") - 16
    rest = (top << 24) - guess * bottom
    more = (rest.cast("f32") / bottom.cast("f32") - 0.5).cast("i32")  # right, or one too few
    digits = guess + more + (rest - more * bottom >= bottom).cast("i32")
    exponent = high - low + 127 - halved
    exact = ((exponent - 1 << 23) + (digits + 1 >> 1)) | ((bits[0] ^ bits[1]) & -(2**31))
    normal = ex.TRUE
    for field in (high, low, exponent):
        normal &= (field > 0) & (field < 255)
    return ex.select(normal, exact.bitcast("f32"), a / b)


def _byte_steps(a: Expr, b: Expr) -> Expr:
    """What rounds to the same whole number as `nearest_quotient`, up to 1,024, in far less time.

    All that counts is whether the quotient rounds to the nearest tie, and if not, on which side it
    lies. A tie has few digits, so its products with the two halves of `b` are exact.
    """
    bits = b.bitcast("i32")
    exponent = fn.clamp(bits >> 23 & 0xFF, 1, 253)
    unit = ((254 - exponent << 23) | (bits & -(2**31))).bitcast("f32")
    a, b = a * unit, b * unit  # b is now near 1, so nothing below overflows or vanishes
    high = (b.bitcast("i32") & -(2**12)).bitcast("f32")
    below = ex.apply("floor", a * (1.0 / b))
    tie = below + 0.5
    excess = a - tie * high - tie * (b - high)
    margin = (tie.bitcast("i32") & 0x7F800000).bitcast("f32") * (b * 2.0**-24)
    return ex.select(excess > margin, below + 1.0, ex.select(excess < -margin, below, tie))


def encoded(steps: Tensor, zero: Tensor) -> Tensor:
    """Rounds to even, adds the zero point, and saturates to its type."""
    refuse(**{f"quantizing to {zero.dtype}": zero.type == "f32" or types.bits(zero.dtype) > 16})

    def code(offset: Expr, value: Expr) -> Expr:
        return _saturated(value, offset.cast("f32"), zero.dtype).cast(zero.type)

    return elementwise(code, zero, steps)


def _saturated(steps: Expr, offset: ex.Operand, dtype: DType) -> Expr:
    count = 2 ** types.bits(dtype)
    low = -count // 2 if types.compute_type(dtype) == "i32" else 0
    shifted = ex.apply("round", steps) + offset
    capped = ex.select(shifted > low + count - 1, float(low + count - 1), shifted)
    return ex.select(fn.is_nan(steps) | (shifted < low), float(low), capped)


def quantized(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    divide = _byte_steps if types.bits(zero.dtype) <= 8 else nearest_quotient
    return encoded(elementwise(divide, x, scale, dtype=FLOAT32), zero)


def decoding(x: Tensor) -> Tensor:
    if isinstance(x.source, Map):
        x.source.decodes = True
    return x


def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    def value(code: Expr, step: Expr, offset: Expr) -> Expr:
        return (code.cast("f32") - offset.cast("f32")) * step

    y = elementwise(value, x, scale, zero or constant(0, FLOAT32), dtype=dtype)
    return decoding(y) if hint(x.size) > _FEW and _is_constant(x) else y


def _is_constant(x: Tensor) -> bool:
    sources = reads(x.source.exprs) if isinstance(x.source, Map) else [x]
    return all(source.array is not None for source in sources)


def _is_computed(x: Tensor) -> bool:
    while isinstance(x.source, Map) and x.source.value.op == "load":
        x = x.source.value.data
    return isinstance(x.source, Map) and not x.source.decodes and not _is_constant(x)


def centred(call: Call, x: Tensor, zero: Tensor | None) -> Tensor:
    """Bytes less their zero point, as floats. Those that the device computes are stored so, once
    for all their readers. Others stay narrow, and their readers decode them."""
    fixed = None if zero is None else zero.array
    if zero is None or (fixed is not None and not fixed.any()):
        zero, fixed = constant(0, FLOAT32), None
    point = zero if fixed is None else (fixed.shape, fixed.tobytes(), fixed.dtype)
    key = "centred", x, (point if zero.type != "f32" else None)
    if key not in call.tracing.memo:
        y = elementwise(lambda c, z: c.cast("f32") - z.cast("f32"), x, zero, dtype=FLOAT32)
        call.tracing.memo[key] = y if _is_computed(x) else decoding(y)
    found: Tensor = call.tracing.memo[key]
    return found


def as_scalar(x: Tensor) -> Tensor:
    return compose.reshape(x, ()) if x.rank else x


def along(parameter: Tensor, shape: Sequence[Dim], axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point for the tensor, an axis or blocks, in a shape that broadcasts."""
    if parameter.size == 1:
        return as_scalar(parameter)
    axis = axis_of(axis, len(shape))
    blocks = compose.resized(shape, axis, ceil_div(shape[axis], block)) if block > 0 else None
    if parameter.shape != (blocks or (shape[axis],)):
        raise InputError(
            f"scales or zero points of {show(parameter.shape)} do not suit axis {axis} of "
            f"{show(shape)}" + f" in blocks of {block}" * bool(blocks)
        )
    if not blocks:
        return compose.reshape(parameter, [shape[axis]] + [1] * (len(shape) - axis - 1))
    return tensor(
        shape, parameter.dtype, lambda *at: parameter[compose.replaced(at, axis, at[axis] // block)]
    )


def _spreader(call: Call, x: Tensor) -> Callable[[Tensor], Tensor]:
    axis, block = call.attribute("axis", 1), call.attribute("block_size", 0)
    return lambda parameter: along(parameter, x.shape, axis, block)


def _named_type(call: Call, attribute: str, default: DType) -> DType:
    code = call.attribute(attribute, 0)
    return element_dtype(code, attribute) if code else default


@op("QuantizeLinear", word="quantize")
@op("QuantizeLinear", domain="com.microsoft", word="quantize")
def quantize_linear(call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = _named_type(call, "output_dtype", zero.dtype if zero else UINT8)
    if zero is not None and zero.dtype != dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    precision = _named_type(call, "precision", scale.dtype if scale.type == "f32" else FLOAT32)
    if x.dtype == FLOAT32 and not call.attribute("precision", 0):
        precision = FLOAT32
    spread = _spreader(call, x)
    operands = cast(x, precision), spread(cast(scale, precision))
    if precision == FLOAT32 and not types.is_float(dtype):
        return quantized(*operands, spread(zero or constant(0, dtype)))
    steps = cast(elementwise(nearest_quotient, *operands, dtype=FLOAT32), precision)
    if not types.is_float(dtype):
        return encoded(steps, spread(zero or constant(0, dtype)))
    if zero is not None and types.bits(dtype) < 8:
        steps = elementwise(Expr.__add__, steps, spread(zero))
    to, saturate = np_dtype_to_tensor_dtype(dtype), call.attribute("saturate", 1)
    return standard(call, "Cast", steps, to=to, saturate=saturate)


@op("DequantizeLinear", word="dequantize")
@op("DequantizeLinear", domain="com.microsoft", word="dequantize")
def dequantize_linear(call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    spread, dtype = _spreader(call, x), _named_type(call, "output_dtype", scale.dtype)
    zero = spread(zero) if zero else None
    if zero and zero.array is not None and zero.type != "f32" and not zero.array.any():
        zero = None
    if x.type != "f32" and types.bits(x.dtype) <= 8 and _is_computed(x):
        return elementwise(Expr.__mul__, centred(call, x, zero), spread(scale), dtype=dtype)
    return dequantized(x, spread(scale), zero, dtype)


@op("DynamicQuantizeLinear", word="quantize")
def dynamic_quantize_linear(call: Call, x: Tensor) -> list[Tensor]:
    whole = x if x.rank else compose.reshape(x, [1])
    is_small = call.tracing.has_teams and roughly(x.size) <= _ONE_SWEEP
    # Rows first keep many workgroups busy.
    rows = None if is_small else _extremes_of_rows(whole, 2 if x.rank > 3 else 1)

    def both() -> list[Expr]:
        if rows is None:
            least, most = _extremes(whole, ())
        else:
            least = ex.reduce("min", rows.shape[:-1], lambda *row: rows[[*row, 0]])
            most = ex.reduce("max", rows.shape[:-1], lambda *row: rows[[*row, 1]])
        below = fn.maximum(-least, 0.0)
        span = below + fn.maximum(most, 0.0)
        step = ex.select(span.eq(0), 1.0, nearest_quotient(span, ex.const(255, "f32")))
        return [step, _saturated(nearest_quotient(below, step), 0.0, UINT8)]

    scale, point = compose.unstacked(compose.side_by_side((), FLOAT32, both))
    zero = elementwise(lambda value: value.cast("u32"), point, dtype=UINT8)
    codes = elementwise(
        lambda value, step, offset: _saturated(_byte_steps(value, step), offset, UINT8).cast("u32"),
        x,
        scale,
        point,
        dtype=UINT8,
    )
    return [codes, scale, zero]


def _extremes(x: Tensor, row: Sequence[Index]) -> list[Expr]:
    def term(*at: Index) -> Expr:
        return x[[*row, *at]]

    return [
        ex.reduce("min", x.shape[len(row) :], term),
        ex.reduce("max", x.shape[len(row) :], term),
    ]


def _extremes_of_rows(x: Tensor, axes: int) -> Tensor:
    return compose.side_by_side(x.shape[:-axes], FLOAT32, lambda *row: _extremes(x, row))


def unpacked(packed: Tensor, bits: int, length: Dim) -> Tensor:
    """Bytes that each hold several codes along the last axis, the first in the lowest bits."""
    if bits not in (2, 4, 8) or packed.dtype != UINT8 or length * bits > packed.shape[-1] * 8:
        raise InputError(
            f"{show(packed.shape)} of {packed.dtype} is not rows of {hint(length)} "
            f"codes of {bits} bits"
        )
    each = 8 // bits

    def code(*at: Index) -> Expr:
        byte = packed[[*at[:-1], at[-1] // each]]
        return byte >> ex.const(at[-1] % each * bits, "u32") & ((1 << bits) - 1)

    return decoding(tensor((*packed.shape[:-1], length), UINT8, code))


@op("GatherBlockQuantized", domain="com.microsoft", word="gather_dequantize")
def gather_block_quantized(
    call: Call, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    if data.dtype == UINT8 and data.rank and scales.rank:
        bits = call.attribute("bits", 4)
        data = unpacked(data, bits, data.shape[-1] * 8 // max(1, bits))
        zeros = unpacked(zeros, bits, scales.shape[-1]) if zeros else constant(2**bits // 2, UINT8)
    blocks = data.shape, call.attribute("quantize_axis", 1), call.attribute("block_size", 128)
    zeros = along(zeros, *blocks) if zeros else None
    whole = decoding(dequantized(data, along(scales, *blocks), zeros, scales.dtype))
    axis = axis_of(call.attribute("gather_axis", 0), data.rank)
    return standard(call, "Gather", whole, indices, axis=axis)
