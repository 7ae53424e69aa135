"""Runs single ops. All of them share one engine, and each keeps its plans for later shapes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from texelrt import backends
from texelrt.backends import forks
from texelrt.backends.base import Options, Stats
from texelrt.backends.faults import LostDevice
from texelrt.errors import InputError
from texelrt.graph.convert import node_proto
from texelrt.graph.model import Graph, Node, Port
from texelrt.graph.reader import Namespace, Reader
from texelrt.graph.tensors import Tensors
from texelrt.host.forward import forward, may_forward
from texelrt.host.nodes import Host
from texelrt.primitives.types import Array
from texelrt.runtime.context import Context
from texelrt.runtime.program import Program
from texelrt.runtime.turns import Turns
from texelrt.tensors.tensor import Placement, Tensor, unwrap, wrap

OPSET = 25  # fixed, so that a newer onnx does not change what a call means
_MOST_WORKSPACES = 4
_MOST_PLANS = 512  # in a workspace, which then starts afresh; that bounds its shaders too
_MOST_PROGRAMS = 256
_NONE: frozenset[str] = frozenset()

stats = Stats()
_workspaces: OrderedDict[Placement, Workspace] = OrderedDict()  # the newest is last
_inherited: list[Workspace] = []  # from before a fork; dropping one would call its driver
_turns = Turns("an op call")


@dataclass(frozen=True)
class Operator:
    op_type: str
    domain: str = ""
    opset: int = OPSET


class Workspace:
    def __init__(self, place: Placement) -> None:
        device, self._strict = place.device, place.strict
        self.plans = 0
        self._options = Options(place.flags, place.half, stats)
        self._programs: OrderedDict[Hashable, tuple[Program, bool]] = OrderedDict()
        self._engine = None
        if device.backend != "host":
            module = backends.backend_module(device.backend)
            self._engine = module.open_engine(device, self._options)

    def run(
        self,
        operator: Operator,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        outputs: int,
    ) -> list[Any]:
        names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
        values = {name: x for name, x in zip(names, operands, strict=True) if name}
        key = operator, outputs, *names, *map(_attribute_key, sorted(attributes.items()))
        if key not in self._programs:
            self._programs[key] = self._program(_graph(operator, names, attributes, outputs))
        self._programs.move_to_end(key)
        program, tiny = self._programs[key]
        stats.dispatches = stats.host_nodes = 0
        before = stats.plans_built
        try:
            return (tiny and forward(program, values)) or program.run(values, _NONE)
        finally:
            self.plans += stats.plans_built - before

    def _program(self, graph: Graph) -> tuple[Program, bool]:
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs.pop(next(iter(self._programs)))[0].close()
        context = Context(self._engine, self._options, self._strict, Host({"": OPSET}))
        fed, outputs = ([port.name for port in ports] for ports in (graph.inputs, graph.outputs))
        return Program(context, graph, fed, outputs), may_forward(graph, context)

    def close(self) -> None:
        for program, _ in self._programs.values():
            program.close()
        if self._engine:
            self._engine.close()


def run(
    place: Placement,
    operator: Operator,
    operands: Sequence[Tensor | Array | None],
    attributes: Mapping[str, Any],
    outputs: int,
) -> list[Any]:
    data = [unwrap(x, place) if isinstance(x, Tensor) else x for x in operands]
    results = _turns.take(_run, place, operator, data, attributes, outputs)
    # A result on the host may be a view of an operand that the caller can change.
    return [wrap(x.copy() if isinstance(x, np.ndarray) else x, place) for x in results]


def upload(array: Array, place: Placement) -> Any:
    """The array as the device's result. It comes with another shape, so a kernel must write it."""
    other = array[None] if array.ndim == 1 else array.reshape(-1)
    operands = other, np.array(array.shape, np.int64)
    return _turns.take(_run, place, Operator("Reshape"), operands, {}, 1)[0]


def release() -> None:
    _turns.take(_trim, 0)


def _run(place: Placement, *call: Any) -> list[Any]:
    if place not in _workspaces:
        _trim(_MOST_WORKSPACES - 1)
        _workspaces[place] = Workspace(place)
    _workspaces.move_to_end(place)
    workspace = _workspaces[place]
    try:
        results = workspace.run(*call)
    except LostDevice:
        _workspaces.pop(place).close()  # so that the next call opens the device afresh
        raise
    if workspace.plans > _MOST_PLANS:
        _workspaces.pop(place).close()
    return results


def _trim(most: int) -> None:
    while len(_workspaces) > most:
        _workspaces.popitem(last=False)[1].close()


def _after_fork(turns: Turns) -> None:
    """The child lacks the thread whose turn it may be, and must leave the engines alone."""
    global _turns
    _turns = Turns("an op call")
    forks.on_fork(_turns, _after_fork)
    _inherited.extend(_workspaces.values())
    _workspaces.clear()


forks.on_fork(_turns, _after_fork)


def _attribute_key(item: tuple[str, Any]) -> Hashable:
    name, value = item
    if isinstance(value, np.ndarray):
        return name, value.dtype, value.shape, value.tobytes()
    return name, repr(value)


def _graph(
    operator: Operator, inputs: list[str], attributes: Mapping[str, Any], outputs: int
) -> Graph:
    """One node, checked as a model's would be. Its inputs have no shapes, so plans serve all."""
    results = [f"y{at}" for at in range(outputs)]
    node = Node(operator.op_type, inputs, results, dict(attributes), "call", operator.domain)
    node.opset = operator.opset
    try:
        proto: onnx.NodeProto = node_proto(node)
    except (TypeError, ValueError) as error:
        raise InputError(f"{operator.op_type} cannot take these attributes: {error}") from None
    fed, made = ([Port(n, "", None, None) for n in names if n] for names in (inputs, results))
    graph = Graph([], fed, made, {})
    Reader(Tensors()).add_nodes(graph, [proto], Namespace({operator.domain: operator.opset}))
    return graph
