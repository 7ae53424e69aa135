"""A stage: the nodes that run on the device in one submit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from texelrt.backends.base import Executable
from texelrt.errors import UnsupportedError
from texelrt.ops.control import Repeats
from texelrt.plan import loops
from texelrt.plan.flat import FlatPlan
from texelrt.plan.plan import Plan
from texelrt.plan.updates import Updates, plan_updates, writes_in_place
from texelrt.primitives.tensor import Fed, Known, Tensor, Update
from texelrt.runtime.contents import contents
from texelrt.runtime.feeds import Feeds
from texelrt.runtime.growth import Growth, Prefix, add_presents, as_prefix, make_room
from texelrt.runtime.loading import Loaded
from texelrt.runtime.outline import Outline
from texelrt.runtime.pieces import InPieces
from texelrt.runtime.replanning import Steering
from texelrt.runtime.trace import NeedsValues, Tracer
from texelrt.sizes.size import Scope, Size, hint, is_multiple, product
from texelrt.sizes.table import checker, evaluator


class Stage:
    is_traced = True  # whether it can tell which node a kernel belongs to

    def __init__(self, program: Outline, start: int, values: Mapping[str, Any]) -> None:
        tracer = Tracer(program, values)
        self.program, self.traced = program, tracer.results
        self.start = self.end = start
        self.awaited: str | None = None  # the tensor that the next stage needs read back
        self.refusal: str | None = None  # why the node at `end` was not lowered
        self.loops = False  # whether that is because it holds a loop
        asked = self._trace(tracer, len(program.nodes))
        self.refused = None if self.refusal is None else program.nodes[self.end]
        self._copies: dict[str, str] = {}
        self._on_host: dict[str, Callable[[Sequence[int]], Any]] = {}
        self._outputs: dict[str, int] = {}
        computed: dict[Tensor, int] = {}
        results = _results(program, tracer, self.end) | asked
        updates = self._plan_updates(results, tracer)
        grown = {growth.present for growth in self.growths}
        for name, value in results.items():
            if name not in grown and not self._needs_no_device(name, value, tracer.scope):
                self._outputs[name] = computed.setdefault(value, len(computed))
            if isinstance(value, Tensor):
                program.patterns[name] = tuple(
                    d if isinstance(d, int) else f"{start}:{d}" for d in value.shape
                )
        self.plan: Plan | None = None
        self.executable: Executable | None = None
        self._inputs: list[str] = []
        if computed or updates.writes:
            self.plan, self.loaded = program.context.load(tracer.scope, list(computed), updates)
            self.executable = self.loaded
            if self.plan.cuts.pieces:
                self.executable = InPieces(self.loaded, self.plan, list(computed))
            self._inputs = [t.source.name for t in self.plan.inputs if isinstance(t.source, Fed)]
        self._count, self.repeatable = len(computed), updates.repeatable
        self._has_prefixes = bool(tracer.feeds.roomy)
        self._feeds, self._holds = tracer.feeds, checker(tracer.scope)
        steering = list(tracer.scope.steering or ())
        self.steering = Steering(evaluator(tracer.scope, steering), list(map(hint, steering)))
        self.distance = 1.0  # of the last inputs that it matched
        tracer.values = {}  # the plan refers to its tracer, and must not keep this run's arrays
        self._last: list[int] | None = None
        self._resident: tuple[Collection[str] | None, list[bool]] = None, []

    def _trace(self, tracer: Tracer, count: int) -> dict[str, Tensor]:
        try:
            while self.end < count:
                tracer.step(self.end)
                self.end += 1
        except NeedsValues as needed:
            self.awaited = needed.name
            return {needed.name: needed.tensor}
        except UnsupportedError as error:
            self.refusal, self.loops = str(error), isinstance(error, Repeats)
        return {}

    def _plan_updates(self, results: Mapping[str, Any], tracer: Tracer) -> Updates:
        """Finds the results that are written to the memory of an input, or could be next time."""
        program, roomy = self.program, tracer.feeds.roomy
        assert program.context.engine is not None
        target = program.context.engine.target
        tensors = {name: x for name, x in results.items() if isinstance(x, Tensor)}
        appends: dict[str, Update] = {}
        if program.context.appends and program.outer is None and writes_in_place(target):
            fed = {tracer.fed[name] for name in program.inputs if name in tracer.fed}
            appends = {
                name: x.source
                for name, x in tensors.items()
                if name in program.output_set
                and isinstance(x.source, Update)
                and _may_grow(x, x.source, fed)
            }
        room = [
            u.base
            for u in appends.values()
            if u.base in roomy and tracer.values[roomy[u.base]].axis == u.axis
        ]
        repeated = loops.needed(tracer.loops, tensors.values())
        roots = dict.fromkeys([*tensors.values(), *loops.assigned(repeated)])
        updates = plan_updates(roots, target, room)
        self.growths = [
            Growth(roomy[update.base], name)
            for name, update in appends.items()
            if tensors[name].source is not update
        ]
        self._axes = {n: u.axis for n, u in appends.items() if tensors[n].source is u}
        self._lengths = evaluator(
            tracer.scope, [tensors[name].shape[appends[name].axis or 0] for _, name in self.growths]
        )
        writes = (write for write in updates.writes.values() if not write.appends)
        self._written = {w.after.source.name for w in writes if isinstance(w.after.source, Fed)}
        loops.add_writes(updates, repeated)
        return updates

    def _needs_no_device(self, name: str, value: Any, scope: Scope) -> bool:
        if not isinstance(value, Tensor):
            self._on_host[name] = lambda symbols: _frozen(value)
        elif isinstance(value.source, Fed):
            self._copies[name] = value.source.name
        elif value.empty:
            shape = evaluator(scope, value.shape)
            self._on_host[name] = lambda symbols: np.zeros(shape(symbols), value.dtype)
        elif (array := _sizes_or_constant(value)) is None:
            return False
        elif array.dtype == object:
            sizes = evaluator(scope, list(array.flat))
            self._on_host[name] = lambda symbols: np.array(sizes(symbols), value.dtype).reshape(
                array.shape
            )
        else:
            self._on_host[name] = lambda symbols: _frozen(array)
        return True

    def as_whole_run(self) -> tuple[FlatPlan, Feeds, list[Any]] | None:
        """What a `SavedStage` is made of, if this one plan computes all of a run's results."""
        apart = self.start or self.end < len(self.program.nodes) or self.growths or self._on_host
        # After a fault, a saved stage is traced and run again.
        if apart or not self.repeatable or not isinstance(self.executable, Loaded):
            return None
        return self.executable.flat, self._feeds, [self._outputs, self._copies, self._axes]

    def forget_trace(self) -> None:
        """Its objects, some thousands for each layer, would lengthen every collection."""
        if self.plan and self.executable is self.loaded and self.repeatable:
            self.plan, self.traced, self.is_traced = None, {}, False
            self.loaded.forget_trace()

    def match(self, values: Mapping[str, Any]) -> list[int] | None:
        """The symbols' values, if this stage serves these inputs."""
        symbols = self._feeds.symbols(values)
        if symbols is not None and symbols != self._last:
            if not self._holds(symbols):
                return None
            self._last, self.distance = symbols, self.steering.distance(symbols)
        return symbols

    def feeds(self, values: Mapping[str, Any]) -> list[Any]:
        feeds = [values[name] for name in self._inputs]
        if self._has_prefixes:
            return [feed.whole if type(feed) is Prefix else feed for feed in feeds]
        return feeds

    def for_trial(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values for a run that must leave no trace."""
        engine = self.program.context.engine
        assert engine is not None
        return {**values, **{name: engine.arrays.own(values[name]) for name in self._written}}

    def make_room(self, symbols: list[int], values: dict[str, Any]) -> bool:
        """Comes before a run that appends. Whether an input had to move."""
        engine = self.program.context.engine
        assert engine is not None
        moved = make_room(engine, values, self.growths, self._lengths(symbols))
        values.update(moved)
        return bool(moved)

    def run(self, symbols: list[int], values: dict[str, Any], for_host: Collection[str]) -> None:
        """Adds its results to `values`. Those not named in `for_host` stay on the device."""
        if self.executable:
            if self._resident[0] is not for_host:
                wanted = {
                    at
                    for name, at in self._outputs.items()
                    if name in for_host or name == self.awaited
                }
                self._resident = for_host, [at not in wanted for at in range(self._count)]
            results = self.executable.run(symbols, self.feeds(values), self._resident[1])
            for name, at in self._outputs.items():
                values[name] = results[at]
            for name, axis in self._axes.items():
                values[name] = as_prefix(values[name], axis or 0)
        if self.growths:
            add_presents(values, self.growths, self._lengths(symbols))
        for name, compute in self._on_host.items():
            values[name] = compute(symbols)
        for name, original in self._copies.items():
            values[name] = values[original]
        if self.awaited and not isinstance(values[self.awaited], np.ndarray):
            values[self.awaited] = values[self.awaited].numpy()

    def close(self) -> None:
        """Whoever holds the stage lets go of it first, since it cannot run after this."""
        executable, self.executable = self.executable, None
        if executable:
            executable.close()


class SavedStage(Stage):
    """A whole run that an earlier process planned. Nothing links it to the graph's nodes."""

    is_traced = False

    def __init__(
        self,
        program: Outline,
        plan: FlatPlan,
        feeds: Feeds,
        holds: Callable[[Sequence[int]], bool],
        steering: Steering,
        routes: list[Any],
    ) -> None:
        assert program.context.engine is not None
        self.program, self.start, self.end = program, 0, len(program.nodes)
        self.plan = self.awaited = self.refusal = self.refused = None
        self._feeds, self._holds, self._has_prefixes = feeds, holds, False
        self._outputs, self._copies, self._axes = routes
        self.steering, self.distance = steering, 1.0
        self._inputs, self._count = [str(slot.name) for slot in plan.inputs], len(plan.outputs)
        self.growths, self._on_host, self._last, self._resident = [], {}, None, (None, [])
        self.executable = program.context.engine.load(plan)


def _results(program: Outline, tracer: Tracer, end: int) -> dict[str, Any]:
    """What a stage that stops before the node at `end` must leave for the rest."""
    results = {
        name: value
        for name, value in tracer.results.items()
        if program.last_use.get(name, -1) >= end and name not in program.constant_nodes
    }
    if end == len(program.nodes):
        fixed = filter(program.is_constant, program.outputs)
        results |= {name: tracer.known(name) for name in fixed}
    return results


def _may_grow(result: Tensor, update: Update, inputs: Collection[Tensor]) -> bool:
    """Whether it is an input and then more, in rows that are whole words even as halves."""
    if update.axis is None or update.base not in inputs:
        return False
    varies = update.base.empty or isinstance(update.base.shape[update.axis], Size)
    row = product(result.shape[update.axis + 1 :])
    return varies and (result.dtype != np.float16 or is_multiple(row, 2))


def _sizes_or_constant(tensor: Tensor) -> Any:
    """The contents of a constant, or of integer shape arithmetic of a fixed length."""
    if isinstance(tensor.source, Known):
        return tensor.source.array
    small = isinstance(tensor.size, int) and hint(tensor.size) <= 16 and tensor.rank <= 1
    return contents(tensor, from_feeds=False) if small and tensor.type in ("i32", "i64") else None


def _frozen(value: Any) -> Any:
    """A view that cannot be written, since the same constant serves every run."""
    if isinstance(value, np.ndarray):
        return np.broadcast_to(value, value.shape)
    return list(map(_frozen, value)) if isinstance(value, list) else value
