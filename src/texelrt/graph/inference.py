"""What a graph would give, as far as ONNX can tell without running it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from texelrt.graph.convert import graph_proto
from texelrt.graph.model import Graph, Node, Port
from texelrt.graph.order import subgraphs
from texelrt.graph.ports import read_port

_MOST_VALUES = 64  # in an array that may decide a shape


def inferred_outputs(graph: Graph, ports: list[Port], captured: Mapping[str, Any]) -> list[Port]:
    """The outputs for inputs like `ports`. What cannot be inferred is as the graph declares it."""
    values = {name: x for name, x in {**captured, **graph.constants}.items() if hasattr(x, "shape")}
    few = {n: x for n, x in values.items() if isinstance(x, np.ndarray) and x.size <= _MOST_VALUES}
    inputs = {n: Port(n, "", x.dtype, tuple(x.shape)) for n, x in values.items() if n not in few}
    inputs |= {port.name: port for port in ports}
    blank = [Port(port.name) for port in graph.outputs]
    proto = graph_proto(Graph(graph.nodes, list(inputs.values()), blank, few))
    opsets = {"": 21} | {node.domain: node.opset for node in _all_nodes(graph)}
    model = helper.make_model(
        proto, opset_imports=[helper.make_opsetid(*x) for x in opsets.items()]
    )
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        proto = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    found = {port.name: read_port(port.name, port.type) for port in proto.output}
    found |= inputs | {n: Port(n, "", x.dtype, x.shape) for n, x in few.items()}
    return [_merged(found[port.name], port) for port in graph.outputs]


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in subgraphs(node):
            yield from _all_nodes(body)


def _merged(found: Port, declared: Port) -> Port:
    shape = declared.shape if found.shape is None else found.shape
    if shape and declared.shape and len(shape) == len(declared.shape):
        pairs = zip(shape, declared.shape, strict=True)
        shape = tuple(size if isinstance(size, int) else other for size, other in pairs)
    dtype = declared.dtype if found.dtype is None else found.dtype
    return Port(declared.name, declared.type, dtype, shape)
