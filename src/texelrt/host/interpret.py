"""Computes a node's own lowering with NumPy, for the ops that ONNX's reference cannot serve."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from texelrt.errors import UnsupportedError
from texelrt.graph.model import Graph, Node
from texelrt.ops.checks import check_types
from texelrt.ops.table import OPS, Call
from texelrt.primitives import types
from texelrt.primitives.evaluate import evaluate
from texelrt.primitives.loops import Body
from texelrt.primitives.tensor import Contraction, Known, Map, Tensor, constant
from texelrt.primitives.types import Array
from texelrt.primitives.walk import ancestors, nodes, substitute
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import Dim, product

_MOST_TERMS = 2**22  # in memory at once


class Interpreter:
    def __init__(self, run: Callable[[Node, Mapping[str, Any]], dict[str, Any]]) -> None:
        self._run = run
        self.memo: dict[Any, Any] = {}
        self.has_teams = False

    def run(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        entry = OPS[node.domain, node.op_type]
        inputs = [constant(values[name]) if name else None for name in node.inputs]
        check_types(node, inputs)
        lowered = entry.lower(Call(node, entry.word, self), *inputs)
        outputs = [lowered] if isinstance(lowered, Tensor) else lowered
        named = {n: x for n, x in zip(node.outputs, outputs, strict=False) if n and x is not None}
        if len(named) < sum(map(bool, node.outputs)):
            raise UnsupportedError("one of its outputs has no implementation")
        return dict(zip(named, _arrays(list(named.values())), strict=True))

    def contents(self, tensor: Tensor, from_data: bool) -> Array:
        return _arrays([tensor])[0]

    def repeat(self, turns: Dim, first: Tensor, row_size: Dim, body: Body) -> None:
        return None

    def draw(self, seeded: Node | None) -> tuple[Tensor, int]:
        raise UnsupportedError("it draws random numbers")

    def inline(self, graph: Graph, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = {port.name: x for port, x in zip(graph.inputs, inputs, strict=False) if x}
        values = graph.constants | dict(zip(given, _arrays(list(given.values())), strict=True))
        for node in graph.nodes:
            values |= self._run(node, {name: values[name] for name in node.inputs if name})
        return [constant(values[port.name]) if port.name else None for port in graph.outputs]


def _arrays(outputs: Sequence[Tensor]) -> list[Array]:
    done: dict[Tensor, Array] = {}
    for tensor in ancestors(outputs):
        source = tensor.source
        source = source.as_map() if isinstance(source, Contraction) else source
        if isinstance(source, Known):
            done[tensor] = source.array.reshape([int(dim) for dim in tensor.shape])
        elif isinstance(source, Map):
            done[tensor] = _in_parts(source, done).astype(types.NUMPY[tensor.type], copy=False)
        else:
            raise UnsupportedError("only a GPU can run it")
    with np.errstate(all="ignore"):
        return [done[tensor].astype(tensor.dtype) for tensor in outputs]


def _in_parts(source: Map, done: dict[Tensor, Array]) -> Array:
    """NumPy holds every term of a sum at once, so a large map is halved until it fits."""
    extents = [int(variable.extent) for variable in source.variables]
    terms = max(product(v.extent for v in expr.binds) for expr in nodes(source.exprs))
    if product(extents) == 1 or product(extents) * terms <= _MOST_TERMS:
        return evaluate(source, done.__getitem__)
    axis, whole = extents.index(max(extents)), max(extents)
    parts = []
    for start, length in ((0, whole // 2), (whole // 2, whole - whole // 2)):
        part = Var(length)
        value = substitute(source.value, [source.variables[axis]], [Index.of(part) + start])
        variables = (*source.variables[:axis], part, *source.variables[axis + 1 :])
        parts.append(_in_parts(Map(variables, (value,)), done))
    return np.concatenate(parts, axis)
