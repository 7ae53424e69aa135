"""Tells at load, all at once, which of a model's ops have no GPU form."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import texelrt.ops  # noqa: F401  (fills the table)
from texelrt.errors import UnsupportedError
from texelrt.graph.convert import has_function
from texelrt.graph.model import Graph, Node
from texelrt.ops.table import OPS
from texelrt.runtime.context import Context
from texelrt.runtime.host import node_reads

_MOST_NAMED = 3  # nodes of one op


def check_support(graph: Graph, context: Context, on_gpu: bool) -> None:
    hosted = dict(_without_lowering(graph, on_gpu))
    missing = [node for node in hosted if not context.host.can_run(node)]
    announced = [node for node, constant in hosted.items() if on_gpu and not constant]
    if context.strict and (announced or missing):
        nodes = list(dict.fromkeys(missing + announced))
        raise UnsupportedError(
            f"these ops have no GPU form, and strict forbids the host: {_listed(nodes)}"
        )
    if missing:
        raise UnsupportedError(f"these ops are not supported: {_listed(missing)}")
    if announced:
        context.announced.update(announced)
        warnings.warn(f"these ops run on the host: {_listed(announced)}", stacklevel=3)


def _without_lowering(graph: Graph, on_gpu: bool) -> Iterator[tuple[Node, bool]]:
    """Each such node, with whether it depends only on constants."""
    constants = set(graph.constants) - {port.name for port in graph.optional_inputs}
    for node in graph.nodes:
        constant = constants.issuperset(node_reads(node))
        if constant:
            constants.update(node.outputs)
        if not on_gpu or not ((node.domain, node.op_type) in OPS or has_function(node)):
            yield node, constant


def _listed(nodes: list[Node]) -> str:
    by_op: dict[str, list[str]] = {}
    for node in nodes:
        op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        by_op.setdefault(op, []).append(node.label.removeprefix(f"{node.op_type} "))
    return "; ".join(
        f"{op} ({', '.join(names[:_MOST_NAMED])}"
        + (f" and {len(names) - _MOST_NAMED} more)" if len(names) > _MOST_NAMED else ")")
        for op, names in by_op.items()
    )
