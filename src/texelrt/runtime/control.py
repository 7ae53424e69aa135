"""Runs the graphs inside a node as programs of their own, whose values stay on the device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, Protocol

import numpy as np

from texelrt.errors import InputError, ModelError, UnsupportedError
from texelrt.graph.convert import function_graph
from texelrt.graph.inference import inferred_outputs
from texelrt.graph.model import Graph, Node, Port
from texelrt.host.nodes import on_host, type_proto
from texelrt.ops.control import LOOPS
from texelrt.primitives.compose import axis_of
from texelrt.runtime.outline import is_control

_OPSET = 18  # of the nodes that are made here


class Runnable(Protocol):
    """What this file needs of a `Program`, which calls it."""

    inputs: list[str]
    outputs: list[str]

    def value(self, name: str, values: Mapping[str, Any]) -> Any: ...

    def expect(self, names: Collection[str], sources: Collection[str]) -> None: ...

    def child(
        self, key: Hashable, make: Callable[[], Graph], captures: Collection[str] = ()
    ) -> Runnable: ...

    def run(self, values: dict[str, Any], for_host: Collection[str]) -> list[Any]: ...


def run_nested(program: Runnable, node: Node, values: Mapping[str, Any]) -> list[Any]:
    if node.op_type in LOOPS:
        return _as_loop(program, node, values)
    inputs = [program.value(name, values) if name else None for name in node.inputs]
    captured = {name: values[name] for name in node.captures if name in values}
    if not is_control(node):
        return _function(program, node, inputs)
    if node.op_type == "If":
        name = "then_branch" if _scalar(node, inputs[0]) else "else_branch"
        branch = program.child((node, name), lambda: node.attributes[name], node.captures)
        return branch.run(captured, ())
    if node.op_type == "Loop":
        return _loop(program, node, inputs, captured)
    return (_scan if node.opset > 8 else _batched_scan)(program, node, inputs, captured)


def _as_loop(program: Runnable, node: Node, values: Mapping[str, Any]) -> list[Any]:
    names = list(filter(None, node.inputs))
    child = program.child(node, lambda: LOOPS[node.op_type](node), names)
    results = iter(child.run({name: values[name] for name in names if name in values}, ()))
    return [next(results) if name else None for name in node.outputs]


def _scalar(node: Node, value: Any) -> Any:
    array = on_host(value)
    if array.size != 1:
        raise InputError(f"{node.label}: expected one value, not {list(array.shape)}")
    return array.item()


def _function(program: Runnable, node: Node, inputs: list[Any]) -> list[Any]:
    kinds = tuple(x if x is None else (x.dtype, (None,) * len(x.shape)) for x in inputs)

    def body() -> Graph:
        graph = function_graph(node, [type_proto(*kind or ()) for kind in kinds])
        if graph is None:
            raise UnsupportedError(f"{node.label} has no implementation for these types")
        return replace(graph, outputs=[port for port in graph.outputs if port.name])

    child = program.child((node, kinds), body)
    results = iter(child.run(dict(zip(child.inputs, inputs, strict=False)), ()))
    return [next(results) if name else None for name in node.outputs]


def _loop(program: Runnable, node: Node, inputs: list[Any], captured: dict[str, Any]) -> list[Any]:
    limit, condition, *carried = inputs + [None] * (2 - len(inputs))
    graph, kept = node.attributes["body"], len(carried)
    if len(graph.inputs) != 2 + kept or not kept < len(graph.outputs) > len(node.outputs):
        raise ModelError(f"the body of {node.label} has the wrong number of inputs or outputs")
    if limit is None and condition is None:
        raise ModelError(f"{node.label} never ends: it has no trip count and no condition")
    gathered = graph.outputs[1 + kept :]
    body = program.child(node, lambda: _with_axes(graph, [], [0] * len(gathered)), node.captures)
    body.expect(body.inputs[2:], node.inputs[2:])
    stacks = [_Stack(program, node, port, 0) for port in gathered]
    # With no condition at the start, ONNX ignores the body's. Some bodies count in the shape [1].
    going = np.array(True) if condition is None else on_host(condition)
    read = [] if condition is None else body.outputs[:1]
    counter = (1,) if graph.inputs[0].shape == (1,) else ()
    for step in count() if limit is None else range(_scalar(node, limit)):
        if condition is not None and not _scalar(node, going):
            break
        given = zip(body.inputs, [np.full(counter, step, np.int64), going, *carried], strict=True)
        going, *results = body.run(captured | dict(given), read)
        carried = results[:kept]
        for stack, result in zip(stacks, results[kept:], strict=True):
            stack.push(result)
    if any(stack.is_empty for stack in stacks):
        examples = [np.zeros(counter, np.int64), going, *carried]
        _expect(program, node, stacks, [(x, None) for x in examples], captured)
    return [*carried, *(stack.whole() for stack in stacks)]


def _scan(program: Runnable, node: Node, inputs: list[Any], captured: dict[str, Any]) -> list[Any]:
    graph, kept = node.attributes["body"], len(inputs) - node.attributes["num_scan_inputs"]
    carried, scanned, gathered = inputs[:kept], inputs[kept:], graph.outputs[kept:]
    if not 0 <= kept < len(inputs) == len(graph.inputs) or len(graph.outputs) < len(node.outputs):
        raise ModelError(f"the body of {node.label} has the wrong number of inputs or outputs")

    def each(name: str, items: Sequence[Any]) -> list[int]:
        found: list[int] = node.attributes.get(name) or [0] * len(items)
        if len(found) != len(items):
            raise ModelError(f"{name} of {node.label} must have {len(items)} values")
        return found

    given, output_axes = each("scan_input_axes", scanned), each("scan_output_axes", gathered)
    axes = [axis_of(axis, len(x.shape)) for x, axis in zip(scanned, given, strict=True)]
    if len({x.shape[axis] for x, axis in zip(scanned, axes, strict=True)}) > 1:
        raise InputError(f"{node.label}: the scanned inputs differ in length")
    body = program.child(node, lambda: _with_axes(graph, given, output_axes), node.captures)
    body.expect(body.inputs, node.inputs)
    ways = zip(scanned, axes, each("scan_input_directions", scanned), strict=True)
    places = zip(gathered, output_axes, each("scan_output_directions", gathered), strict=True)
    stacks = [_Stack(program, node, *place) for place in places]
    for pieces in zip(*(_pieces(program, *way) for way in ways), strict=True):
        results = body.run(captured | dict(zip(body.inputs, [*carried, *pieces], strict=True)), ())
        carried = results[:kept]
        for stack, result in zip(stacks, results[kept:], strict=True):
            stack.push(result)
    if any(stack.is_empty for stack in stacks):
        examples = zip(inputs, [None] * kept + [*axes], strict=True)
        _expect(program, node, stacks, list(examples), captured)
    return [*carried, *(stack.whole() for stack in stacks)]


def _expect(
    program: Runnable,
    node: Node,
    stacks: list[_Stack],
    inputs: list[tuple[Any, int | None]],
    captured: dict[str, Any],
) -> None:
    """Tells the stacks of a loop of no steps what a step would give. An input may lose an axis."""
    body = node.attributes["body"]
    ports = [
        Port(port.name, "", x.dtype, tuple(n for at, n in enumerate(x.shape) if at != axis))
        if hasattr(x, "shape")
        else port
        for port, (x, axis) in zip(body.inputs, inputs, strict=True)
    ]
    known = {name: program.value(name, captured) for name in node.captures}
    for stack, port in zip(stacks[::-1], inferred_outputs(body, ports, known)[::-1], strict=False):
        stack.port = port


def _batched_scan(
    program: Runnable, node: Node, inputs: list[Any], captured: dict[str, Any]
) -> list[Any]:
    """Opset 8 has a batch axis, so it is a later Scan inside another."""
    lengths, *rest = inputs
    if lengths is not None and (on_host(lengths) != rest[-1].shape[1]).any():
        raise UnsupportedError(f"{node.label}: sequences of several lengths are not supported")
    names = [f"\0in{at}" for at in range(len(rest))]

    def nested() -> Graph:
        inner = replace(node, inputs=names, outputs=results, opset=9)
        inner.attributes = {"scan_input_directions": node.attributes.get("directions")}
        inner.attributes |= node.attributes
        attributes = {"body": _graph_of(inner), "num_scan_inputs": len(names)}
        return _graph_of(replace(inner, attributes=attributes))

    results = [f"\0out{at}" for at in range(len(node.outputs))]
    child = program.child(node, nested, node.captures)
    return child.run(captured | dict(zip(names, rest, strict=True)), ())


def _graph_of(node: Node) -> Graph:
    return Graph([node], list(map(Port, node.inputs)), list(map(Port, node.outputs)), {})


def _with_axes(body: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """A body whose last inputs and outputs each have one more axis, of length 1."""
    graph = Graph([*body.nodes], [*body.inputs], [*body.outputs], dict(body.constants))
    for ports, axes in ((graph.inputs, inputs), (graph.outputs, outputs)):
        for at, axis in enumerate(axes, len(ports) - len(axes)):
            inner, outer, name = ports[at].name, f"\0{ports is graph.inputs}{at}", f"\0axis{axis}"
            graph.constants[name], ports[at] = np.array([axis], np.int64), Port(outer)
            if ports is graph.inputs:
                graph.nodes.insert(0, Node("Squeeze", [outer, name], [inner], opset=_OPSET))
            else:
                graph.nodes.append(Node("Unsqueeze", [inner, name], [outer], opset=_OPSET))
    return graph


def _pieces(program: Runnable, whole: Any, axis: int, backward: int) -> Iterator[Any]:
    """Slices of length 1. Halving keeps each step from copying the whole tensor."""
    length = whole.shape[axis]
    if isinstance(whole, np.ndarray):
        yield from (np.split(whole, length, axis) if length else [])[:: -1 if backward else 1]
    elif length == 1:
        yield whole
    elif length:
        node = Node("Split", ["x"], ["a", "b"], {"axis": axis, "num_outputs": 2}, opset=_OPSET)
        halves = program.child(("split", axis), lambda: _graph_of(node)).run({"x": whole}, ())
        for half in halves[:: -1 if backward else 1]:
            yield from _pieces(program, half, axis, backward)


class _Stack:
    """Joins a loop's results in pairs of equal length, so each is copied only log(n) times."""

    def __init__(
        self, program: Runnable, loop: Node, port: Port, axis: int, backward: int = 0
    ) -> None:
        self._program, self._label, self.port = program, loop.label, port
        self._axis, self._backward = axis, backward
        self._join = Node("Concat", ["a", "b"], ["y"], {"axis": axis}, loop.name, opset=_OPSET)
        self._parts: list[Any] = []
        self._shape: tuple[int, ...] | None = None

    @property
    def is_empty(self) -> bool:
        return not self._parts

    def push(self, piece: Any) -> None:
        if self._shape not in (None, piece.shape):
            raise InputError(f"{self._label}: {self.port.name!r} changes its shape between steps")
        self._shape, parts = piece.shape, self._parts
        parts.append(piece)
        while len(parts) > 1 and parts[-1].shape == parts[-2].shape:
            self._merge()

    def _merge(self) -> None:
        pair = self._parts[-2:][:: -1 if self._backward else 1]
        if all(isinstance(part, np.ndarray) for part in pair):
            self._parts[-2:] = [np.concatenate(pair, self._axis)]
        else:
            join = self._program.child(("join", self._axis), lambda: _graph_of(self._join))
            self._parts[-2:] = join.run(dict(zip("ab", pair, strict=True)), ())

    def whole(self) -> Any:
        while len(self._parts) > 1:
            self._merge()
        if self._parts:
            return self._parts[0]
        if self.port.dtype is None:
            raise ModelError(f"{self._label} ran no step, and {self.port.name!r} declares no type")
        shape = [dim if isinstance(dim, int) else 0 for dim in self.port.shape or ()]
        shape.insert(axis_of(self._axis, len(shape) + 1), 0)
        return np.zeros(shape, self.port.dtype)
