"""Finds the values of small tensors on the host, which is how shape arithmetic is resolved."""

from __future__ import annotations

import numpy as np

from texelrt.primitives.evaluate import evaluate
from texelrt.primitives.tensor import Fed, Known, Map, Tensor
from texelrt.primitives.types import Array
from texelrt.primitives.walk import nodes, reads
from texelrt.sizes.size import Size, fits, hint, product

_MOST_ELEMENTS = 4096


def contents(root: Tensor, from_feeds: bool) -> Array | None:
    """Its elements, which may be sizes; or None if only the device can know them."""
    steps = _steps(root, from_feeds)
    if steps is None:
        return None
    fed: set[Tensor] = set()
    values: dict[Tensor, Array] = {}
    for tensor in steps:
        source = tensor.source
        if isinstance(source, Map):
            array = evaluate(source, values.__getitem__)
            values[tensor] = array if array.dtype == object else array.astype(tensor.dtype)
            if not fed.isdisjoint(reads(source.exprs)):
                fed.add(tensor)
            elif array.dtype != object or _suits_shaders(array, tensor):
                definition = source if array.dtype == object else None
                tensor.source = Known(values[tensor], definition)  # the next search stops here
        elif isinstance(source, Fed) and source.contents:
            values[tensor] = source.contents()
            fed.add(tensor)
        elif isinstance(source, Known):
            values[tensor] = source.array
    return np.zeros([int(dim) for dim in root.shape], root.dtype) if root.empty else values[root]


def _suits_shaders(sizes: Array, tensor: Tensor) -> bool:
    """A shader cannot read a formula, or a size beyond 32 bits. It computes those itself."""
    return tensor.type != "f32" and all(fits(x) for x in sizes.flat if isinstance(x, Size))


def _steps(root: Tensor, from_feeds: bool) -> list[Tensor] | None:
    found, waiting = {root}, [root]
    while waiting:
        tensor = waiting.pop()
        source = tensor.source
        if isinstance(source, Known) or (
            isinstance(source, Fed) and source.contents and from_feeds
        ):
            continue
        if not isinstance(source, Map) or _work(tensor, source) > _MOST_ELEMENTS:
            return None
        new = set(reads(source.exprs)) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda tensor: tensor.serial)


def _work(tensor: Tensor, source: Map) -> int:
    loops = (variable.extent for expr in nodes(source.exprs) for variable in expr.binds)
    return hint(tensor.size * product(loops))
