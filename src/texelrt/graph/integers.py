"""Merges dynamically quantized products that share an input, as `rewrite` does for floats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from texelrt.graph.merging import Product, merge
from texelrt.graph.model import Graph, Node
from texelrt.graph.values import Values


@dataclass
class _Product(Product):
    """`nodes` compute `float(codes @ (weight - zero)) * (input_scale * scale) + bias`."""

    input_scale: str
    zero: NDArray[Any]
    scale: NDArray[Any]
    bias: NDArray[Any]


class _Finder:
    def __init__(self, graph: Graph, values: Values) -> None:
        self._values = values
        plain = [node for node in graph.nodes if not node.domain]
        self._readers = {name: node for node in plain for name in node.inputs}
        self._makers = {name: node for node in plain for name in node.outputs}

    def _next(self, node: Node, op_type: str) -> tuple[Node, str] | None:
        """The only reader of a node's result, and its other input."""
        reader = self._readers.get(node.outputs[0])
        if not reader or reader.op_type != op_type or self._values.uses[node.outputs[0]] != 1:
            return None
        return reader, next((name for name in reader.inputs if name != node.outputs[0]), "")

    def _columns(self, name: str, count: int, dtype: Any) -> NDArray[Any] | None:
        value = self._values.constant(name)
        if value is None or value.dtype != dtype or value.shape not in ((), (1,), (count,)):
            return None
        return np.broadcast_to(value, count)

    def product(self, node: Node) -> _Product | None:
        codes, name, _, zero_name = (*node.inputs, "", "")[:4]
        weight, quantizer = self._values.constant(name), self._makers.get(codes)
        if weight is None or weight.ndim != 2 or not weight.size or self._values.uses[name] != 1:
            return None
        cast = self._next(node, "Cast")
        scaled = cast and self._next(cast[0], "Mul")
        both = scaled and self._makers.get(scaled[1])
        if not (cast and scaled and both and quantizer and both.op_type == "Mul"):
            return None
        is_float = cast[0].attributes.get("to") == TensorProto.FLOAT
        if not is_float or quantizer.op_type != "DynamicQuantizeLinear":
            return None
        input_scale, count = (*quantizer.outputs, "")[1], weight.shape[1]
        if input_scale not in both.inputs:
            return None
        scale = self._columns(both.inputs[both.inputs[0] == input_scale], count, np.float32)
        zero = np.zeros(count, weight.dtype)
        given = self._columns(zero_name, count, weight.dtype) if zero_name else zero
        if scale is None or given is None:
            return None
        nodes, added = [node, cast[0], scaled[0]], self._next(scaled[0], "Add")
        if added and (bias := self._columns(added[1], count, np.float32)) is not None:
            return _Product([*nodes, added[0]], weight, input_scale, given, scale, bias)
        # Adding -0.0 changes no value, not even a zero's sign.
        return _Product(nodes, weight, input_scale, given, scale, np.full(count, -0.0, np.float32))


def merge_integer_products(graph: Graph) -> None:
    nodes = [node for node in graph.nodes if node.op_type == "MatMulInteger" and not node.domain]
    if len(nodes) < 2:
        return
    values = Values(graph)
    groups: dict[object, list[_Product]] = {}
    for product in filter(None, map(_Finder(graph, values).product, nodes)):
        codes, _, zero = (*product.nodes[0].inputs, "")[:3]
        key = codes, zero, product.weight.shape[0], product.weight.dtype
        groups.setdefault(key, []).append(product)
    merge(graph, values, groups.values(), _merged)


def _merged(group: list[_Product], values: Values, stem: str) -> list[Node]:
    first = group[0].nodes[0]
    nodes: list[Node] = []

    def joined(role: str) -> str:
        parts = [getattr(product, role) for product in group]
        return values.add(f"{stem}_{role}", np.concatenate(parts, axis=-1))

    def step(op_type: str, *inputs: str, **attributes: Any) -> str:
        result = values.fresh(f"{stem}_{op_type}")
        nodes.append(Node(op_type, list(inputs), [result], attributes, opset=first.opset))
        return result

    codes, _, zero = (*first.inputs, "")[:3]
    sums = step("MatMulInteger", codes, joined("weight"), zero, joined("zero"))
    floats = step("Cast", sums, to=TensorProto.FLOAT)
    scaled = step("Mul", floats, step("Mul", group[0].input_scale, joined("scale")))
    step("Add", scaled, joined("bias"))
    return nodes
