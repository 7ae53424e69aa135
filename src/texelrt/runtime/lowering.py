"""Lowers one node to tensors: by its entry in the op table, or else by its function body."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import texelrt.ops  # noqa: F401  (fills the table)
from texelrt.errors import UnsupportedError
from texelrt.graph.convert import function_graph
from texelrt.graph.model import Graph, Node
from texelrt.host.nodes import blaming, type_proto
from texelrt.ops.checks import check_types
from texelrt.ops.table import OPS, Call
from texelrt.plan.loops import assigned
from texelrt.primitives.loops import Body, Loop
from texelrt.primitives.tensor import Primitive, Tensor, constant
from texelrt.primitives.types import Array
from texelrt.primitives.walk import reads
from texelrt.sizes.size import Dim


class Lowerer(ABC):
    """A subclass says what a lowering may learn of values."""

    def __init__(self) -> None:
        self.memo: dict[Any, Any] = {}
        self.has_teams = True
        self.loops: list[Loop] = []
        self._inlining: list[tuple[Graph, dict[str, Tensor | None]]] = []

    @abstractmethod
    def contents(self, tensor: Tensor, from_data: bool) -> Array: ...

    @abstractmethod
    def draw(self, seeded: Node | None) -> tuple[Tensor, int]: ...

    @abstractmethod
    def repeat(self, turns: Dim, first: Tensor, row_size: Dim, body: Body) -> Tensor | None: ...

    def tensor(self, name: str) -> Tensor:
        """What a branch reads from the graph around it."""
        raise UnsupportedError(f"it reads {name!r} from outside")

    def lower(self, node: Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        entry = OPS.get((node.domain, node.op_type))
        if entry is None:
            kinds = [type_proto(x.dtype, x.shape) if x else type_proto() for x in inputs]
            body = function_graph(node, kinds)
            if body is None:
                raise UnsupportedError("it has no GPU form")
            call = Call(node, node.op_type.lower(), self)
            outputs: Sequence[Tensor | None] = self.inline(body, inputs)
            _credit(outputs, call, since=max((x.serial for x in inputs if x), default=-1))
            return outputs
        call, loops = Call(node, entry.word, self), len(self.loops)
        with blaming(node):
            check_types(node, inputs)
            lowered = entry.lower(call, *inputs)
        outputs = [lowered] if isinstance(lowered, Tensor) else lowered
        for at, name in enumerate(node.outputs):
            if name and (at >= len(outputs) or outputs[at] is None):
                raise UnsupportedError(f"its output {at} has no GPU form")
        _credit([*outputs, *assigned(self.loops[loops:])], call)
        return outputs

    def inline(self, graph: Graph, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Lowers a function body or a branch in place."""
        local = {port.name: tensor for port, tensor in zip(graph.inputs, inputs, strict=False)}
        self._inlining.append((graph, local))
        try:
            for node in graph.nodes:
                outputs = self.lower(node, list(map(self._find, node.inputs)))
                local.update(zip(node.outputs, outputs, strict=False))
            return [self._find(port.name) for port in graph.outputs]
        finally:
            self._inlining.pop()

    def _find(self, name: str) -> Tensor | None:
        if not name:
            return None
        for graph, local in reversed(self._inlining):
            if name in local:
                return local[name]
            if name in graph.constants:
                return constant(graph.constants[name])
        return self.tensor(name)


class _Origin(NamedTuple):
    """Not the call itself: the table of expressions holds what each load reads, so a way from a
    tensor back to the tracer would keep all the tensors, and the weights, for ever."""

    label: str
    word: str


def _credit(outputs: Sequence[Tensor | None], call: Call, since: float | None = None) -> None:
    """Marks the tensors that a node made, so that kernels can name their nodes."""
    origin = _Origin(call.label, call.word)
    waiting = [tensor for tensor in outputs if tensor is not None]
    while waiting:
        tensor = waiting.pop()
        if isinstance(tensor.source, Primitive) and tensor.origin is not origin:
            if tensor.origin is None or (since is not None and tensor.serial > since):
                tensor.origin = origin
                waiting += reads(tensor.source.exprs)
