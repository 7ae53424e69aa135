"""Runs a graph as stages on the device, with the host between them where it must be."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from texelrt.errors import UnsupportedError
from texelrt.graph.model import Graph, Node
from texelrt.runtime.context import Context
from texelrt.runtime.feeds import Pattern
from texelrt.runtime.host import node_reads
from texelrt.runtime.stage import Stage
from texelrt.runtime.trace import Tracer

_MOST_STAGES = 24  # kept for each place where a stage starts
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def on_host(value: Any) -> Any:
    return value.numpy() if hasattr(value, "storage") else value


class Program:
    """The nodes of a graph that `outputs` need, given values for the names in `fed`."""

    def __init__(
        self, context: Context, graph: Graph, fed: Collection[str], outputs: Sequence[str]
    ) -> None:
        self.context, self.outputs = context, list(outputs)
        self.constants = {name: x for name, x in graph.constants.items() if name not in fed}
        self.constant_nodes: dict[str, Node] = {}
        self.nodes: list[Node] = []
        for node in _needed(graph, outputs):
            fixed = all(n in self.constants or n in self.constant_nodes for n in node_reads(node))
            if fixed and self.is_pure(node):
                self.constant_nodes.update((name, node) for name in node.outputs if name)
            else:
                self.nodes.append(node)
        self.patterns: dict[str, Pattern] = {
            port.name: port.shape
            for port in graph.inputs + graph.optional_inputs
            if port.shape is not None
        }
        self._last_use = {
            name: at for at, node in enumerate(self.nodes) for name in node_reads(node)
        }
        self._last_use |= dict.fromkeys(outputs, len(self.nodes))
        self._stages: dict[tuple[int, str | None], list[Stage]] = {}
        self._host_constants: dict[str, Any] = {}

    def is_pure(self, node: Node) -> bool:
        return not node.op_type.startswith(_RANDOM)

    def results_of(self, tracer: Tracer, end: int) -> dict[str, Any]:
        """What a stage that stops before the node at `end` must leave for the rest."""
        results = {
            name: value
            for name, value in tracer.results.items()
            if self._last_use.get(name, -1) >= end and name not in self.constant_nodes
        }
        if end == len(self.nodes):
            fixed = (n for n in self.outputs if n in self.constants or n in self.constant_nodes)
            results |= {name: tracer.known(name) for name in fixed}
        return results

    def constant_on_host(self, name: str) -> Any:
        waiting = [name]
        while waiting:
            if waiting[-1] in self.constants or waiting[-1] in self._host_constants:
                waiting.pop()
                continue
            node = self.constant_nodes[waiting[-1]]
            known = {
                n: self._host_constants.get(n, self.constants.get(n)) for n in node_reads(node)
            }
            if missing := [
                n for n in known if n not in self.constants and n not in self._host_constants
            ]:
                waiting += missing
            else:
                self._host_constants |= self.context.host.run(node, known)
        return self._host_constants.get(name, self.constants.get(name))

    def run(
        self,
        values: dict[str, Any],
        for_host: Collection[str],
        watch: Callable[[Stage, list[int], Mapping[str, Any]], None] | None = None,
    ) -> list[Any]:
        """Outputs not named in `for_host` may stay on the device. `watch` sees each stage first."""
        if self.context.engine is None:
            return self._run_all_on_host(values)
        start, answer = 0, None
        while True:
            stage, symbols = self.stage(start, answer, values)
            if watch:
                watch(stage, symbols, values)
            stage.run(symbols, values, for_host)
            if stage.end == len(self.nodes):
                return [on_host(values[n]) if n in for_host else values[n] for n in self.outputs]
            start, answer = stage.end, stage.question
            if stage.refusal is not None:
                self._announce(self.nodes[start], stage.refusal)
                self._run_on_host(self.nodes[start], values)
                start += 1
            if not answer:
                self._drop_dead(values, start)

    def stage(
        self, start: int, answer: str | None, values: Mapping[str, Any]
    ) -> tuple[Stage, list[int]]:
        stages = self._stages.setdefault((start, answer), [])
        for at, stage in enumerate(stages):
            symbols = stage.match(values)
            if symbols is not None:
                if at:
                    stages.insert(0, stages.pop(at))
                return stage, symbols
        stage = Stage(self, start, values)
        stages.insert(0, stage)
        if len(stages) > _MOST_STAGES:
            stages.pop().close()
        symbols = stage.match(values)
        assert symbols is not None
        return stage, symbols

    def _announce(self, node: Node, reason: str) -> None:
        if self.context.strict:
            raise UnsupportedError(
                f"{node.label} would run on the host, which strict forbids: {reason}"
            )
        if node not in self.context.announced:
            self.context.announced.add(node)
            warnings.warn(f"{node.label} runs on the host: {reason}", stacklevel=4)

    def _run_on_host(self, node: Node, values: dict[str, Any]) -> None:
        inputs = {
            name: on_host(values[name]) if name in values else self.constant_on_host(name)
            for name in node_reads(node)
        }
        values.update(self.context.host.run(node, inputs))
        self.context.stats.host_nodes += 1

    def _run_all_on_host(self, values: dict[str, Any]) -> list[Any]:
        for at, node in enumerate(self.nodes):
            self._run_on_host(node, values)
            for name in node_reads(node):
                if self._last_use[name] == at:
                    values.pop(name, None)
        return [values[n] if n in values else self.constant_on_host(n) for n in self.outputs]

    def _drop_dead(self, values: dict[str, Any], start: int) -> None:
        for name in [name for name in values if self._last_use.get(name, -1) < start]:
            del values[name]

    def close(self) -> None:
        for stages in self._stages.values():
            for stage in stages:
                stage.close()
        self._stages.clear()


def _needed(graph: Graph, outputs: Sequence[str]) -> list[Node]:
    wanted, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node_reads(node))
            nodes.append(node)
    return nodes[::-1]
