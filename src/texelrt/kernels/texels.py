"""The accessor for a tensor in a 2D texture.

Texels are unsigned integers that hold the elements' bits. Every device can render to those, and
none rounds them or changes a NaN.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from texelrt.kernels import grids, scalars
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.halves import to_halves
from texelrt.kernels.scalars import Scalar
from texelrt.kernels.storage import Position, decode
from texelrt.primitives import types
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import DType
from texelrt.shader.ir import Value
from texelrt.sizes.index import Division, Index, flatten
from texelrt.sizes.size import Dim, product


@dataclass(frozen=True)
class Texels:
    """It holds no size, so that one plan can read what another wrote, at any shape."""

    dtype: DType
    axes: tuple[int, ...]  # outermost first; those left out are always 1
    packed: bool  # whether a texel holds 2x2 elements of the last two axes, row by row
    rows: grids.Rows

    def __repr__(self) -> str:
        return f"Texels({self.dtype.type.__name__}, {self.axes}, {self.packed}, {self.rows})"

    @property
    def bits(self) -> int:
        return types.bits(self.dtype)

    @property
    def texel_bytes(self) -> int:
        return max(1, self.bits * (4 if self.packed else 1) // 8)

    def texels(self, shape: Sequence[Dim]) -> tuple[Dim, ...]:
        """How many texels lie along each of `axes`."""
        return grids.in_texels([shape[axis] for axis in self.axes], self.packed)

    def grid(self, shape: Sequence[Dim]) -> tuple[Dim, Dim]:
        """The texture's width and height."""
        height, width = grids.grid([shape[axis] for axis in self.axes], self.packed, self.rows)
        return width, height

    def bytes(self, tensor: Tensor) -> Dim:
        return product(self.texels(tensor.shape)) * self.texel_bytes

    def load(
        self,
        context: ShaderContext,
        tensor: Tensor,
        lanes: Sequence[Position],
        masks: Sequence[Value],
    ) -> list[Scalar]:
        b, positions = context.b, list(map(tuple, lanes))
        places = {position: self._place(position) for position in dict.fromkeys(positions)}
        wanted: dict[tuple[Index, ...], dict[Value, None]] = {}
        for position, mask in zip(positions, masks, strict=True):
            wanted.setdefault(places[position][0], {})[mask] = None
        texels = {}
        for block, readers in wanted.items():
            mask = _any(readers)
            inside = [b.select(mask, at, 0) for at in self._coordinates(context, tensor, block)]
            texels[block] = b.fetch(context.texture(tensor), *inside)
        values = {
            position: self._element(context, tensor, texels[block], within)
            for position, (block, within) in places.items()
        }
        return [values[position] for position in positions]

    def _place(self, position: Position) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
        """An element's texel along each axis, and its row and column in that texel."""
        indices = [position[axis] for axis in self.axes]
        if not self.packed:
            return tuple(indices), ()
        outer, inner = indices[:-2], indices[-2:]
        return (*outer, *(at // 2 for at in inner)), tuple(at % 2 for at in inner)

    def _coordinates(
        self, context: ShaderContext, tensor: Tensor, block: Sequence[Index]
    ) -> tuple[Value, Value]:
        texels = self.texels(tensor.shape)
        if self.rows == "last":
            return context.index(sum(block[-1:])), context.index(flatten(block[:-1], texels[:-1]))
        if self.rows == "first":
            y, side = block[0] // (1 + self.packed), block[0] % (1 + self.packed)
            return context.index(flatten([side, *block[1:]], texels)), context.index(y)
        width, place = self.grid(tensor.shape)[0], flatten(block, texels)
        x, y = place % width, place // width
        if len(block) < 2 or not isinstance(y.atom, Division) or texels[-1] > width:
            return context.index(x), context.index(y)
        # A row of the tensor wraps at most once, so a loop along it need not divide.
        b, edge = context.b, context.size(width)
        start = context.index(flatten(block[:-1], texels[:-1]) * texels[-1])
        column = start - start // edge * edge + context.index(block[-1])
        fits = column < edge
        return b.select(fits, column, column - edge), start // edge + b.select(fits, 0, 1)

    def _element(
        self, context: ShaderContext, tensor: Tensor, texel: Value, within: Sequence[Index]
    ) -> Scalar:
        b = context.b

        def choose(lane: int, rest: Sequence[Index]) -> Scalar:
            if not rest:
                first, shift = divmod(lane * self.bits, 32)
                words = [texel[first + at] for at in range(max(1, self.bits // 32))]
                return decode(words, b.const(shift, "u32"), self.dtype, tensor.type)
            even = context.index(rest[0]).eq(0)
            return scalars.select(even, choose(2 * lane, rest[1:]), choose(2 * lane + 1, rest[1:]))

        return choose(0, within)

    def store(
        self,
        context: ShaderContext,
        tensor: Tensor,
        lanes: Sequence[Position],
        values: Sequence[Scalar],
    ) -> None:
        """A fragment writes only its own texel, so the lanes must be that texel's, in order."""
        b, zero = context.b, context.b.const(0, "u32")
        if self.dtype == types.FLOAT16:
            words = to_halves(context, values)
        else:
            words = [word for value in values for word in scalars.to_words(value)]
        if self.dtype == types.BOOL:
            words = [reduce(Value.__or__, [word << 8 * at for at, word in enumerate(words)])]
        texel = b.vector([*words, zero, zero, zero][:4])
        b.effect("output", "void", (texel,), context.texture(tensor, writable=True))


def _any(masks: Iterable[Value]) -> Value:
    """Leaves out each mask that implies another, as most of those in a window do."""
    distinct = {_conditions(mask): mask for mask in masks}
    needed = [mask for mine, mask in distinct.items() if not any(x < mine for x in distinct)]
    return reduce(Value.__or__, needed)


def _conditions(mask: Value) -> frozenset[Value]:
    if mask.op == "and":
        return _conditions(mask.args[0]) | _conditions(mask.args[1])
    return frozenset() if mask.op == "const" and mask.data else frozenset([mask])
