"""Lets one op's lowering be written with another op."""

from __future__ import annotations

from typing import Any

from texelrt.errors import UnsupportedError
from texelrt.graph.model import Graph, Node, Port
from texelrt.ops.table import Call
from texelrt.primitives.tensor import Tensor

_OPSET = 23


def standard_outputs(
    call: Call, op_type: str, count: int, *inputs: Tensor | None, **attributes: Any
) -> list[Tensor]:
    """The first `count` outputs of an ai.onnx op."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    outputs = [f"y{at}" for at in range(count)]
    node = Node(op_type, names, outputs, attributes, call.node.name, opset=_OPSET)
    given, results = ([Port(name) for name in side] for side in (names, outputs))
    found = call.tracing.inline(Graph([node], given, results, {}), inputs)
    return [x for x in found if x is not None]


def standard(call: Call, op_type: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    return standard_outputs(call, op_type, 1, *inputs, **attributes)[0]


def refuse(**features: object) -> None:
    """Raises for the first of these inputs or attributes that the node uses."""
    for name, used in features.items():
        if used:
            raise UnsupportedError(f"{name} is not supported")
