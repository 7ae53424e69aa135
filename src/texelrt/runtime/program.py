"""Runs a graph as stages on the device, with the host between them where it must be."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from texelrt.errors import TexelError
from texelrt.graph.model import Graph, Node
from texelrt.host.nodes import node_reads, on_host
from texelrt.plan.flat import Reported
from texelrt.plan.status import NotAnAppend, Overflow
from texelrt.runtime.context import Context
from texelrt.runtime.control import is_control, run_nested
from texelrt.runtime.feeds import Pattern
from texelrt.runtime.saved import SavedPlans
from texelrt.runtime.stage import SavedStage, Stage
from texelrt.runtime.support import announce, note_hosted
from texelrt.runtime.trace import DRAW, Tracer

_MOST_STAGES = 24  # kept for each place where a stage starts
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")

Watch: TypeAlias = Callable[[Stage, list[int], Mapping[str, Any]], None]


class Program:
    """The nodes of a graph that `outputs` need, given values for the names in `fed`."""

    def __init__(
        self,
        context: Context,
        graph: Graph,
        fed: Collection[str],
        outputs: Sequence[str],
        outer: Program | None = None,
        captures: Collection[str] = (),
    ) -> None:
        self.context, self.outputs, self.outer = context, list(outputs), outer
        self.output_set = frozenset(outputs)
        self.inputs = [port.name for port in graph.inputs]
        self.inherited = {name for name in captures if outer and outer.is_constant(name)}
        self.constants = {name: x for name, x in graph.constants.items() if name not in fed}
        self.constant_nodes: dict[str, Node] = {}
        self.nodes: list[Node] = []
        for node in _needed(graph, outputs):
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
        self._last_use = {
            name: at for at, node in enumerate(self.nodes) for name in node_reads(node)
        }
        self._last_use |= dict.fromkeys(outputs, len(self.nodes))
        self._dying: list[list[str]] = [[] for _ in range(len(self.nodes) + 1)]
        for name, at in self._last_use.items():
            self._dying[at].append(name)
        self._children: dict[Hashable, Program] = {}
        self._watch: Watch | None = None
        self.saved: SavedPlans | None = None  # of the whole model's program
        self._stages: dict[tuple[int, str | None], list[Stage]] = {}
        self._host_constants: dict[str, Any] = {}
        self._draw: Any = None  # the random state, once a node has asked for it

    def is_constant(self, name: str) -> bool:
        return name in self.constants or name in self.constant_nodes or name in self.inherited

    def is_pure(self, node: Node) -> bool:
        """Whether it may be folded. The bodies of branches and loops are judged on their own."""
        return not node.op_type.startswith(_RANDOM) and not is_control(node)

    def start_drawing(self, values: Any) -> None:
        values[DRAW] = self._draw = np.array([0, secrets.randbits(32)], np.uint32)

    def child(
        self, key: Hashable, make: Callable[[], Graph], captures: Collection[str] = ()
    ) -> Program:
        """The program of a graph inside this one. It is kept, and its plans with it."""
        if key not in self._children:
            graph = make()
            outputs = [port.name for port in graph.outputs]
            self._children[key] = Program(self.context, graph, (), outputs, self, captures)
        self._children[key]._watch = self._watch
        return self._children[key]

    def expect(self, names: Collection[str], sources: Collection[str]) -> None:
        """Takes over what the outer program knows of the shapes of `sources`."""
        known = self.outer.patterns if self.outer else {}
        for name, source in zip(names, sources, strict=True):
            if source in known:
                self.patterns.setdefault(name, known[source])

    def results_of(self, tracer: Tracer, end: int) -> dict[str, Any]:
        """What a stage that stops before the node at `end` must leave for the rest."""
        results = {
            name: value
            for name, value in tracer.results.items()
            if self._last_use.get(name, -1) >= end and name not in self.constant_nodes
        }
        if end == len(self.nodes):
            fixed = filter(self.is_constant, self.outputs)
            results |= {name: tracer.known(name) for name in fixed}
        return results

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

    def run(
        self, values: dict[str, Any], for_host: Collection[str], watch: Watch | None = None
    ) -> list[Any]:
        """Outputs not named in `for_host` may stay on the device. `watch` sees each stage first."""
        if self.outer is None:
            self._watch = watch
        if self.context.engine is None:
            return self._run_all_on_host(values)
        if self._draw is not None:
            values[DRAW] = self._draw = self._draw + np.array([1, 0], np.uint32)
        start, answer = 0, None
        while True:
            stage, symbols = self.stage(start, answer, values)
            try:
                if stage.growths and stage.make_room(symbols, values):
                    if (roomier := stage.match(values)) is None:
                        continue
                    symbols = roomier
                if self._watch:
                    self._watch(stage, symbols, values)
                stage.run(symbols, values, for_host)
            except Reported:  # by a saved plan; one that is traced can name the node
                self.saved = None
                self._stages[start, answer].remove(stage)
                stage.close()
                continue
            except (Overflow, NotAnAppend) as reason:
                self._stages[start, answer].remove(stage)
                stage.close()
                self._learn(reason, stage.repeatable)
                continue
            if stage.end == len(self.nodes):
                break
            end, answer = stage.end, stage.question
            if stage.refusal is not None:
                node = self.nodes[end]
                if not (stage.repeats or is_control(node)):
                    note_hosted(self.context, node, stage.refusal)
                self._run_apart(node, values, stage.repeats)
                end += 1
            self._drop_dead(values, start, end)
            start = end
        if self.context.unannounced and self.outer is None:
            announce(self.context)
        if self.context.overflowed and self.outer is None:
            self.context.warn_of_overflow()
        return [on_host(values[n]) if n in for_host else values[n] for n in self.outputs]

    def _learn(self, reason: Overflow | NotAnAppend, repeatable: bool) -> None:
        """So that the stage is planned in another way, and can run again."""
        if isinstance(reason, Overflow):
            self.context.widen(reason)
        else:
            self.context.appends = False
        if not repeatable:
            self.context.overflowed.clear()
            raise TexelError(
                f"{reason}, and the run cannot be repeated, since it has changed a state that it "
                "reads; later calls are planned without this fault"
            ) from None

    def stage(
        self, start: int, answer: str | None, values: Mapping[str, Any]
    ) -> tuple[Stage, list[int]]:
        stages = self._stages.setdefault((start, answer), [])
        for at, stage in enumerate(stages):
            symbols = stage.match(values)
            if symbols is not None and not (self._watch and type(stage) is SavedStage):
                if at:
                    stages[: at + 1] = stage, *stages[:at]
                return stage, symbols
        saved = None if start or answer or self._watch else self.saved
        stage = (saved and saved.find(self, values)) or Stage(self, start, values)
        stages.insert(0, stage)
        if saved and self._draw is None:
            saved.keep(stage)
        if len(stages) > _MOST_STAGES:
            stages.pop().close()
        symbols = stage.match(values)
        assert symbols is not None
        return stage, symbols

    def _run_apart(self, node: Node, values: dict[str, Any], repeats: bool = False) -> None:
        if repeats or is_control(node):
            results = zip(node.outputs, run_nested(self, node, values), strict=False)
            values.update((name, result) for name, result in results if name)
        else:
            inputs = {name: on_host(self.value(name, values)) for name in node_reads(node)}
            values.update(self.context.host.run(node, inputs))
            self.context.stats.host_nodes += 1

    def _run_all_on_host(self, values: dict[str, Any]) -> list[Any]:
        for at, node in enumerate(self.nodes):
            self._run_apart(node, values)
            self._drop_dead(values, at, at + 1)
        return [self.value(name, values) for name in self.outputs]

    def _drop_dead(self, values: dict[str, Any], start: int, end: int) -> None:
        for names in self._dying[start:end]:
            for name in names:
                values.pop(name, None)

    def close(self) -> None:
        for stages in self._stages.values():
            while stages:
                stages.pop().close()
        while self._children:
            self._children.popitem()[1].close()


def _needed(graph: Graph, outputs: Sequence[str]) -> list[Node]:
    wanted, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node_reads(node))
            nodes.append(node)
    return nodes[::-1]
