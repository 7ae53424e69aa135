"""Computes, once for a session, the maps that depend only on constants."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from texelrt.primitives.evaluate import evaluate
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Known, Map, Tensor
from texelrt.primitives.types import Array
from texelrt.primitives.walk import Description, ancestors, nodes, reads
from texelrt.sizes.index import Division, Index, Var
from texelrt.sizes.size import Dim, Size, hint, product

_SMALL_BYTES = 16384
_SMALL_ELEMENTS = 4096


def array_key(array: Array) -> Hashable:
    """Equal for the same constant in two plans. Whoever keeps the key must keep the array."""
    if array.nbytes <= _SMALL_BYTES and array.dtype != object:
        return array.dtype, array.shape, array.tobytes()
    return array.dtype, array.shape, array.strides, array.__array_interface__["data"][0]


def foldable(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those of the ordered `tensors` that are constant and no larger than their sources."""
    largest: dict[Tensor, int] = {}
    for tensor in tensors:
        source = tensor.source
        if tensor.array is not None:
            largest[tensor] = tensor.array.size
        elif isinstance(source, Map) and not source.decodes:
            sources = reads(source.exprs)
            if all(other in largest for other in sources):
                size = max([_SMALL_ELEMENTS, *(largest[other] for other in sources)])
                if all(
                    isinstance(work, int) and work <= 2 * size for work in _sizes(tensor, source)
                ):
                    largest[tensor] = size
    return {tensor for tensor in largest if tensor.array is None}


def _sizes(tensor: Tensor, source: Map) -> Iterable[Dim]:
    """The number of values that the map computes, and every run-time size that it mentions."""
    exprs = nodes(source.exprs)
    yield tensor.size * max(hint(product(v.extent for v in expr.binds)) for expr in exprs)
    for expr in exprs:
        dims = [variable.extent for variable in expr.binds]
        dims += [dim for index in expr.indices for dim in _dims(index)]
        yield from (dim for dim in dims if isinstance(dim, Size))


def _dims(index: Index) -> Iterable[Dim]:
    yield index.constant
    for atom, factor in index.terms.items():
        yield from (factor, atom.extent)
        if isinstance(atom, Division):
            yield from (atom.bottom, *_dims(atom.top))


@dataclass(frozen=True)
class _Key:
    parts: tuple[Hashable, ...]
    leaves: list[Array] = field(compare=False)  # kept, since the parts hold their addresses


class ConstantFolder:
    def __init__(self) -> None:
        # An entry lasts while a plan or a device has its array.
        self._folded: WeakValueDictionary[_Key, Array] = WeakValueDictionary()

    def fold(self, tensor: Tensor) -> None:
        """Makes a foldable tensor a constant: the same array in every plan."""
        steps = ancestors([tensor])
        arrays = {step: step.array for step in steps if step.array is not None}
        key = _Key((_recipe(steps), *map(array_key, arrays.values())), list(arrays.values()))
        if (folded := self._folded.get(key)) is None:
            for step in steps:
                if isinstance(step.source, Map):
                    arrays[step] = evaluate(step.source, arrays.__getitem__)
            folded = self._folded[key] = arrays[tensor].astype(tensor.dtype)
        tensor.source = Known(folded)


def _recipe(steps: list[Tensor]) -> bytes:
    text = Description()
    for step in steps:
        parts: tuple[Var | Expr, ...] = (
            (*step.source.variables, step.source.value) if isinstance(step.source, Map) else ()
        )
        text.lines.append(str([text.name(step), *map(text.name, parts)]))
    return hashlib.sha256("\n".join(text.lines).encode()).digest()
