"""Tells, all at once, which of a model's nodes have no GPU form."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

import texelrt.ops  # noqa: F401  (fills the table)
from texelrt.errors import UnsupportedError
from texelrt.graph.convert import has_function
from texelrt.graph.model import Graph, Node
from texelrt.graph.order import node_reads, subgraphs
from texelrt.graph.ports import element_dtype
from texelrt.graph.schemas import TYPE_ATTRIBUTES, find_schema
from texelrt.ops.table import OPS
from texelrt.primitives.types import DType, has_gpu_form
from texelrt.runtime.context import Context
from texelrt.runtime.outline import is_control

_MOST_NAMED = 3  # nodes of one op
_CONTAINERS = {"seq(": "sequences", "map(": "maps", "optional(": "optional values"}
_PASSING = frozenset(
    """ArgMax Cast Concat Flatten Gather Identity Reshape Shape Slice Split Squeeze Transpose
    Unsqueeze""".split()  # noqa: SIM905
)


def check_support(graph: Graph, context: Context, on_gpu: bool) -> None:
    host = context.host
    host.declare(graph.inputs)
    hosted = dict(_hosted(graph, set(), set()))
    # An op with a lowering is here for its types, and any that takes strings takes float64 too.
    lowers = {node for node in hosted if (node.domain, node.op_type) in OPS}
    if missing := [node for node in hosted if not host.can_replace_gpu(node, node in lowers)]:
        raise UnsupportedError(
            f"these ops are not supported: {_listed(missing)}"
            f"{_foreign_types(graph, missing)}{host.cure(missing)}"
        )
    announced = [node for node, fixed in hosted.items() if on_gpu and not fixed]
    if context.strict and announced:
        raise UnsupportedError(
            f"these ops or their types have no GPU form, and strict forbids the host: "
            f"{_listed(announced)}{_foreign_types(graph, announced)}"
        )
    if announced:
        context.announced.update(announced)
        types = _foreign_types(graph, announced)
        warnings.warn(f"these ops run on the host: {_listed(announced)}{types}", stacklevel=3)


def host_only(graph: Graph) -> str:
    """The nodes with no GPU form, as text, if the rest would only pass their values on."""
    hosted = dict(_hosted(graph, set(), set()))
    working = (node for node in graph.nodes if node.op_type not in _PASSING)
    if all(hosted.values()) or not all(node in hosted for node in working):
        return ""
    nodes = [node for node, fixed in hosted.items() if not fixed]
    return f"{_listed(nodes)}{_foreign_types(graph, nodes)}"


def note_hosted(context: Context, node: Node, reason: str) -> None:
    """For a node that only its inputs showed to have no GPU form."""
    if not context.host.can_replace_gpu(node):
        raise UnsupportedError(f"{node.label} cannot run: {reason}{context.host.cure([node])}")
    if context.strict:
        raise UnsupportedError(
            f"{node.label} would run on the host, which strict forbids: {reason}"
        )
    if node not in context.announced:
        context.unannounced[node] = reason


def announce(context: Context) -> None:
    found, context.unannounced = context.unannounced, {}
    context.announced.update(found)
    reasons = "; ".join(dict.fromkeys(found.values()))
    warnings.warn(f"these ops run on the host: {_listed(list(found))}: {reasons}", stacklevel=4)


def _hosted(graph: Graph, fixed: set[str], foreign: set[str]) -> Iterator[tuple[Node, bool]]:
    """Each node with no GPU form, with whether it depends only on constants and sizes.

    `fixed` collects the names of such values, and `foreign` those of types that no GPU holds.
    """
    fixed.difference_update(port.name for port in graph.inputs)
    fixed.update(graph.constants.keys() - {port.name for port in graph.optional_inputs})
    foreign.update(name for name, x in graph.constants.items() if not has_gpu_form(x.dtype))
    for port in graph.inputs:
        is_container = port.type.startswith(("seq", "map", "optional"))
        if is_container or (port.dtype is not None and not has_gpu_form(port.dtype)):
            foreign.add(port.name)
    for node in graph.nodes:
        foreign.difference_update(node.outputs)  # two branches may use one name
        fixed.difference_update(node.outputs)
        if is_control(node):
            for body in subgraphs(node):
                yield from _hosted(body, fixed, foreign)
                results = zip(node.outputs, body.outputs[node.op_type == "Loop" :], strict=False)
                foreign.update([name for name, port in results if name and port.name in foreign])
            continue
        is_fixed = fixed.issuperset(node_reads(node))
        if is_fixed or node.op_type in ("Shape", "Size"):
            fixed.update(node.outputs)
        lowered = (node.domain, node.op_type) in OPS or has_function(node)
        reads_foreign = not foreign.isdisjoint(node.inputs)
        if reads_foreign or not lowered or _names_foreign_type(node):
            foreign.update(_foreign_outputs(node, foreign))
        if not lowered or reads_foreign or not foreign.isdisjoint(node.outputs):
            yield node, is_fixed


def _foreign_types(graph: Graph, nodes: list[Node]) -> str:
    """The end of a message: the types that bring these nodes to the host, as far as is declared."""
    names = {name for node in nodes for name in (*node.inputs, *node.outputs)}
    ports = [port for port in graph.inputs + graph.outputs if port.name in names]
    dtypes = [port.dtype for port in ports] + list(map(_named_type, nodes))
    dtypes += [x.dtype for name, x in graph.constants.items() if name in names]
    kinds = {
        "strings" if dtype.kind in "OU" else dtype.name
        for dtype in dtypes
        if dtype is not None and not has_gpu_form(dtype)
    }
    kinds |= {word for port in ports for kind, word in _CONTAINERS.items() if kind in port.type}
    if any("Sequence" in node.op_type for node in nodes if node.op_type != "ReverseSequence"):
        kinds.add("sequences")
    return f"; a GPU holds no {' or '.join(sorted(kinds))}" if kinds else ""


def _names_foreign_type(node: Node) -> bool:
    dtype = _named_type(node)
    return dtype is not None and not has_gpu_form(dtype)


def _named_type(node: Node) -> DType | None:
    value = node.attributes.get("value")
    if isinstance(value, np.ndarray):
        dtype: DType = value.dtype
        return dtype
    code = next((node.attributes[key] for key in TYPE_ATTRIBUTES if key in node.attributes), 0)
    known = isinstance(code, int) and code in onnx.helper.get_all_tensor_dtypes()
    return element_dtype(code, node.label) if known else None


def _foreign_outputs(node: Node, foreign: set[str]) -> list[str]:
    """Those that surely have no GPU form. A run finds any others."""
    if _names_foreign_type(node):
        return node.outputs[:1]
    schema: Any = find_schema(node.op_type, node.domain, node.opset)
    if schema is None:
        return []

    def formals(names: list[str], declared: list[Any]) -> Iterator[tuple[str, Any]]:
        return ((name, declared[min(at, len(declared) - 1)]) for at, name in enumerate(names))

    kinds = {f.type_str for name, f in formals(node.inputs, schema.inputs) if name in foreign}
    return [
        name
        for name, formal in formals(node.outputs, schema.outputs)
        if name and (formal.type_str in kinds or not any(map(_may_be_held, formal.types)))
    ]


def _may_be_held(type: str) -> bool:
    return type.startswith("tensor") and type not in ("tensor(string)", "tensor(double)")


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
