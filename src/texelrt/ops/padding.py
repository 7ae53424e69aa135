"""Padding and cropping."""

from __future__ import annotations

from texelrt.errors import InputError
from texelrt.limits import MAX_ELEMENTS
from texelrt.ops.checks import (
    distinct_axes,
    one_of,
    scalar,
)
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, same


@op("Pad")
def pad(
    call: Call,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts = call.attribute("pads") if pads is None else call.dims(pads)
    chosen = distinct_axes(range(x.rank) if axes is None else call.ints(axes), x.rank)
    if len(amounts) != 2 * len(chosen):
        raise InputError(f"the pads {show(amounts)} do not suit {len(chosen)} axes")
    if not all(-MAX_ELEMENTS // 2 < amount < MAX_ELEMENTS for amount in amounts):
        raise InputError(f"the pads {show(amounts)} are over the limit on sizes")
    before: list[Dim] = [0] * x.rank
    after = list(before)
    for axis, first, last in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        before[axis], after[axis] = first, last
    shape = [sum(parts) for parts in zip(before, x.shape, after, strict=True)]
    mode = one_of(call, "mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        return _shifted(x, shape, before, _fill(call, x, value))

    def element(*at: Index) -> Expr:
        parts = zip(at, before, x.shape, after, strict=True)
        return x[[_repeated(mode, *part) for part in parts]]

    return tensor(shape, x.dtype, element)


def _fill(call: Call, x: Tensor, value: Tensor | None) -> Expr:
    if value is None or value.empty:
        return ex.const(call.attribute("value", 0), x.type)
    return scalar(value, "constant_value")


def _shifted(x: Tensor, shape: list[Dim], before: list[Dim], fill: ex.Operand) -> Tensor:
    def element(*at: Index) -> Expr:
        return compose.padded(x, [i - shift for i, shift in zip(at, before, strict=True)], fill)

    return tensor(shape, x.dtype, element)


def _repeated(mode: str, at: Index, before: Dim, size: Dim, after: Dim) -> Index:
    """Where a padded element comes from. Negative pads crop first."""
    if same(before, 0) and same(after, 0):
        return at
    skip = max(-before, 0)
    size -= skip + max(-after, 0)
    if size < 1:
        raise InputError(f"an empty axis cannot be padded in the mode {mode!r}")
    at -= before + skip
    if mode == "edge":
        return ex.lookup(at, size) + skip
    if mode == "wrap":
        return at % size + skip
    if before >= size or after >= size:
        return reflected(ex.index_value(at), size) + skip
    from_end = fn.absolute(fn.absolute(ex.index_value(at)) - (size - 1))
    return ex.lookup(-from_end + (size - 1), size) + skip


def reflected(at: Expr, size: Dim, repeat_edge: bool = False) -> Index:
    """Any whole number, mirrored at the ends of an axis until it is inside."""
    if same(size, 1):
        return Index.of(0)
    period = ex.apply("max", 2 * size - (0 if repeat_edge else 2), 1)
    at = ex.select(at < 0, -at - int(repeat_edge), at)
    at -= at / period * period
    return ex.lookup(ex.select(at < size, at, period - int(repeat_edge) - at), size)


@op("CenterCropPad", word="pad")
def center_crop_pad(call: Call, x: Tensor, sizes: Tensor) -> Tensor:
    chosen, wanted = distinct_axes(call.attribute("axes", range(x.rank)), x.rank), call.dims(sizes)
    if len(wanted) != len(chosen):
        raise InputError(f"the shape {show(wanted)} does not suit {len(chosen)} axes")
    shape = list(x.shape)
    before: list[Dim] = [0] * x.rank
    for axis, size in zip(chosen, wanted, strict=True):
        extra, shape[axis] = size - shape[axis], size
        before[axis] = extra // 2 if extra >= 0 else -(-extra // 2)
    return _shifted(x, shape, before, 0)
