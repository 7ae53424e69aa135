"""Turns ONNX's graphs into ours, inlining the calls of a model's own functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import AttributeProto, helper

from texelrt import limits
from texelrt.errors import ModelError
from texelrt.graph.model import Graph, Node
from texelrt.graph.order import captured_names, defined_twice, sorted_nodes
from texelrt.graph.ports import read_port, text
from texelrt.graph.schemas import IMPLIED_OPSETS, check_node, read_domain, read_opsets
from texelrt.graph.tensors import Tensors, frozen

_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


@dataclass(frozen=True)
class Namespace:
    """How to read the nodes of the main graph, or of one call of a function."""

    opsets: Mapping[str, int]
    # The call's attributes, each with the scope in which it was written.
    attributes: Mapping[str, tuple[AttributeProto, Namespace]] = field(default_factory=dict)
    arguments: Mapping[str, str] = field(default_factory=dict)  # the function's inputs
    prefix: str = ""  # keeps apart the names inside two calls

    def name(self, name: str) -> str:
        if name in self.arguments:
            return self.arguments[name]
        return self.prefix + text(name) if name else ""


class Reader:
    """Reads the graphs of one model."""

    def __init__(self, tensors: Tensors, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self._tensors = tensors
        self._functions = {(read_domain(f.domain), f.name, f.overload): f for f in functions}
        self._sizes: dict[int, int] = {}  # of inlined functions, in nodes, by id
        self._nodes = self._calls = self._subgraph_depth = self._function_depth = 0

    def graph(
        self,
        proto: onnx.GraphProto,
        scope: Namespace,
        weights: Iterable[tuple[onnx.TensorProto, NDArray[np.uint8] | None]] = (),
    ) -> Graph:
        """`weights` are further initializers, with raw data that was read apart from them."""
        _check_node_count(self._inlined_size(proto.node, 0))
        outputs = [read_port(scope.name(port.name), port.type) for port in proto.output]
        graph = Graph([], [], outputs, {})
        for tensor, raw in [*weights, *((tensor, None) for tensor in proto.initializer)]:
            _define(graph, scope.name(tensor.name), self._tensors.dense(tensor, raw))
        for sparse in proto.sparse_initializer:
            _define(graph, scope.name(sparse.values.name), self._tensors.sparse(sparse))
        for declared in proto.input:
            port = read_port(scope.name(declared.name), declared.type)
            (graph.optional_inputs if port.name in graph.constants else graph.inputs).append(port)
        self.add_nodes(graph, proto.node, scope)
        graph.nodes = sorted_nodes(graph)
        return graph

    def add_nodes(self, graph: Graph, protos: Iterable[onnx.NodeProto], scope: Namespace) -> None:
        for proto in protos:
            self._nodes += 1
            _check_node_count(self._nodes)
            attributes = _bound_attributes(proto, scope)
            if function := self._function(proto):
                self._inline(graph, function, proto, attributes, scope)
                continue
            node = self._node(proto, attributes, scope)
            if node.op_type == "Constant" and not node.domain:
                value = _constant(node)
                _define(graph, node.outputs[0], value)
            else:
                graph.nodes.append(node)

    def _node(
        self,
        proto: onnx.NodeProto,
        attributes: Mapping[str, tuple[AttributeProto, Namespace]],
        scope: Namespace,
    ) -> Node:
        domain = read_domain(proto.domain)
        inputs, outputs = list(map(scope.name, proto.input)), list(map(scope.name, proto.output))
        name = scope.prefix + text(proto.name) if proto.name else ""
        node = Node(text(proto.op_type), inputs, outputs, {}, name, domain)
        node.opset = scope.opsets.get(domain) or IMPLIED_OPSETS.get(domain, 0)
        if not node.opset:
            raise ModelError(
                f"the model imports no opset of {domain or 'ai.onnx'!r}, which {node.label} needs"
            )
        check_node(node, {key: value.type for key, (value, _) in attributes.items()})
        node.attributes = {key: self._value(*bound) for key, bound in attributes.items()}
        node.captures = captured_names(node)
        return node

    def _value(self, attribute: AttributeProto, scope: Namespace) -> Any:
        def convert(value: object) -> object:
            match value:
                case bytes():  # custom ops keep binary data in strings
                    return value.decode(errors="surrogateescape")
                case onnx.TensorProto():
                    return self._tensors.dense(value)
                case onnx.SparseTensorProto():
                    return self._tensors.sparse(value)
                case onnx.GraphProto():
                    return self._subgraph(value, scope)
            return value

        if attribute.type == AttributeProto.UNDEFINED:
            raise ModelError(f"the attribute {attribute.name!r} has no type")
        value = helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
            return value
        return list(map(convert, value)) if isinstance(value, list) else convert(value)

    def _subgraph(self, proto: onnx.GraphProto, scope: Namespace) -> Graph:
        if self._subgraph_depth >= limits.MAX_SUBGRAPH_DEPTH:
            raise ModelError(f"subgraphs nest deeper than the limit of {limits.MAX_SUBGRAPH_DEPTH}")
        self._subgraph_depth += 1
        graph = self.graph(proto, scope)
        self._subgraph_depth -= 1
        return graph

    def _function(self, call: onnx.NodeProto) -> onnx.FunctionProto | None:
        if not self._functions:
            return None
        return self._functions.get((read_domain(call.domain), call.op_type, call.overload))

    def _inlined_size(self, protos: Iterable[onnx.NodeProto], depth: int) -> int:
        """Counts nodes without making them: a few functions can stand for billions."""
        size = 0
        for proto in protos:
            size += 1
            if function := self._function(proto):
                if id(function) not in self._sizes:
                    _check_function_depth(function, depth)
                    self._sizes[id(function)] = self._inlined_size(function.node, depth + 1)
                size += self._sizes[id(function)]
        return size

    def _inline(
        self,
        graph: Graph,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        attributes: Mapping[str, tuple[AttributeProto, Namespace]],
        caller: Namespace,
    ) -> None:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"a call of {function.name!r} has too many inputs or outputs")
        _check_function_depth(function, self._function_depth)
        self._calls += 1
        arguments = dict.fromkeys(function.input, "")
        arguments.update(zip(function.input, map(caller.name, call.input), strict=False))
        opsets = {**caller.opsets, **read_opsets(function.opset_import)}
        scope = Namespace(opsets, {}, arguments, f"{text(function.name)}#{self._calls}/")
        defaults = {default.name: (default, scope) for default in function.attribute_proto}
        self._function_depth += 1
        self.add_nodes(graph, function.node, replace(scope, attributes={**defaults, **attributes}))
        self._function_depth -= 1
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual:
                opset = opsets.get("", onnx.defs.onnx_opset_version())
                copy = Node("Identity", [scope.name(formal)], [caller.name(actual)], opset=opset)
                check_node(copy, {})
                graph.nodes.append(copy)


def _bound_attributes(
    proto: onnx.NodeProto, scope: Namespace
) -> dict[str, tuple[AttributeProto, Namespace]]:
    """A reference to an attribute that the call does not give leaves the attribute out."""
    bound = {}
    for attribute in proto.attribute:
        if not attribute.ref_attr_name:
            bound[text(attribute.name)] = (attribute, scope)
        elif attribute.ref_attr_name in scope.attributes:
            bound[text(attribute.name)] = scope.attributes[attribute.ref_attr_name]
    return bound


def _define(graph: Graph, name: str, value: NDArray[Any]) -> None:
    if name in graph.constants:
        raise defined_twice(name)
    if name:
        graph.constants[name] = value


def _constant(node: Node) -> NDArray[Any]:
    values = [item for item in node.attributes.items() if not item[0].startswith("__")]
    if len(values) != 1:
        raise ModelError(f"{node.label} must have one value, but has {len(values)}")
    name, value = values[0]
    if isinstance(value, np.ndarray):
        return value
    return frozen(np.array(value, _CONSTANT_DTYPES[name.removeprefix("value_").removesuffix("s")]))


def _check_node_count(count: int) -> None:
    if count > limits.MAX_NODES:
        raise ModelError(f"the model has more than the limit of {limits.MAX_NODES:,} nodes")


def _check_function_depth(function: onnx.FunctionProto, depth: int) -> None:
    if depth >= limits.MAX_FUNCTION_DEPTH:
        raise ModelError(
            f"the function {function.name!r} calls itself, or calls nest deeper than "
            f"the limit of {limits.MAX_FUNCTION_DEPTH}"
        )
