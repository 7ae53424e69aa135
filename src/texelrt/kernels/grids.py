"""From a tensor's shape to the shape of its 2D texture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from texelrt.sizes.size import Dim, ceil_div, ceil_sqrt, product, same


@dataclass(frozen=True)
class Edges:
    """Limits on a texture, in texels."""

    longest: int
    narrow: int | None = None  # the longest that one may be if its other edge is 1

    def admit(self, rows: Dim, columns: Dim) -> bool:
        if rows > self.longest or columns > self.longest:
            return False
        if self.narrow is None:
            return True
        return not ((rows > self.narrow and columns == 1) or (columns > self.narrow and rows == 1))


def in_texels(shape: Sequence[Dim], packed: bool) -> tuple[Dim, ...]:
    """A packed texel holds a 2x2 block of the last two axes."""
    return (*shape[:-2], *(ceil_div(dim, 2) for dim in shape[-2:])) if packed else tuple(shape)


def choose_split(shape: Sequence[Dim], packed: bool, edges: Edges) -> int | None:
    """How many leading axes make the rows, while the rest make the columns. None is a square."""
    blocks = len(shape) - 2 if packed else len(shape)
    axes = [
        axis
        for axis, dim in enumerate(shape)
        if len(shape) == 2 or axis >= blocks or not same(dim, 1)
    ]
    if len(axes) > 4:
        return None
    splits = [axes[-1], axes[0] + 1] if len(axes) > 1 else [0]
    return next((split for split in splits if edges.admit(*grid(shape, packed, split))), None)


def grid(shape: Sequence[Dim], packed: bool, split: int | None) -> tuple[Dim, Dim]:
    """The texture's rows and columns."""
    texels = in_texels(shape, packed)
    if split is not None:
        return product(texels[:split]), product(texels[split:])
    rows = ceil_sqrt(product(texels))
    return rows, ceil_div(product(texels), rows)
