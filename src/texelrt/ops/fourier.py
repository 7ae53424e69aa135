"""Fourier transforms, as products with a table of rotations."""

from __future__ import annotations

import math

from texelrt.errors import InputError, UnsupportedError
from texelrt.ops.checks import (
    check_shape,
    of_rank,
    single,
)
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import axis_of, replaced, resized, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, contraction, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, hint

_DIRECT = 1024  # a longer transform is split into shorter ones
_LONGEST_PRIME = 46340  # the product of two indices must fit in 32 bits


def _turn(top: Index, bottom: Dim) -> tuple[Expr, Expr]:
    """The cosine and sine of `top / bottom` turns. Whole quarters are exact."""
    quarter = ex.index_value((8 * top + bottom) // (2 * bottom))
    angle = (ex.index_value(4 * top) - quarter * bottom).cast("f32") / bottom * (math.pi / 2)
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(11, -1, -1)]
    cos = fn.polynomial(angle * angle, series[1::2])
    sin = fn.polynomial(angle * angle, series[::2]) * angle
    odd, back = (quarter & 1).ne(0), (quarter & 2).ne(0)
    cos, sin = ex.select(odd, -sin, cos), ex.select(odd, cos, sin)
    return ex.select(back, -cos, cos), ex.select(back, -sin, sin)


def _rotations(length: Dim, inverse: bool) -> Tensor:
    """For each power of the root of unity, the 2 by 2 matrix that multiplies by it."""

    def element(power: Index, row: Index, column: Index) -> Expr:
        cos, sin = _turn(power, length)
        sin = sin if inverse else -sin
        return ex.select(ex.equal(row, column), cos, ex.select(ex.less(row, 1), -sin, sin))

    return tensor([length, 2, 2], FLOAT32, element)


def _transform(x: Tensor, axis: int, length: Dim, bins: Dim, inverse: bool) -> Tensor:
    """The first `bins` unscaled sums along an axis, which is cut or padded to `length`."""
    if length > _DIRECT:
        length = int(length)
        if length >= 2**27:
            raise UnsupportedError(f"a transform of length {length} has no GPU form")
        factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if factor > 1:
            return _in_two_steps(x, axis, factor, length // factor, bins, inverse)
        if length > _LONGEST_PRIME:
            raise UnsupportedError(f"a length with the prime factor {length} has no GPU form")
    table = _rotations(length, inverse)

    def factors(at: tuple[Index, ...], summed: tuple[Index, ...]) -> tuple[Expr, Expr]:
        sample, part = summed
        product = ex.index_value(sample) * at[axis]
        power = ex.lookup(product - product / length * length, length)
        return x[replaced((*at[:-1], part), axis, sample)], table[power, at[-1], part]

    shape = (*resized(x.shape, axis, bins)[:-1], 2)
    return contraction(shape, FLOAT32, [min(x.shape[axis], length), x.shape[-1]], factors)


def _in_two_steps(
    x: Tensor, axis: int, rows: int, columns: int, bins: Dim, inverse: bool
) -> Tensor:
    """Cooley and Tukey's split: transform the columns of a matrix, rotate, then its rows."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    matrix = tensor(
        (*before, rows, columns, *after),
        FLOAT32,
        lambda *at: compose.padded(
            x, [*at[:axis], at[axis] * columns + at[axis + 1], *at[axis + 2 :]]
        ),
    )
    first, table = (
        _transform(matrix, axis, rows, rows, inverse),
        _rotations(rows * columns, inverse),
    )

    def rotated(*at: Index) -> Expr:
        power = ex.lookup(ex.index_value(at[axis]) * at[axis + 1], rows * columns)
        real, imaginary = (first[[*at[:-1], part]] * table[power, at[-1], part] for part in (0, 1))
        return real + imaginary

    second = _transform(tensor(first.shape, FLOAT32, rotated), axis + 1, columns, columns, inverse)
    return tensor(
        (*before, bins, *after[:-1], 2),
        FLOAT32,
        lambda *at: second[[*at[:axis], at[axis] % rows, at[axis] // rows, *at[axis + 1 :]]],
    )


def _size(call: Call, x: Tensor, what: str) -> Dim:
    return call.dims(single(x, what))[0]


def _check_signal(x: Tensor) -> None:
    if x.rank < 2 or not 1 <= x.shape[-1] <= 2:
        raise InputError(f"a signal's last axis has 1 or 2 parts, but its shape is {show(x.shape)}")


@op("DFT")
def dft(
    call: Call, x: Tensor, dft_length: Tensor | None = None, given_axis: Tensor | None = None
) -> Tensor:
    _check_signal(x)
    axis = call.attribute("axis", 1 if call.opset < 20 else -2)
    axis = axis_of(axis if given_axis is None else int(_size(call, given_axis, "axis")), x.rank)
    inverse, one_sided = bool(call.attribute("inverse", 0)), call.attribute("onesided", 0)
    length = 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis]
    length = length if dft_length is None else _size(call, dft_length, "dft_length")
    if axis == x.rank - 1 or length < 1:
        raise InputError(
            f"axis {axis} of {show(x.shape)} has no transform of length {hint(length)}"
        )
    if not inverse:
        bins = length // 2 + 1 if one_sided else length
        return compose.retyped(_transform(x, axis, length, bins, False), x.dtype)
    y = _transform(_doubled(x, axis, length) if one_sided else x, axis, length, length, True)
    shape = (*y.shape[:-1], 1 if one_sided else 2)
    return tensor(shape, x.dtype, lambda *at: y[at] / length)


def _doubled(x: Tensor, axis: int, length: Dim) -> Tensor:
    """Half a spectrum, with each bin counted again for its missing mirror image."""

    def element(*at: Index) -> Expr:
        mirrored = ex.less(0, at[axis]) & ex.less(2 * at[axis], length)
        return x[at] * ex.select(mirrored, 2.0, 1.0)

    return tensor(resized(x.shape, axis, min(x.shape[axis], length // 2 + 1)), FLOAT32, element)


@op("STFT")
def stft(
    call: Call,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
) -> Tensor:
    x = compose.reshape(x, (*x.shape, 1)) if x.rank == 2 else x  # as PyTorch exports it
    of_rank(x, "the signal", 3)
    _check_signal(x)
    step, length = _size(call, frame_step, "frame_step"), window.size if window else x.shape[1]
    length = length if frame_length is None else _size(call, frame_length, "frame_length")
    check_shape(window, [length], "the window")
    if step < 1 or not 1 <= length <= x.shape[1]:
        raise InputError(
            f"frames of {hint(length)} in steps of {hint(step)} do not suit {show(x.shape)}"
        )

    def sample(batch: Index, frame: Index, at: Index, part: Index) -> Expr:
        return x[batch, frame * step + at, part] * (window[at] if window else 1.0)

    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2])
    bins = length // 2 + 1 if call.attribute("onesided", 1) else length
    return compose.retyped(
        _transform(tensor(shape, FLOAT32, sample), 2, length, bins, False), x.dtype
    )
