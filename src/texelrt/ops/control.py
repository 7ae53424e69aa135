"""Branches and loops. What cannot be lowered in place, the runtime runs as a program of its own."""

from __future__ import annotations

from collections.abc import Callable

from texelrt.errors import InputError, ModelError, UnsupportedError
from texelrt.graph.model import Graph, Node
from texelrt.ops.table import Call, op
from texelrt.primitives.compose import show
from texelrt.primitives.tensor import Tensor

# For other ops that raise Repeats: the graph that does a node's work, and captures its inputs.
LOOPS: dict[str, Callable[[Node], Graph]] = {}


class Repeats(UnsupportedError):
    """A loop, which no single submit can hold."""


@op("If")
def if_(call: Call, condition: Tensor) -> list[Tensor | None]:
    if condition.size != 1:
        raise InputError(f"a condition is one value, not {show(condition.shape)}")
    branch = call.attribute("then_branch" if call.count(condition) else "else_branch")
    if branch.inputs or len(branch.outputs) != len(call.node.outputs):
        raise ModelError("a branch takes no inputs, and gives one value for each output")
    return call.tracing.inline(branch, [])


@op("Loop", "Scan")
def loop(call: Call, *inputs: Tensor | None) -> list[Tensor | None]:
    raise Repeats("it holds a loop")
