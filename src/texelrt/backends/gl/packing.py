"""Moves elements between NumPy's order and a texture's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from texelrt.backends.buffers import write_array
from texelrt.kernels.texels import Texels
from texelrt.primitives.types import Array, DType
from texelrt.sizes.size import hint


def grid_of(storage: Texels, shape: Sequence[int]) -> tuple[int, int]:
    width, height = storage.grid(shape)
    return hint(width), hint(height)


def pack(array: Array, storage: Texels) -> Array:
    """The texture's bytes, row by row."""
    (width, height), lanes = grid_of(storage, array.shape), 4 if storage.packed else 1
    elements = np.zeros((height, width * lanes), storage.dtype)
    with np.errstate(over="ignore"):
        for in_array, in_texture in _matching_views(array, elements, storage):
            np.copyto(in_texture, in_array, casting="unsafe")
    if storage.bits >= 8 or not storage.packed:
        return elements.view(np.uint8)
    narrow = np.empty((height, width * storage.texel_bytes), np.uint8)
    write_array(narrow.reshape(-1), elements, storage.dtype)
    return narrow


def unpack(rows: Array, storage: Texels, shape: Sequence[int], dtype: DType) -> Array:
    """The inverse of `pack`, for what a kernel can write."""
    array = np.empty(shape, dtype)
    with np.errstate(over="ignore"):
        for in_array, in_texture in _matching_views(array, rows.view(storage.dtype), storage):
            np.copyto(in_array, in_texture, casting="unsafe")
    return array


def _matching_views(array: Array, elements: Array, storage: Texels) -> list[tuple[Array, Array]]:
    """Pairs of views that hold the same elements. They leave out the padding."""
    texels = tuple(map(hint, storage.texels(array.shape)))
    ones = [axis for axis in range(array.ndim) if axis not in storage.axes]
    stored = np.squeeze(array.transpose(*ones, *storage.axes), tuple(range(len(ones))))
    if not storage.packed:
        return [(stored, np.ndarray(texels, elements.dtype, elements))]
    stored = np.atleast_2d(stored)
    blocks = np.ndarray((*(1, 1)[len(texels) :], *texels, 2, 2), elements.dtype, elements)
    pairs = []
    for row, column in np.ndindex(2, 2):
        part = stored[..., row::2, column::2]
        pairs.append((part, blocks[..., : part.shape[-2], : part.shape[-1], row, column]))
    return pairs
