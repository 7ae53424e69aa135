"""An op as Python calls it, and the node for one call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from onnx import defs

from texelrt.errors import InputError
from texelrt.graph.convert import node_proto
from texelrt.graph.model import Graph, Node
from texelrt.graph.reader import Namespace, Reader
from texelrt.graph.schemas import find_schema
from texelrt.graph.tensors import Tensors

OPSET = 25  # fixed, so that a newer onnx does not change what a call means


@dataclass(frozen=True)
class Operator:
    op_type: str
    domain: str = ""
    opset: int = OPSET


@cache
def standard(op_type: str) -> Operator:
    """One of ONNX's own. An op that is newer than `OPSET` has the meaning that it came with."""
    versions = range(OPSET, defs.onnx_opset_version() + 1)
    return Operator(op_type, "", next((n for n in versions if find_schema(op_type, "", n)), OPSET))


def attribute_key(item: tuple[str, Any]) -> Hashable:
    name, value = item
    if isinstance(value, np.ndarray):
        return name, value.dtype, value.shape, value.tobytes()
    return name, repr(value)


def checked_node(
    operator: Operator, inputs: list[str], attributes: Mapping[str, Any], outputs: list[str]
) -> Node:
    """One node, read and checked as a model's would be."""
    node = Node(operator.op_type, inputs, outputs, dict(attributes), "call", operator.domain)
    node.opset = operator.opset
    try:
        proto = node_proto(node)
    except (TypeError, ValueError) as error:
        raise InputError(f"{operator.op_type} cannot take these attributes: {error}") from None
    graph = Graph([], [], [], {})
    Reader(Tensors()).add_nodes(graph, [proto], Namespace({operator.domain: operator.opset}))
    return graph.nodes[0]
