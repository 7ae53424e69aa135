"""From a tensor's shape to the shape of its 2D texture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from texelrt.sizes.size import Dim, ceil_div, ceil_sqrt, product, same

# Texels always lie in row-major order. This says what one row of the texture is: a run of the last
# axis, a step of the first axis (two, if packed), or the edge of a square.
Rows: TypeAlias = Literal["last", "first", "square"]


@dataclass(frozen=True)
class Edges:
    """Limits on a texture, in texels."""

    longest: int
    narrow: int | None = None  # the longest that one may be if its other edge is 1

    def is_narrow(self, rows: Dim, columns: Dim) -> bool:
        return self.narrow is not None and (
            (rows > self.narrow and columns == 1) or (columns > self.narrow and rows == 1)
        )


def in_texels(shape: Sequence[Dim], packed: bool) -> tuple[Dim, ...]:
    """A packed texel holds a 2x2 block of the last two axes."""
    return (*shape[:-2], *(ceil_div(dim, 2) for dim in shape[-2:])) if packed else tuple(shape)


def kept_axes(shape: Sequence[Dim], packed: bool) -> list[int]:
    """Axes that are always 1 are left out, except those of a matrix or of a packed block.

    What follows takes a shape of only these, so a size that just happens to be 1 changes nothing.
    """
    first = len(shape) - 2 if packed or len(shape) == 2 else len(shape)
    return [axis for axis, dim in enumerate(shape) if axis >= first or not same(dim, 1)]


def choose_rows(shape: Sequence[Dim], packed: bool, edges: Edges) -> Rows:
    """Under guards, where the shape is symbolic."""
    rank = len(shape)
    candidates: list[Rows] = ["last"] if rank < 3 else ["last", "first"] if rank < 5 else []
    for rows in candidates:
        height, width = grid(shape, packed, rows)
        if height <= edges.longest and width <= edges.longest:
            return "square" if edges.is_narrow(height, width) else rows
    return "square"


def grid(shape: Sequence[Dim], packed: bool, rows: Rows) -> tuple[Dim, Dim]:
    """The texture's height and width."""
    texels = in_texels(shape, packed)
    if rows == "last":
        return product(texels[:-1]), product(texels[-1:])
    if rows == "first":
        return ceil_div(texels[0], 1 + packed), product(texels[1:]) * (1 + packed)
    height = ceil_sqrt(product(texels))
    return height, ceil_div(product(texels), height)
