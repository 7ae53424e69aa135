"""What is known of a graph before it is planned, which tracing and stages read."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from texelrt.graph.model import Graph, Node
from texelrt.graph.order import needed_nodes, node_reads
from texelrt.runtime.context import Context
from texelrt.runtime.feeds import Pattern

DRAW = "\0draw"  # two words: the number of the run, and a seed for the nodes that have none
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_APPENDING = {  # with the places of their pasts among their inputs
    "Attention": slice(4, 5),
    "Concat": slice(0, 1),
    "GroupQueryAttention": slice(3, 5),
    "MultiHeadAttention": slice(6, 8),
}


def is_control(node: Node) -> bool:
    return not node.domain and node.op_type in ("If", "Loop", "Scan")


def _pasts(nodes: Sequence[Node], outputs: frozenset[str]) -> dict[str, int]:
    """What seems to be a decoder's cache, with the axis along which a node makes it longer."""
    return {
        name: node.attributes.get("axis", -2)
        for node in nodes
        if node.op_type in _APPENDING and not outputs.isdisjoint(node.outputs)
        for name in node.inputs[_APPENDING[node.op_type]]
    }


def has_cache(graph: Graph) -> bool:
    pasts = _pasts(graph.nodes, frozenset(port.name for port in graph.outputs))
    return any(port.name in pasts for port in graph.inputs)


def _for_a_step(pattern: Pattern, shape: tuple[int, ...], grows: int | None) -> Pattern:
    """A batch or a length of 1 is fixed, and so are a past's heads and channels."""
    if grows is None:
        fixed = [size == 1 and axis < 2 for axis, size in enumerate(shape)]
    else:
        fixed = [
            axis != grows % len(shape) and (axis > 0 or size == 1)
            for axis, size in enumerate(shape)
        ]
    return tuple(size if fix else x for size, fix, x in zip(shape, fixed, pattern, strict=True))


class Outline:
    """The nodes of a graph that `outputs` need, given values for the names in `fed`."""

    def __init__(
        self,
        context: Context,
        graph: Graph,
        fed: Collection[str],
        outputs: Sequence[str],
        outer: Outline | None = None,
        captures: Collection[str] = (),
    ) -> None:
        self.context, self.outputs, self.outer = context, list(outputs), outer
        self.output_set = frozenset(outputs)
        self.inputs = [port.name for port in graph.inputs]
        self.inherited = {name for name in captures if outer and outer.is_constant(name)}
        self.constants = {name: x for name, x in graph.constants.items() if name not in fed}
        self.constant_nodes: dict[str, Node] = {}
        self.nodes: list[Node] = []
        for node in needed_nodes(graph, outputs):
            fixed = all(map(self.is_constant, node_reads(node)))
            if fixed and self.is_pure(node):
                self.constant_nodes.update((name, node) for name in node.outputs if name)
            else:
                self.nodes.append(node)
        self.patterns: dict[str, Pattern] = {
            port.name: port.shape
            for port in graph.inputs + graph.optional_inputs
            if port.shape is not None
        }
        if outer:
            self.expect(captures, captures)
        self.last_use = {
            name: at for at, node in enumerate(self.nodes) for name in node_reads(node)
        }
        self.last_use |= dict.fromkeys(outputs, len(self.nodes))
        self._pasts, self._captures = _pasts(self.nodes, self.output_set), tuple(captures)
        self._host_constants: dict[str, Any] = {}
        self._draw: Any = None  # the random state, once a node has asked for it

    def patterns_for(self, values: Mapping[str, Any]) -> Mapping[str, Pattern]:
        """A decoder's step has a plan for one token, in which its products take vectors."""
        patterns = self.patterns
        shapes = {
            name: values[name].shape
            for name in (*self.inputs, *self._captures)
            if len(getattr(values.get(name), "shape", ())) == len(patterns.get(name, ())) > 0
        }
        pasts = {
            name: axis
            for name, axis in self._pasts.items()
            if len(shapes.get(name, ())) > 3
            and not isinstance(patterns[name][axis % len(shapes[name])], int)
        }
        if sum(all(shapes[name]) for name in pasts) < 2:  # keys and values
            return patterns
        return patterns | {
            name: _for_a_step(patterns[name], shape, pasts.get(name))
            for name, shape in shapes.items()
        }

    def is_constant(self, name: str) -> bool:
        return name in self.constants or name in self.constant_nodes or name in self.inherited

    def is_pure(self, node: Node) -> bool:
        """Whether it may be folded. The bodies of branches and loops are judged on their own."""
        return not node.op_type.startswith(_RANDOM) and not is_control(node)

    def start_drawing(self, values: Any) -> None:
        values[DRAW] = self._draw = np.array([0, secrets.randbits(32)], np.uint32)

    def expect(self, names: Collection[str], sources: Collection[str]) -> None:
        """Takes over what the outer program knows of the shapes of `sources`."""
        known = self.outer.patterns if self.outer else {}
        for name, source in zip(names, sources, strict=True):
            if source in known:
                self.patterns.setdefault(name, known[source])

    def constant_on_host(self, name: str) -> Any:
        known, waiting = self._host_constants, [name]
        while waiting:
            last = waiting[-1]
            if last in known:
                waiting.pop()
            elif last in self.constants:
                known[last] = self.constants[last]
            elif self.outer and last in self.inherited:
                known[last] = self.outer.constant_on_host(last)
            elif missing := [n for n in node_reads(self.constant_nodes[last]) if n not in known]:
                waiting += missing
            else:
                node = self.constant_nodes[last]
                known |= self.context.host.run(node, {n: known[n] for n in node_reads(node)})
        return known[name]

    def value(self, name: str, values: Mapping[str, Any]) -> Any:
        return values[name] if name in values else self.constant_on_host(name)
