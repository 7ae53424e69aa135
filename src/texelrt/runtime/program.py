"""Runs a graph as stages on the device, with the host between them where it must be."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from texelrt import pauses
from texelrt.errors import DeviceError, TexelError
from texelrt.graph.model import Graph, Node
from texelrt.graph.order import node_reads
from texelrt.host.nodes import on_host
from texelrt.plan.flat import Reported
from texelrt.plan.status import NotAnAppend, Overflow
from texelrt.runtime.context import Context
from texelrt.runtime.control import run_nested
from texelrt.runtime.feeds import lookalikes
from texelrt.runtime.outline import DRAW, Outline, is_control
from texelrt.runtime.replanning import NEAR, Demand
from texelrt.runtime.saved import SavedPlans
from texelrt.runtime.stage import Stage
from texelrt.runtime.support import announce, note_hosted

_MOST_STAGES = 24  # kept for each place where a stage starts

Watch: TypeAlias = Callable[[Stage, list[int], Mapping[str, Any]], None]


class Program(Outline):
    """An outline that runs. It keeps its stages, and the programs of the graphs inside it."""

    def __init__(
        self,
        context: Context,
        graph: Graph,
        fed: Collection[str],
        outputs: Sequence[str],
        outer: Program | None = None,
        captures: Collection[str] = (),
    ) -> None:
        super().__init__(context, graph, fed, outputs, outer, captures)
        self._dying: list[list[str]] = [[] for _ in range(len(self.nodes) + 1)]
        for name, at in self.last_use.items():
            self._dying[at].append(name)
        self._children: dict[Hashable, Program] = {}
        self._watch: Watch | None = None
        self.saved: SavedPlans | None = None  # of the whole model's program
        self._stages: dict[tuple[int, str | None], list[Stage]] = {}
        self._demands: defaultdict[tuple[int, str | None], Demand] = defaultdict(Demand)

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
        start, awaited, traced = 0, None, bool(self._watch)
        while True:
            stage, symbols = self.stage(start, awaited, values, traced)
            try:
                if stage.growths and stage.make_room(symbols, values):
                    if (roomier := stage.match(values)) is None:
                        continue
                    symbols = roomier
                if self._watch:
                    self._watch(stage, symbols, values)
                stage.run(symbols, values, for_host)
            except Reported:  # a stage that is traced can name the node
                traced = True
                self._stages[start, awaited].remove(stage)
                stage.close()
                continue
            except (Overflow, NotAnAppend) as reason:
                self._stages[start, awaited].remove(stage)
                stage.close()
                self._learn(reason, stage.repeatable)
                continue
            if stage.end == len(self.nodes):
                break
            end, awaited = stage.end, stage.awaited
            if stage.refusal is not None:
                node = self.nodes[end]
                if not (stage.loops or is_control(node)):
                    note_hosted(self.context, node, stage.refusal)
                self._run_apart(node, values, stage.loops)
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
        self.context.replanner.cancel()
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
        self,
        start: int,
        awaited: str | None,
        values: Mapping[str, Any],
        traced: bool = False,
        near: bool = False,
    ) -> tuple[Stage, list[int]]:
        """With `near`, one that was planned for sizes like these. Otherwise any that is right."""
        stages = self._stages.setdefault((start, awaited), [])
        if self.context.replanner.job:
            self._adopt(start, awaited)
        stage, symbols = self._nearest(stages, values, traced)
        if stage and stage.distance == 1:
            return stage, symbols
        if stage and not (near or self._watch):
            self._replan(stage, symbols, awaited, values)
        elif not stage or stage.distance > NEAR:
            self.context.replanner.cancel()
            saved = None if start or awaited or traced else self.saved
            stage = (saved and saved.find(self, values)) or self._planned(start, saved, values)
            self._add(stages, stage)
            found = stage.match(values)
            assert found is not None
            return stage, found
        return stage, symbols

    def _nearest(
        self, stages: list[Stage], values: Mapping[str, Any], traced: bool
    ) -> tuple[Stage | None, list[int]]:
        best: tuple[Stage | None, list[int]] = None, []
        place, least = 0, math.inf
        for at, stage in enumerate(stages):
            symbols = stage.match(values)
            if symbols is None or (traced and not stage.is_traced):
                continue
            if stage.distance < least:
                best, place, least = (stage, symbols), at, stage.distance
            if least == 1:
                break
        if place:
            stages[: place + 1] = stages[place], *stages[:place]
        return best

    def _planned(self, start: int, saved: SavedPlans | None, values: Mapping[str, Any]) -> Stage:
        stage = Stage(self, start, values)
        if saved and self._draw is None:
            saved.keep(stage)
        if pauses.in_background():
            stage.forget_trace()
        return stage

    def _add(self, stages: list[Stage], stage: Stage) -> None:
        stages.insert(0, stage)
        if len(stages) > _MOST_STAGES:
            stages.pop().close()
            self.context.trim()

    def _replan(
        self, stage: Stage, symbols: list[int], awaited: str | None, values: Mapping[str, Any]
    ) -> None:
        start, replanner, sizes = stage.start, self.context.replanner, stage.steering.sizes
        demand = self._demands[start, awaited]
        if replanner.is_free() and demand.is_enough(tuple(sizes(symbols)), stage.distance):
            saved = None if start or awaited else self.saved
            work = partial(self._planned, start, saved, lookalikes(values))
            replanner.start((self, start, awaited), work)

    def _adopt(self, start: int, awaited: str | None) -> None:
        stage: Stage | None = self.context.replanner.collect((self, start, awaited))
        if stage and stage.executable:
            with contextlib.suppress(DeviceError):  # no room for weights in another layout
                stage.loaded.load()
                self._add(self._stages[start, awaited], stage)

    def _run_apart(self, node: Node, values: dict[str, Any], loops: bool = False) -> None:
        if loops or is_control(node):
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
        self.context.replanner.cancel()
        for stages in self._stages.values():
            while stages:
                stages.pop().close()
        while self._children:
            self._children.popitem()[1].close()
