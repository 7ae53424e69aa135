"""Runs single ops. All of them share one engine, and each keeps its plans for later shapes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from texelrt.backends import HOST, forks
from texelrt.backends.base import Data, Options, Stats
from texelrt.backends.faults import LostDevice
from texelrt.graph.model import Graph, Port
from texelrt.host.nodes import Host
from texelrt.primitives.types import Array, has_gpu_form
from texelrt.runtime import self_check
from texelrt.runtime.context import Context
from texelrt.runtime.forward import TINY, forward, may_forward
from texelrt.runtime.program import Program
from texelrt.runtime.turns import Turns
from texelrt.tensors.held import Held, Placement, wrap
from texelrt.tensors.operators import OPSET, Operator, attribute_key, checked_node

_MOST_WORKSPACES = 4
_MOST_PLANS = 512  # in a workspace, which then starts afresh; that bounds its shaders too
_MOST_PROGRAMS = 256
_NONE: frozenset[str] = frozenset()

stats = Stats()
_workspaces: OrderedDict[Placement, Workspace] = OrderedDict()  # the newest is last
_turns = Turns("an op call")


class Workspace:
    def __init__(self, place: Placement) -> None:
        device, self._strict = place.device, place.strict
        self.plans = 0
        self._options = Options(place.flags, place.half, stats)
        self._programs: OrderedDict[Hashable, tuple[Program, bool]] = OrderedDict()
        self._engine = None
        if device.backend != "host":
            self._engine = self_check.open_engine(device, self._options)

    def run(
        self,
        operator: Operator,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        outputs: int,
    ) -> list[Any]:
        names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
        values = {name: x for name, x in zip(names, operands, strict=True) if name}
        key = operator, outputs, *names, *map(attribute_key, sorted(attributes.items()))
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
    operands: Sequence[Held | Array | None],
    attributes: Mapping[str, Any],
    outputs: int,
) -> list[Any]:
    data = [unwrap(x, place) if isinstance(x, Held) else x for x in operands]
    results = _turns.take(_run, place, operator, data, attributes, outputs)
    # A result on the host may be a view of an operand that the caller can change.
    return [wrap(x.copy() if isinstance(x, np.ndarray) else x, place) for x in results]


def unwrap(tensor: Held, place: Placement) -> Data:
    """What an engine at `place` can read. From another place, it is copied through the host."""
    data, found = tensor._held
    if found is place:
        return data
    if not isinstance(data, np.ndarray):
        return data if found and found.key == place.key else data.numpy()
    if data.size >= TINY and place.device is not HOST and has_gpu_form(data.dtype):
        data = upload(data, place)
        tensor._held = data, place
    return data


def upload(array: Array, place: Placement) -> Any:
    """The array as the device's result. It comes with another shape, so a kernel must write it."""
    other = array[None] if array.ndim == 1 else array.reshape(-1)
    operands = other, np.array(array.shape, np.int64)
    return _turns.take(_run, place, Operator("Reshape"), operands, {"allowzero": 1}, 1)[0]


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
    turns.renew()
    _workspaces.clear()


forks.on_fork(_turns, _after_fork)


def _graph(
    operator: Operator, inputs: list[str], attributes: Mapping[str, Any], outputs: int
) -> Graph:
    """Its inputs have no shapes, so plans serve all."""
    results = [f"y{at}" for at in range(outputs)]
    fed, made = ([Port(n) for n in names if n] for names in (inputs, results))
    return Graph([checked_node(operator, inputs, attributes, results)], fed, made, {})
