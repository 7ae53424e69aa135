"""`cpu_forward`: a submit costs more than NumPy takes for a few ops on a few values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from texelrt.errors import TexelError
from texelrt.graph.model import Graph
from texelrt.runtime.context import Context
from texelrt.runtime.outline import Outline

TINY = 128  # an array with fewer elements is not worth a place on the device
_MOST_NODES = 8
# The reference gives these the meaning that the GPU does in every opset, and none of them can make
# a huge result of tiny operands.
_PLAIN = frozenset(
    """Abs Add And Ceil Concat Div Equal Exp Flatten Floor Gather Greater GreaterOrEqual Identity
    Less LessOrEqual Log MatMul Mul Neg Not Or ReduceSum Relu Reshape Shape Sigmoid Sqrt Squeeze
    Sub Tanh Transpose Unsqueeze Where Xor""".split()  # noqa: SIM905
)


def may_forward(graph: Graph, context: Context) -> bool:
    """Decided once, so that a real model's runs pay nothing for it."""
    return (
        context.options.flags.cpu_forward
        and not context.strict
        and len(graph.nodes) <= _MOST_NODES
        and all(not node.domain and node.op_type in _PLAIN for node in graph.nodes)
        and _are_tiny(graph.constants.values())
    )


def forward(program: Outline, feeds: Mapping[str, Any]) -> list[Any] | None:
    """The outputs, or None if the run is for the device after all."""
    if not _are_tiny(feeds.values()):
        return None
    values, context = {**program.constants, **feeds}, program.context
    for node in (*program.constant_nodes.values(), *program.nodes):
        operands = {name: values[name] for name in node.inputs if name}
        if node.op_type == "Div" and values[node.inputs[0]].dtype.kind != "f":
            return None  # NumPy has its own view of an integer divided by zero
        try:
            results = context.host.run(node, operands)
        except TexelError:
            return None  # the lowering names the cause better
        if not _are_tiny(results.values()):
            return None
        values |= results
    context.stats.host_nodes = len(program.nodes)
    return [values[name] for name in program.outputs]


def _are_tiny(values: Iterable[Any]) -> bool:
    # Types of under 32 bits are left out: the GPU computes them in 32.
    return all(
        isinstance(x, np.ndarray) and 0 < x.size < TINY and (x.itemsize >= 4 or x.dtype == bool)
        for x in values
    )
