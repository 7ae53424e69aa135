"""What a rewrite needs to know of a graph's values, and a way to add to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from texelrt.graph.model import Graph, Node
from texelrt.graph.order import reads
from texelrt.graph.tensors import frozen

_FLOATS = (np.float16, np.float32, np.float64)


class Values:
    def __init__(self, graph: Graph) -> None:
        self._constants = graph.constants
        self._replaceable = {port.name for port in graph.optional_inputs}
        self.uses = Counter(name for node in graph.nodes for name in reads(node))
        self.uses.update(port.name for port in graph.outputs)
        self._taken = {*self.uses, *graph.constants, *(port.name for port in graph.inputs)}
        self._taken.update(name for node in graph.nodes for name in node.outputs)

    def constant(self, name: str) -> NDArray[Any] | None:
        """The value of a constant that no feed can replace."""
        return None if name in self._replaceable else self._constants.get(name)

    def floats(self, name: str) -> NDArray[Any] | None:
        value = self.constant(name)
        return value if value is not None and value.dtype in _FLOATS else None

    def weight(self, node: Node) -> NDArray[Any] | None:
        """The node's second input, if it is a constant that nothing else uses."""
        return self.floats(node.inputs[1]) if self.uses[node.inputs[1]] == 1 else None

    def bias(self, node: Node, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """What a Conv or Gemm adds: zero if nothing, None if it is no constant."""
        if len(node.inputs) < 3 or not node.inputs[2]:
            return np.zeros((), dtype)
        return self.floats(node.inputs[2])

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        self.uses[name] = 1
        return name

    def add(self, name: str, value: NDArray[Any]) -> str:
        name = self.fresh(name)
        self._constants[name] = frozen(value)
        return name

    def split(self, whole: str, outputs: Mapping[str, int], stem: str, opset: int) -> Node:
        """A node that deals the last axis of `whole` to results of these widths."""
        node = Node("Split", [whole], list(outputs), {"axis": -1}, opset=opset)
        if opset < 13:
            node.attributes["split"] = list(outputs.values())
        else:
            node.inputs.append(self.add(f"{stem}_sizes", np.array([*outputs.values()], np.int64)))
        return node
