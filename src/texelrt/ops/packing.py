"""Pack and Unpack. Their function bodies divide in 64 bits so often that drivers choke on them."""

from __future__ import annotations

from texelrt.errors import InputError, ModelError
from texelrt.ops.checks import result_dtype, single
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives import types
from texelrt.primitives.compose import axis_of, padded, replaced, resized
from texelrt.primitives.expr import Expr, select
from texelrt.primitives.tensor import Tensor, constant, tensor
from texelrt.primitives.types import NUMPY, UINT8, DType
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div, hint


def _format(call: Call) -> tuple[int, Tensor, int]:
    """The radix, what each digit of a group is worth, and a group's bits."""
    bits, radix, digits = (call.attribute(name, None) for name in ("bits", "radix", "group_size"))
    if radix is None and digits is None and bits in range(1, 9):
        radix, digits, bits = 2**bits, 1, None
    valid = bits is None and radix in range(2, 257) and digits in range(1, 63)
    if not valid or radix**digits >= 2**63:
        raise ModelError("it takes bits from 1 to 8, or a radix and a group_size that fit in int64")
    width = (radix**digits - 1).bit_length()
    worths = constant([radix**at for at in range(digits)], NUMPY["u64" if width > 32 else "u32"])
    return radix, worths, width


def _regrouped(x: Tensor, axis: int, old: int, new: int, count: Dim, dtype: DType) -> Tensor:
    """Reads fields of `old` bits along an axis as `count` fields of `new` bits."""

    def element(*at: Index) -> Expr:
        start = at[axis] * new

        def piece(step: Index) -> Expr:
            value = padded(x, replaced(at, axis, start // old + step)).cast("u64")
            shift = ex.index_value(step * old - start % old)
            size = (fn.absolute(shift) & 63).cast("u64")
            return select(shift < 0, value >> size, select(shift < new, value << size, 0))

        whole = ex.reduce("add", [ceil_div(new - 1, old) + 1], piece)
        return (whole & ((1 << new) - 1)).cast(types.compute_type(dtype))

    return tensor(resized(x.shape, axis, count), dtype, element)


@op("Pack")
def pack(call: Call, x: Tensor) -> Tensor:
    axis, (_, worths, width) = axis_of(call.attribute("axis", -1), x.rank), _format(call)
    dtype, digits = result_dtype(call, "output_type", UINT8), worths.shape[0]
    if dtype not in (UINT8, NUMPY["u32"]):
        raise ModelError(f"it packs into uint8 or uint32, not {dtype}")

    def group(*at: Index) -> Expr:
        def term(digit: Index) -> Expr:
            code = padded(x, replaced(at, axis, at[axis] * digits + digit))
            return code.cast(worths.type) * worths[digit]

        return ex.reduce("add", [digits], term)

    count, word = ceil_div(x.shape[axis], digits), types.bits(dtype)
    groups = tensor(resized(x.shape, axis, count), worths.dtype, group)
    return _regrouped(groups, axis, width, word, ceil_div(count * width, word), dtype)


@op("Unpack")
def unpack(call: Call, x: Tensor, size: Tensor) -> Tensor:
    axis, (radix, worths, width) = axis_of(call.attribute("axis", -1), x.rank), _format(call)
    (codes,), digits, word = call.dims(single(size, "count")), worths.shape[0], types.bits(x.dtype)
    count = ceil_div(codes, digits)
    if codes < 0 or x.shape[axis] != ceil_div(count * width, word):
        raise InputError(f"{hint(x.shape[axis])} words do not hold just {hint(codes)} codes")
    groups = _regrouped(x, axis, word, width, count, worths.dtype)

    def element(*at: Index) -> Expr:
        rest = groups[replaced(at, axis, at[axis] // digits)] / worths[at[axis] % digits]
        return (rest - rest / radix * radix).cast("u32")

    return tensor(resized(x.shape, axis, codes), UINT8, element)
