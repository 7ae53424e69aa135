"""The schedule for a single query, as in decoding, whose time goes to reading the keys and values.

A team of invocations takes a few keys at a time, a slice of the channels each, for all the query
heads that share them. Teams keep separate softmaxes, which are merged at the end: first within a
workgroup, and then by a second dispatch, so that a few heads can occupy every core.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from texelrt.kernels.attention.common import LOWEST, Axes, bounds, greatest, normalized
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, Lane, lane_at
from texelrt.kernels.kernel import RESULT, Capabilities, Dispatch, Kernel
from texelrt.kernels.maps import lanes_in
from texelrt.kernels.scalars import narrow
from texelrt.kernels.storage import Linear
from texelrt.kernels.team import Team
from texelrt.kernels.tiles import Axis
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import DOT, Attention, Map, Tensor
from texelrt.primitives.types import FLOAT32
from texelrt.primitives.walk import substitute
from texelrt.shader.ir import Value
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import ceil_div, hint, product, roughly

_WORKGROUP = 128
_MOST_VECTORS = 4  # of a head, in one invocation
_MOST_SPLITS = 64


@dataclass(frozen=True)
class Streaming:
    heads: int  # that share their keys and values, and are taken together
    team: int
    keys: int  # that a team has in flight
    splits: int  # workgroups that share the keys

    def __str__(self) -> str:
        return f"{self.heads}heads_{self.keys}keys_by{self.team}x{self.splits}"


def _vectors(axis: Axis, team: int) -> tuple[int, int]:
    """How wide they are, and how many each member of a team takes."""
    width = lanes_in(axis.extent, 8)
    return width, -(-int(axis.extent) // (width * team))


def _sharing(source: Attention, count: int) -> Var | None:
    """The variable of which `count` values in a row have the same keys and values."""
    for head in Axes(source).batch.variables[::-1]:
        if isinstance(head.extent, int) and head.extent % count == 0:
            group, member = Var(head.extent // count), Var(count)
            at = [Index.of(group) * count + Index.of(member)]
            if all(member not in substitute(x, [head], at).free for x in source.exprs[1:3]):
                return head
    return None


def candidates(source: Attention, capabilities: Capabilities) -> list[Streaming]:
    axes = Axes(source)
    queries = axes.queries.extent
    attends_itself = not isinstance(queries, int) and queries is axes.keys.extent
    if attends_itself or roughly(queries) != 1 or queries != 1:
        return []
    widest = max(_vectors(axis, 1)[1] for axis in (axes.channels, axes.outputs))
    team = min(1 << (widest - 1).bit_length(), _WORKGROUP)
    # A shuffle is far quicker than a barrier, if there are registers for twice the channels.
    if team == 2 * capabilities.subgroup and capabilities.registers > 128:
        team //= 2
    if widest > _MOST_VECTORS * team:
        return []
    each = max(math.prod(_vectors(axis, team)) for axis in (axes.channels, axes.outputs))
    found = []
    for heads in (n for n in (4, 3, 2, 1) if n == 1 or _sharing(source, n)):
        for keys in (4, 2, 1):
            registers = (2 * heads + 2 * keys) * each + heads * (keys + 2) + 24
            if registers <= capabilities.registers or heads == keys == 1:
                groups = hint(axes.batch.extent) // heads
                wanted = min(_MOST_SPLITS, -(-2 * capabilities.parallelism // groups))
                if isinstance(axes.keys.extent, int):
                    wanted = min(wanted, -(-axes.keys.extent * team // (2 * _WORKGROUP * keys)))
                found.append(Streaming(heads, team, keys, 1 << wanted.bit_length() - 1))
    return found


def schedule(
    kernel: Kernel, capabilities: Capabilities, choice: Streaming, words: str
) -> list[Dispatch]:
    if choice.splits == 1:
        return [_Stream(kernel, capabilities, choice, None).attend().finish(words)]
    assert isinstance(kernel.core, Attention)
    axes = Axes(kernel.core)
    # Each part's sums, and after them its peak and its total.
    shape = axes.batch.extent, choice.splits, -(-int(axes.outputs.extent) // 8) * 8 + 8
    parts = Tensor(shape, FLOAT32, Map(tuple(map(Var, shape)), (ex.const(0, "f32"),)))
    parts.storage = Linear(FLOAT32)
    return [
        _Stream(kernel, capabilities, choice, parts).attend().finish(words),
        _Stream(kernel, capabilities, choice, parts).join().finish(f"{words}_join"),
    ]


class _Running:
    """One invocation's slice of a weighted sum."""

    def __init__(self, context: ShaderContext, length: int) -> None:
        b = self.b = context.b
        self.peak = b.variable(b.const(LOWEST, "f32"))
        self.sums = [b.variable(b.const(0, "f32")) for _ in range(length + 1)]  # then the total

    def add(self, scores: Sequence[Value], values: Sequence[Sequence[Value]]) -> None:
        """Each of `values` ends with what it adds to the total."""
        b, before = self.b, self.peak.get()
        peak = greatest([before, *scores])
        shrink, *weights = (b.apply("exp", score - peak) for score in (before, *scores))
        self.peak.set(peak)
        for variable, terms in zip(self.sums, zip(*values, strict=True), strict=True):
            products = map(Value.__mul__, weights, terms)
            variable.set(reduce(b.accumulate, products, variable.get() * shrink))

    def merged(self, teams: Team) -> tuple[list[Value], Value, Value]:
        """The sums, the peak and the total of all the teams."""
        mine = self.peak.get()
        peak = narrow(teams.reduce("peak", "f32", [mine])[0])
        shrink = self.b.apply("exp", mine - peak)
        scaled = [variable.get() * shrink for variable in self.sums]
        runs = (scaled[at : at + 9] for at in range(0, len(scaled), 9))  # to spare shared memory
        *sums, total = (narrow(x) for run in runs for x in teams.reduce("add", "f32", run))
        return sums, peak, total


class _Stream:
    def __init__(
        self, kernel: Kernel, capabilities: Capabilities, choice: Streaming, parts: Tensor | None
    ) -> None:
        assert isinstance(kernel.core, Attention)
        self.kernel, self.source, self.choice, self.parts = kernel, kernel.core, choice, parts
        self.axes, self.context = Axes(self.source), ShaderContext(capabilities, _WORKGROUP)
        self.context.use_subgroups()
        self.b, me = self.context.b, self.context.thread()
        self.team, self.member = me // choice.team, me % choice.team
        self.teams = Team(self.context, _WORKGROUP // choice.team, choice.team)
        self.query = self.axes.queries.at(Index.of(0))  # its count may be 1 only under a guard
        self.outputs = list(self._slices(self.axes.outputs))

    def _slices(self, axis: Axis) -> Iterator[tuple[list[Index], Value]]:
        """This invocation's vectors of channels, with whether each is before the end."""
        width, count = _vectors(axis, self.choice.team)
        vectors = int(axis.extent) // width
        for vector in (self.member + at * self.choice.team for at in range(count)):
            first = self.context.clamped(vector, vectors) * width
            yield [first + i for i in range(width)], self.context.below(vector, vectors)

    def _read(self, expr: Expr, outer: Lane, axis: Axis) -> list[Value]:
        """Channels past the end are zero."""
        return [
            self.b.select(real, value, 0.0)
            for places, real in self._slices(axis)
            for value in Emitter(self.context, [{**outer, **axis.at(at)} for at in places]).floats(
                expr
            )
        ]

    def _heads(self, group: Index) -> list[Lane]:
        count, variables = self.choice.heads, self.axes.batch.variables
        head = _sharing(self.source, count)
        if count == 1 or head is None:
            return [lane_at(variables, group) | self.query]
        groups = [Var(head.extent // count) if v is head else v for v in variables]
        lane = dict(zip(variables, lane_at(groups, group).values(), strict=True))
        return [lane | self.query | {head: lane[head] * count + at} for at in range(count)]

    def attend(self) -> ShaderContext:
        context, choice, keys = self.context, self.choice, self.axes.keys.extent
        each = self.teams.count * choice.keys
        steps = ceil_div(keys, each)
        with context.workgroups(self.axes.batch.extent // choice.heads * choice.splits) as group:
            heads, split = self._heads(group // choice.splits), group % choice.splits
            queries = [self._read(self.source.exprs[0], at, self.axes.channels) for at in heads]
            running = [self._running() for _ in heads]
            start, end, *_ = bounds(context, self.source, heads)
            first, stop = start // each + context.index(split), (end + (each - 1)) // each
            with self.b.loop(stop, first, choice.splits, hint="rolled") as counter:
                key = context.hold(counter, steps) * each + self.team
                places = [key + at * self.teams.count for at in range(choice.keys)]
                self._step(heads, queries, running, places)
            for head, mine in zip(heads, running, strict=True):
                if self.parts:
                    self._store_part(self.parts, head, split, *mine.merged(self.teams))
                else:
                    self._store(head, mine)
        return context

    def _running(self) -> _Running:
        return _Running(self.context, sum(len(places) for places, _ in self.outputs))

    def _step(
        self,
        heads: list[Lane],
        queries: list[list[Value]],
        running: list[_Running],
        places: list[Index],
    ) -> None:
        context, b, axes, source = self.context, self.b, self.axes, self.source
        lanes = [axes.keys.at(context.clamped(place, axes.keys.extent)) for place in places]
        keys = [self._read(source.exprs[1], {**heads[0], **at}, axes.channels) for at in lanes]
        values = [self._read(source.exprs[2], {**heads[0], **at}, axes.outputs) for at in lanes]
        dots = [reduce(b.accumulate, map(Value.__mul__, q, k)) for q in queries for k in keys]
        emitter = Emitter(context, [{**head, **at} for head in heads for at in lanes])
        emitter.values[DOT] = self._across_team(dots)
        scores = iter(emitter.floats(source.score))
        real = [context.below(place, axes.keys.extent) for place in places]
        for mine in running:
            mine.add(
                [b.select(test, next(scores), -math.inf) for test in real],
                [[*value, b.const(1, "f32")] for value in values],
            )

    def _across_team(self, values: list[Value]) -> list[Value]:
        team = Team(self.context, self.choice.team)
        runs = (values[at : at + 8] for at in range(0, len(values), 8))
        return [narrow(x) for run in runs for x in team.reduce("add", "f32", run)]

    def _row(self, head: Lane) -> Index:
        variables = self.axes.batch.variables
        strides = (product(v.extent for v in variables[at + 1 :]) for at in range(len(variables)))
        return sum(map(Index.__mul__, (head[v] for v in variables), strides), Index.of(0))

    def _store_part(
        self, parts: Tensor, head: Lane, split: Index, sums: list[Value], peak: Value, total: Value
    ) -> None:
        context, row, rest = self.context, self._row(head), iter(sums)
        last = [Index.of(parts.shape[2] - 8 + at) for at in range(2)]
        runs = [(places, real, [next(rest) for _ in places]) for places, real in self.outputs]
        with self.b.when(context.below(self.team, 1)):
            for places, real, values in [
                *runs,
                (last, context.below(self.member, 1), [peak, total]),
            ]:
                with self.b.when(real):
                    parts.storage.store(context, parts, [(row, split, at) for at in places], values)

    def join(self) -> ShaderContext:
        context, parts, splits = self.context, self.parts, self.choice.splits
        assert parts is not None
        columns = [at for places, _ in self.outputs for at in places]
        columns += [Index.of(parts.shape[2] - 7), Index.of(parts.shape[2] - 8)]
        each = min(self.choice.keys, -(-splits // self.teams.count))
        steps = -(-splits // (each * self.teams.count))
        with context.workgroups(self.axes.batch.extent) as row:
            running, peaks, values = self._running(), [], []
            with self.b.loop(steps) as counter:
                for at in range(each):
                    split = (
                        context.hold(counter, steps) * each + at
                    ) * self.teams.count + self.team
                    loads = [(row, context.clamped(split, splits), column) for column in columns]
                    masks = [self.b.const(True, "bool")] * len(loads)
                    *sums, peak = map(narrow, parts.storage.load(context, parts, loads, masks))
                    peaks.append(self.b.select(context.below(split, splits), peak, -math.inf))
                    values.append(sums)
                running.add(peaks, values)
            self._store(self.axes.batch.at(row) | self.query, running)
        return context

    def _store(self, head: Lane, running: _Running) -> None:
        context, (sums, _, total) = self.context, running.merged(self.teams)
        rest = iter(normalized(self.source, sums, total))
        for places, real in self.outputs:
            emitter = Emitter(context, [{**head, **self.axes.outputs.at(at)} for at in places])
            emitter.values[RESULT] = [next(rest) for _ in places]
            with self.b.when(real & context.below(self.team, 1)):
                emitter.store(self.kernel)
