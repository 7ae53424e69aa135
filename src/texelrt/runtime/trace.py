"""Lowers a graph's nodes to tensors, until one needs the host or a value from the device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from texelrt.errors import UnsupportedError
from texelrt.graph.model import Node
from texelrt.graph.order import node_reads
from texelrt.pauses import pause
from texelrt.plan.updates import writes_in_place
from texelrt.primitives.loops import Body, loop
from texelrt.primitives.tensor import Tensor, constant
from texelrt.primitives.types import Array
from texelrt.runtime.contents import contents
from texelrt.runtime.feeds import Feeds
from texelrt.runtime.lowering import Lowerer
from texelrt.runtime.outline import DRAW, Outline
from texelrt.sizes.size import Dim, Scope


class NeedsValues(Exception):
    """A lowering needs the values of a tensor that only the device can compute."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor


def _read_back_name(position: int, ordinal: int) -> str:
    """For the nth tensor whose values the node at a position needs."""
    return f"\0{position}:{ordinal}"  # a model's names hold no NUL


class Tracer(Lowerer):
    def __init__(self, program: Outline, values: Mapping[str, Any]) -> None:
        super().__init__()
        self.program, self.values = program, values
        self.has_teams = not program.context.engine or program.context.engine.target.cooperates
        self.scope = Scope()
        self.scope.steering = {} if program.context.replans else None
        self.feeds = Feeds(self.scope, program.context.literal_sizes)
        self._patterns = program.patterns_for(values)
        # A tensor, or what the host folded, which need not have a GPU form.
        self.results: dict[str, Any] = {}
        self.fed: dict[str, Tensor] = {}
        self._position = self._asked = 0
        self._draws: Counter[Node | None] = Counter()
        self._outer: Tracer | None = None

    def step(self, position: int) -> None:
        """Lowers the program's next node. Raises NeedsValues, or UnsupportedError for the host."""
        pause()
        self._position, self._asked = position, 0
        node = self.program.nodes[position]
        for name in node_reads(node):
            self._prepare_constant(name)
        self._lower_or_fold(node)

    def known(self, name: str) -> Any:
        """What a name that is not fed stands for."""
        if self.program.outer and name in self.program.inherited:
            self._outer = self._outer or Tracer(self.program.outer, {})
            return self._outer.known(name)
        self._prepare_constant(name)
        return self.results[name] if name in self.results else self.program.constants[name]

    def _prepare_constant(self, name: str) -> None:
        """Nodes that depend only on constants are lowered in whichever stage needs them."""
        waiting = [name]
        while waiting:
            node = self.program.constant_nodes.get(waiting[-1])
            if node is None or waiting[-1] in self.results:
                waiting.pop()
            elif more := [
                n
                for n in node_reads(node)
                if n in self.program.constant_nodes and n not in self.results
            ]:
                waiting += more
            else:
                self._lower_or_fold(node, constant=True)

    def _lower_or_fold(self, node: Node, constant: bool = False) -> None:
        try:
            outputs = self.lower(
                node, [self.tensor(name) if name else None for name in node.inputs]
            )
            self.results.update((n, x) for n, x in zip(node.outputs, outputs, strict=False) if n)
        except (UnsupportedError, NeedsValues) as error:
            if isinstance(error, NeedsValues) and not constant:
                raise
            inputs = {name: self._fixed(name, constant) for name in node_reads(node)}
            if any(value is None for value in inputs.values()) or not self.program.is_pure(node):
                raise
            self.results.update(self.program.context.fold(node, inputs, constant))

    def _fixed(self, name: str, constant: bool) -> Any:
        """The value of a constant or of shape arithmetic; else None."""
        if name not in self.results and name in self.values:
            return None
        value = self.known(name)
        if not isinstance(value, Tensor):
            return value
        array = contents(value, from_feeds=False)
        if array is None:
            return self.program.constant_on_host(name) if constant else None
        number = float if value.type == "f32" else int
        return (
            np.array(list(map(number, array.flat)), value.dtype).reshape(array.shape)
            if array.dtype == object
            else array
        )

    def tensor(self, name: str) -> Tensor:
        if name not in self.results and name in self.values:
            if name not in self.fed:
                pattern = self._patterns.get(name)
                self.fed[name] = self.feeds.tensor(name, self.values[name], pattern)
            return self.fed[name]
        value = self.known(name)
        if not isinstance(value, Tensor | np.ndarray):
            raise UnsupportedError("sequences, maps and optional values have no GPU form")
        return value if isinstance(value, Tensor) else constant(value)

    def repeat(self, turns: Dim, first: Tensor, row_size: Dim, body: Body) -> Tensor | None:
        engine = self.program.context.engine
        if engine is None or not writes_in_place(engine.target):
            return None
        if turns * row_size * first.dtype.itemsize > engine.target.capabilities.binding_bytes:
            return None
        self.loops.append(loop(turns, first, body))
        return self.loops[-1].rows

    def draw(self, seeded: Node | None) -> tuple[Tensor, int]:
        """The run's random state, and a stream. Nodes that have one seed draw the same numbers."""
        if DRAW not in self.values:
            self.program.start_drawing(self.values)
        self._draws[seeded] += 1
        return self.tensor(DRAW), self._draws[seeded] + (0 if seeded else self._position << 12)

    def contents(self, tensor: Tensor, from_data: bool) -> Array:
        name = _read_back_name(self._position, self._asked)
        self._asked += 1
        if name in self.values:
            return self.feeds.contents(name, self.values[name], self.tensor(name).shape)
        array = contents(tensor, from_feeds=not from_data)
        if array is None:
            raise NeedsValues(name, tensor)
        return array
