"""Our nodes as ONNX's, and the function bodies that ONNX gives for its ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from texelrt.graph.model import Graph, Node
from texelrt.graph.order import free_names, sorted_nodes
from texelrt.graph.ports import port_proto, read_port
from texelrt.graph.reader import Namespace, Reader
from texelrt.graph.schemas import find_schema, read_opsets, signature
from texelrt.graph.tensors import Tensors

_IR_VERSION = 10  # the newest that every supported onnxruntime reads


def model_proto(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    imports = [helper.make_opsetid(*item) for item in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)


def node_proto(node: Node) -> onnx.NodeProto:
    """The node as ONNX has it, with its subgraphs. Run it under `node.opset`."""
    proto = helper.make_node(node.op_type, node.inputs, node.outputs, node.name, domain=node.domain)
    expected = signature(node.op_type, node.domain, node.opset)
    kinds = expected.attribute_types if expected else {}
    for name, value in node.attributes.items():
        proto.attribute.append(_attribute_proto(name, value, kinds.get(name)))
    return proto


def graph_proto(graph: Graph, name: str = "graph") -> onnx.GraphProto:
    return helper.make_graph(
        [node_proto(node) for node in graph.nodes],
        name,
        [port_proto(port) for port in graph.inputs + graph.optional_inputs],
        [port_proto(port) for port in graph.outputs],
        [numpy_helper.from_array(value, key) for key, value in graph.constants.items()],
    )


def _attribute_proto(name: str, value: Any, kind: Any) -> AttributeProto:
    def convert(item: Any) -> Any:
        match item:
            case str():
                return item.encode(errors="surrogateescape")
            case np.ndarray():
                return numpy_helper.from_array(item)
            case Graph():
                return graph_proto(item, name)
        return float(item) if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS) else item

    if not isinstance(value, list | tuple):
        return helper.make_attribute(name, convert(value))
    if not value:  # which shows no type
        return AttributeProto(name=name, type=kind or AttributeProto.INTS)
    return helper.make_attribute(name, list(map(convert, value)))


def has_function(node: Node) -> bool:
    """Whether ONNX defines this op by other ops. It may still have no body for some types."""
    schema: Any = find_schema(node.op_type, node.domain, node.opset)
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def function_graph(node: Node, input_types: Sequence[onnx.TypeProto]) -> Graph | None:
    """The body that ONNX gives for this call, or None.

    `input_types` has an entry for each of `node.inputs`, an empty one for an omitted input. The
    graph has one port for each of the node's inputs and outputs, named "" where the node omits
    it. Its names are its own, and its nodes carry the opset in which the body is written.
    """
    if not has_function(node):
        return None
    schema: Any = find_schema(node.op_type, node.domain, node.opset)
    call = node_proto(node)
    function = _body(schema, node.opset, call, input_types)
    if not function.node:
        return None
    given = {name: formal.default_value for name, formal in schema.attributes.items()}
    given.update((attribute.name, attribute) for attribute in call.attribute)
    inputs, outputs = _formals(function.input, node.inputs), _formals(function.output, node.outputs)
    scope = Namespace(
        # The bodies of preview ops use ai.onnx without importing it.
        {
            "": onnx.defs.onnx_opset_version(),
            node.domain: node.opset,
            **read_opsets(function.opset_import),
        },
        arguments={name: "" for name in function.input if name not in inputs},
    )
    scope = replace(scope, attributes={k: (v, scope) for k, v in given.items() if v.type})
    types = [*input_types, *[onnx.TypeProto()] * len(inputs)]
    graph = Graph(
        [],
        [read_port(name, kind) for name, kind in zip(inputs, types, strict=False)],
        [read_port(name, onnx.TypeProto()) for name in outputs],
        {},
    )
    Reader(Tensors()).add_nodes(graph, function.node, scope)
    graph.nodes = sorted_nodes(graph)
    return graph if set(free_names(graph)) <= set(node.captures) else None


def _formals(formals: Sequence[str], actuals: Sequence[str]) -> list[str]:
    pairs = zip_longest(formals[: len(actuals)], actuals, fillvalue="")
    return [formal if actual else "" for formal, actual in pairs]


def _body(
    schema: Any, opset: int, call: onnx.NodeProto, input_types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    def nearest(versions: Sequence[int]) -> int:
        # An op can be older than its first body, which then serves it too.
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:
        data = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    else:
        data = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [kind.SerializeToString() for kind in input_types],
        )
    function = onnx.FunctionProto()
    function.ParseFromString(data)
    return function
