"""Finds the shapes and types of a node's results, by lowering it and keeping nothing else."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from texelrt.errors import InputError, TexelError, UnsupportedError
from texelrt.graph.model import Node
from texelrt.primitives import tensor as primitive
from texelrt.primitives.loops import Body, loop
from texelrt.primitives.types import INT32, INT64, Array, DType
from texelrt.runtime.contents import contents
from texelrt.runtime.lowering import Lowerer
from texelrt.sizes.size import Dim, hint, same
from texelrt.tensors.operators import attribute_key

_SOME_COUNT = 5040  # large, so that a few of them can be taken, and with many divisors
_FEW = 64  # elements, in a tensor whose values may decide a shape


class Unknown(int):
    """A size that the values of a tensor decide. As an int, it is only an example."""

    def __repr__(self) -> str:
        return f"?{int(self)}"


@dataclass(frozen=True, eq=False)
class Kind:
    """What is known of a value while tracing."""

    dims: tuple[Dim, ...]
    dtype: DType
    values: Array | None = None  # of a constant, or of shape arithmetic

    def key(self) -> Hashable:
        """Sizes go as text, since comparing two would record a guard."""
        if self.values is None or self.values.size > _FEW:
            return repr(self.dims), self.dtype
        return repr(self.dims), self.dtype, repr(self.values.tolist())

    def stand_in(self, scale: int = 1) -> primitive.Tensor:
        """With each unknown size `scale` times its example."""

        def known(sizes: Any) -> list[Dim]:
            return [int(x) * scale if isinstance(x, Unknown) else x for x in sizes]

        values = self.values
        if values is not None and values.dtype == object:
            return primitive.sizes(
                np.array(known(values.flat), object).reshape(values.shape).tolist(), self.dtype
            )
        source = primitive.Fed("") if values is None else primitive.Known(values)
        return primitive.Tensor(known(self.dims), self.dtype, source)

    def has_unknowns(self) -> bool:
        sizes = self.values.flat if self.values is not None and self.values.dtype == object else ()
        return any(isinstance(size, Unknown) for size in (*self.dims, *sizes))


class Shapes(Lowerer):
    """The layers of a model repeat, so each answer is kept."""

    def __init__(self) -> None:
        super().__init__()
        self._scale, self._counted = 1, False
        self._answers: dict[Hashable, list[Kind]] = {}

    def of(self, node: Node, inputs: Sequence[Kind | None]) -> list[Kind]:
        attributes = map(attribute_key, node.attributes.items())
        kinds = (kind.key() if kind else None for kind in inputs)
        key = node.domain, node.op_type, len(node.outputs), *attributes, *kinds
        if key not in self._answers:
            self._answers[key] = self._find_out(node, inputs)
        return self._answers[key]

    def _find_out(self, node: Node, inputs: Sequence[Kind | None]) -> list[Kind]:
        """The sizes that change when the unknown ones do are unknown too."""
        self._counted = False
        found = self._lowered(node, inputs, 1)
        if not self._counted and not any(kind and kind.has_unknowns() for kind in inputs):
            return found
        for scale in (0, 2):
            with contextlib.suppress(TexelError):
                return list(map(_differences, found, self._lowered(node, inputs, scale)))
        return [Kind(tuple(_unless_same(x, -1) for x in kind.dims), kind.dtype) for kind in found]

    def _lowered(self, node: Node, inputs: Sequence[Kind | None], scale: int) -> list[Kind]:
        self._scale = scale
        try:
            outputs = self.lower(node, [kind.stand_in(scale) if kind else None for kind in inputs])
        except UnsupportedError as error:
            raise UnsupportedError(
                f"texelrt.jit cannot trace this {node.op_type}: {error}; call it outside"
            ) from None
        return [_kind(tensor) for tensor in outputs[: len(node.outputs)] if tensor is not None]

    def contents(self, tensor: primitive.Tensor, from_data: bool) -> Array:
        if from_data:
            self._counted = True
            return np.array([_SOME_COUNT * self._scale])
        values = contents(tensor, from_feeds=False)
        if values is None:
            raise InputError(
                "its shape depends on the values of a tensor, which cannot be read while "
                "texelrt.jit traces; give it Python ints, or sizes from a tensor's shape"
            )
        return values

    def repeat(
        self, turns: Dim, first: primitive.Tensor, row_size: Dim, body: Body
    ) -> primitive.Tensor:
        return loop(turns, first, body).rows

    def draw(self, seeded: Node | None) -> tuple[primitive.Tensor, int]:
        return Kind((2,), np.dtype(np.uint32)).stand_in(), 0


def _kind(tensor: primitive.Tensor) -> Kind:
    few = isinstance(tensor.size, int) and tensor.size <= _FEW
    sizes = few and tensor.rank <= 1 and tensor.dtype in (INT32, INT64)
    return Kind(tensor.shape, tensor.dtype, contents(tensor, from_feeds=False) if sizes else None)


def _unless_same(size: Any, other: Any) -> Dim:
    """An empty axis may be a slice that begins past the example's end."""
    size, other = (int(x) if isinstance(x, np.integer) else x for x in (size, other))
    return size if same(size, other) and hint(size) else Unknown(hint(size) or _SOME_COUNT)


def _differences(kind: Kind, other: Kind) -> Kind:
    dims = tuple(map(_unless_same, kind.dims, other.dims))
    if kind.values is None or other.values is None or kind.values.shape != other.values.shape:
        return Kind(dims, kind.dtype)
    values = list(map(_unless_same, kind.values.flat, other.values.flat))
    return Kind(dims, kind.dtype, np.array(values, object).reshape(kind.values.shape))
