"""Accessors: kernels load and store by logical index, and a tensor's storage finds the place.

An accessor is handed all the lanes of an invocation at once. Lanes whose addresses differ by a
small literal share one wide access, so no kernel has a separate four-wide path.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol, TypeAlias

import ml_dtypes
import numpy as np

from texelrt.kernels import scalars
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.halves import to_halves
from texelrt.kernels.kernel import axes_in_memory
from texelrt.kernels.scalars import Scalar
from texelrt.primitives import types
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import Array, DType
from texelrt.shader.ir import Value
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div, constant_term, exact_quotient

Position: TypeAlias = Sequence[Index]


class Storage(Protocol):
    """Its `repr` must show everything that changes the code that it makes."""

    def load(
        self,
        context: ShaderContext,
        tensor: Tensor,
        lanes: Sequence[Position],
        masks: Sequence[Value],
    ) -> list[Scalar]:
        """A lane whose mask is false may be out of range, and may get any value."""

    def store(
        self,
        context: ShaderContext,
        tensor: Tensor,
        lanes: Sequence[Position],
        values: Sequence[Scalar],
    ) -> None: ...

    def bytes(self, tensor: Tensor) -> Dim: ...


@dataclass(frozen=True)
class Linear:
    """A buffer of words, padded to 16 bytes. Kernels write only whole words."""

    dtype: DType

    def __repr__(self) -> str:
        return f"Linear({self.dtype.type.__name__})"

    @property
    def bits(self) -> int:
        return types.bits(self.dtype)

    def bytes(self, tensor: Tensor) -> Dim:
        return ceil_div(tensor.size, 128 // self.bits) * 16

    def arranged(self, array: Array) -> Array:
        """A constant whose axes are in memory order, as the view whose row-major order is ours."""
        return array

    def _moved(self, tensor: Tensor, start: Index, count: int) -> Index:
        """Where an aligned run lies, from where it would in row-major order."""
        return start

    def load(
        self,
        context: ShaderContext,
        tensor: Tensor,
        lanes: Sequence[Position],
        masks: Sequence[Value],
    ) -> list[Scalar]:
        values: dict[int, Scalar] = {}
        for start, count, members in self._runs(tensor, lanes, whole=False):
            mask = reduce(Value.__or__, [masks[lane] for lane, _ in members])
            start = self._moved(tensor, start, count)
            if count * self.bits < 32:
                value = self._load_alone(context, tensor, start, mask)
                values.update((lane, value) for lane, _ in members)
                continue
            words = count * self.bits // 32
            index = context.b.select(mask, _quotient(context, start, count), 0)
            vector = context.b.load(context.buffer(tensor), index, words)
            for lane, offset in members:
                first, shift = divmod(offset * self.bits, 32)
                parts = [vector[first + i] for i in range(max(1, self.bits // 32))]
                values[lane] = decode(parts, context.b.const(shift, "u32"), self.dtype, tensor.type)
        return [values[lane] for lane in range(len(lanes))]

    def _load_alone(
        self, context: ShaderContext, tensor: Tensor, start: Index, mask: Value
    ) -> Scalar:
        """An element whose place in its word is known only to the shader."""
        at, per_word = context.b.select(mask, context.index(start), 0), 32 // self.bits
        word = context.b.load(context.buffer(tensor), at // per_word)
        return decode([word], (at % per_word * self.bits).bitcast("u32"), self.dtype, tensor.type)

    def store(
        self,
        context: ShaderContext,
        tensor: Tensor,
        lanes: Sequence[Position],
        values: Sequence[Scalar],
    ) -> None:
        b = context.b
        for start, count, members in self._runs(tensor, lanes, whole=True):
            assert count * self.bits >= 32, "a kernel that writes halves must write aligned pairs"
            by_offset = {offset: values[lane] for lane, offset in members}
            ordered = [by_offset[offset] for offset in range(count)]
            if self.bits == 16:
                words = to_halves(context, ordered)
            else:
                words = [word for value in ordered for word in scalars.to_words(value)]
            buffer = context.buffer(tensor, writable=True)
            b.store(buffer, _quotient(context, start, count), b.vector(words))

    def _runs(
        self, tensor: Tensor, lanes: Sequence[Position], whole: bool
    ) -> list[tuple[Index, int, list[tuple[int, int]]]]:
        """Groups lanes into aligned runs: the start, the length, and each lane with its offset."""
        groups: dict[Index, list[tuple[int, int]]] = {}
        for lane, (base, offset) in enumerate(_addresses(tensor, lanes)):
            groups.setdefault(base, []).append((lane, offset))
        runs = []
        for base, members in groups.items():
            count = self._run_length(base, {offset for _, offset in members}, whole)
            by_run: dict[int, list[tuple[int, int]]] = {}
            for lane, offset in members:
                by_run.setdefault(offset // count, []).append((lane, offset % count))
            runs += [(base + run * count, count, inside) for run, inside in by_run.items()]
        return runs

    def _run_length(self, base: Index, offsets: set[int], whole: bool) -> int:
        for bits in (128, 64, 32):
            count = bits // self.bits
            if count > 1 and base.is_multiple(count):
                used = len(offsets) / (count * len({offset // count for offset in offsets}))
                if used == 1 or (not whole and (used > 0.5 or bits == 32)):
                    return count
        return 1


@dataclass(frozen=True, repr=False)
class Paired(Linear):
    """A constant of halves whose lines take turns in pairs, 32 values at a time.

    A quad of `straight.py` reads that much of a line, and its neighbour reads the next line. So
    together they read a whole line of the cache, which makes a product a tenth faster.
    """

    def __repr__(self) -> str:
        return "Paired"

    @staticmethod
    def suits(shape: Sequence[int]) -> bool:
        """The shape is in memory order."""
        return len(shape) > 1 and shape[0] % 2 == 0 and shape[-1] % 32 == 0

    def arranged(self, array: Array) -> Array:
        lines, *middle, last = array.shape
        return np.moveaxis(array.reshape(lines // 2, 2, *middle, last // 32, 32), 1, -2)

    def _moved(self, tensor: Tensor, start: Index, count: int) -> Index:
        length = tensor.size // tensor.shape[axes_in_memory(tensor)[0]] // count
        run, turn = start // count, 32 // count
        line, place = run // length, run % length
        return (
            line // 2 * 2 * length + (place // turn * 2 + line % 2) * turn + place % turn
        ) * count


def _addresses(tensor: Tensor, lanes: Sequence[Position]) -> Iterator[tuple[Index, int]]:
    """Each lane's address, as a literal and the rest. Lanes share the work of simplifying."""
    strides: dict[int, Dim] = {}
    stride: Dim = 1
    for axis in reversed(axes_in_memory(tensor)):
        strides[axis], stride = stride, stride * tensor.shape[axis]
    terms: dict[tuple[int, Index], Index] = {}
    sums: dict[tuple[Index, ...], Index] = {}
    for position in lanes:
        moving = tuple(Index(index.terms) for index in position)
        if moving not in sums:
            for axis, index in enumerate(moving):
                if (axis, index) not in terms:
                    terms[axis, index] = index.without_remainders() * strides[axis]
            sums[moving] = sum((terms[key] for key in enumerate(moving)), Index({}))
        total = sums[moving]
        rest = sum(
            (at.constant * strides[axis] for axis, at in enumerate(position)), total.constant
        )
        yield Index(total.terms, rest - constant_term(rest)), constant_term(rest)


def _quotient(context: ShaderContext, start: Index, count: int) -> Value:
    """`start / count`, which is whole, if only under a guard."""
    if all(
        exact_quotient(dim, count) is not None for dim in (*start.terms.values(), start.constant)
    ):
        return context.index(start // count)
    return context.index(start) // count


def decode(words: Sequence[Value], shift: Value, dtype: DType, type: types.Type) -> Scalar:
    """The element of `dtype` that starts at bit `shift` of the first word."""
    bits, word = types.bits(dtype), words[0]
    b = word.builder
    if bits >= 32:
        return scalars.from_words(words, type)
    if dtype == types.FLOAT16:
        halves = b.unpack_half(word)
        return b.select(shift.eq(0), halves[0], halves[1])
    if type == "f32" and bits < 16:
        return _small_float(word >> shift & (2**bits - 1), dtype)
    if type == "f32":
        return (word >> shift << 16).bitcast("f32")
    if type == "i32":
        return (word << (b.const(32 - bits, "u32") - shift)).bitcast("i32") >> (32 - bits)
    return scalars.from_words([word >> shift & (2**bits - 1)], type)


def _small_float(code: Value, dtype: DType) -> Value:
    """A float of 8 bits or fewer. The formats differ in which few codes are not numbers."""
    b, limits, bits = code.builder, ml_dtypes.finfo(dtype), types.bits(dtype)
    if not limits.nmant:  # only an exponent, whose least value is a subnormal f32
        word = b.select(code.eq(0), 2**22, code << 23)
    else:
        size = code & (2 ** (bits - 1) - 1)
        normal = (size << (23 - limits.nmant)) + ((126 + limits.minexp) << 23)
        subnormal = (size.cast("f32") * float(limits.smallest_subnormal)).bitcast("u32")
        word = b.select(size < 2**limits.nmant, subnormal, normal) | code >> (bits - 1) << 31
    values = np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32)
    for special in np.flatnonzero(~np.isfinite(values)).tolist():
        word = b.select(code.eq(special), int(values.view(np.uint32)[special]), word)
    return word.bitcast("f32")
