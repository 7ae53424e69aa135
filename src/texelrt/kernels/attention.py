"""Attention in one kernel. Scores exist a tile at a time, under a running softmax."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, Lane
from texelrt.kernels.kernel import Capabilities, Kernel, moving
from texelrt.kernels.scalars import narrow
from texelrt.kernels.sums import Split, Sums, Units
from texelrt.kernels.team import Team
from texelrt.kernels.tiles import (
    Axis,
    Epilogue,
    Loader,
    Tile,
    pack,
    read_floats,
    runs_along_depth,
    start_loads,
)
from texelrt.primitives.tensor import DOT, Attention
from texelrt.shader.ir import Memory, Value
from texelrt.sizes.index import Index
from texelrt.sizes.size import ceil_div

_LOWEST = -3.4028234663852886e38
# Workers down and across, and units of keys: first for a single query, and then for any number.
_ON_MATRIX_UNITS = (
    [(1, 4, 4), (1, 2, 4)],
    [(4, 1, 2), (2, 2, 2), (2, 1, 2), (8, 1, 2), (4, 2, 2), (4, 2, 4), (2, 2, 4), (1, 1, 2)],
)
_IN_REGISTERS = (
    [(2, 16, 16), (4, 8, 8)],
    [(16, 8, 8), (8, 8, 8), (8, 4, 4), (16, 4, 8), (8, 16, 16), (4, 4, 4), (2, 4, 4)],
)


@dataclass(frozen=True)
class Blocking:
    queries: int
    keys: int
    split: Split

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}_by{self.split.rows}x{self.split.columns}"


class _Axes:
    def __init__(self, source: Attention) -> None:
        self.batch = Axis(moving(source.variables[:-2]))
        self.queries, self.outputs = (Axis(moving([v])) for v in source.variables[-2:])
        self.keys, self.channels = (Axis(moving([v])) for v in source.loops)
        # The rows and the depth of the query, the key and the value.
        self.of_operands = (
            (self.queries, self.channels),
            (self.keys, self.channels),
            (self.outputs, self.keys),
        )


class _Tiles:
    """Where each tile lies. The less shared memory, the more workgroups a core runs at once."""

    def __init__(self, source: Attention, units: Units, blocking: Blocking) -> None:
        axes, (_, n, k) = _Axes(source), units.shape
        channels = -(-int(axes.channels.extent) // k) * k
        step = n * blocking.split.columns
        outputs = -(-int(axes.outputs.extent) // step) * step
        queries, keys = blocking.queries, blocking.keys
        query, key, value = (
            runs_along_depth(expr, *pair)
            for expr, pair in zip(source.exprs, axes.of_operands, strict=False)
        )
        self.query = units.tile(queries, channels, query)
        self.key = units.tile(keys, channels, key).moved(0 if units.subgroup else self.query.end)
        self.value = units.tile(outputs, keys, value).moved(self.key.end)
        self.scores = Tile(queries, keys, 4, start=self.value.end)
        # These two take the place of the scores, and the last two that of all the others.
        self.weights = units.tile(queries, keys).moved(self.value.end)
        self.factors = Tile(queries, n, 4, start=self.weights.end)
        self.result = Tile(queries, outputs, 4)
        self.totals = Tile(queries, 4, 4, start=self.result.end)
        self.size = max(tile.end for tile in (self.query, self.scores, self.factors, self.totals))


def candidates(source: Attention, capabilities: Capabilities, units: Units) -> list[Blocking]:
    """Every blocking that fits, best first. The margin is for a team's exchange."""
    fitting = []
    for blocking in _blockings(units, source.variables[-2].extent == 1):
        threads = units.threads(blocking.split)
        each = blocking.keys * blocking.queries // threads
        if threads > capabilities.invocations or threads < blocking.queries:
            continue
        if each < units.width or blocking.keys % units.shape[2]:
            continue
        if 16 * _Tiles(source, units, blocking).size + 4 * threads <= capabilities.shared_bytes:
            fitting.append(blocking)
    if capabilities.emulated:  # where a longer kernel only takes longer to compile
        fitting.sort(key=lambda blocking: abs(blocking.queries * blocking.keys - 256))
    return fitting


def _blockings(units: Units, one_query: bool) -> Iterator[Blocking]:
    """A decoder's single query wants many keys at a time instead."""
    m, n, _ = units.shape
    first, rest = _ON_MATRIX_UNITS if units.subgroup else _IN_REGISTERS
    for down, across, wide in first * one_query + rest:
        yield Blocking(down * m, wide * n, Split(down, across))


def schedule(
    kernel: Kernel, capabilities: Capabilities, units: Units, blocking: Blocking
) -> ShaderContext:
    source = kernel.core
    assert isinstance(source, Attention)
    context = ShaderContext(capabilities, units.threads(blocking.split))
    context.use_subgroups()
    axes = _Axes(source)
    blocks = ceil_div(axes.queries.extent, blocking.queries)
    with context.workgroups(axes.batch.extent * blocks) as group:
        outer = axes.batch.at(group // blocks)
        first = group % blocks * blocking.queries
        _Block(context, source, units, blocking, outer, first).run(kernel)
    return context


class _Block:
    """One workgroup's queries, against all the keys."""

    def __init__(
        self,
        context: ShaderContext,
        source: Attention,
        units: Units,
        blocking: Blocking,
        outer: Lane,
        first: Index,
    ) -> None:
        self.context, self.b, self.source = context, context.b, source
        self.units, self.blocking, self.outer, self.first = units, blocking, outer, first
        self.axes, self.tiles = _Axes(source), _Tiles(source, units, blocking)
        self.memory: Memory = self.b.shared("u32x4", self.tiles.size)
        # For the softmax, a team of invocations takes each query.
        self.team = Team(context, self.b.workgroup // blocking.queries)
        self.row, self.member = (
            context.thread() // self.team.count,
            context.thread() % self.team.count,
        )
        each = blocking.keys // self.team.count
        self.columns = [self.member * each + i for i in range(each)]
        self.peak = self.b.variable(self.b.const(_LOWEST, "f32"))
        self.total = self.b.variable(self.b.const(0, "f32"))

    def run(self, kernel: Kernel) -> None:
        context, b, tiles, zero = self.context, self.b, self.tiles, Index.of(0)
        operands = tiles.query, tiles.key, tiles.value
        queries, keys, values = (
            Loader(context, expr, self.outer, *axes, tile)
            for expr, axes, tile in zip(
                self.source.exprs, self.axes.of_operands, operands, strict=False
            )
        )
        first_keys = keys.fetch(zero, zero)
        queries.commit(self.memory, queries.fetch(self.first, zero))
        scores, result = self._sums(tiles.scores), self._sums(tiles.result)
        b.barrier()
        scores.keep(tiles.query)
        b.barrier()
        keys.commit(self.memory, first_keys)
        steps = ceil_div(self.axes.keys.extent, self.blocking.keys)
        with b.loop(context.size(steps), hint="rolled") as counter:
            step = context.hold(counter, steps)
            start = step * self.blocking.keys
            these_values = values.fetch(zero, start)
            next_keys = keys.fetch(context.clamped(step + 1, steps) * self.blocking.keys, zero)
            emitter = self._score_emitter(start)
            b.barrier()
            scores.clear()
            scores.add_product(tiles.query, tiles.key)
            scores.stage(0, tiles.scores)
            b.barrier()
            self._softmax(start, emitter)
            values.commit(self.memory, these_values)
            keys.commit(self.memory, next_keys)
            b.barrier()
            result.scale_rows(tiles.factors)
            result.add_product(tiles.weights, tiles.value)
        self._finish(kernel, result)

    def _sums(self, tile: Tile) -> Sums:
        return self.units.sums(
            self.context, self.memory, tile.rows, tile.depth, self.blocking.split
        )

    def _score_emitter(self, start: Index) -> Emitter:
        """For this invocation's scores. It has started to load their masks."""
        context, axes = self.context, self.axes
        query = axes.queries.at(context.clamped(self.first + self.row, axes.queries.extent))
        keys = [context.clamped(start + column, axes.keys.extent) for column in self.columns]
        emitter = Emitter(context, [{**self.outer, **query, **axes.keys.at(key)} for key in keys])
        start_loads(emitter, self.source.score)
        return emitter

    def _softmax(self, start: Index, emitter: Emitter) -> None:
        context, b, tile, columns = self.context, self.b, self.tiles.weights, self.columns
        places = [self.tiles.scores.at(self.row, column) for column in columns[::4]]
        emitter.values[DOT] = [x for at in places for x in read_floats(context, self.memory, at)]
        b.barrier()
        scores = emitter.floats(self.source.score)
        real = [context.below(start + column, self.axes.keys.extent) for column in columns]
        before = peak = self.peak.get()
        for score, test in zip(scores, real, strict=True):
            peak = b.apply("max", peak, b.select(test, score, _LOWEST))
        peak = narrow(self.team.reduce("peak", "f32", [peak])[0])
        weights = [
            b.select(t, b.apply("exp", s - peak), 0) for s, t in zip(scores, real, strict=True)
        ]
        shrink = b.apply("exp", before - peak)
        self.peak.set(peak)
        self.total.set(b.accumulate(sum(weights[1:], weights[0]), self.total.get() * shrink))
        for i in range(0, len(columns), tile.width):
            vector = pack(context, weights[i : i + tile.width])
            b.store(self.memory, context.index(tile.at(self.row, columns[i])), vector)
        self._fill_row(self.tiles.factors, shrink)

    def _fill_row(self, tile: Tile, factor: Value) -> None:
        context = self.context
        for first in range(0, tile.vectors_in_line, self.team.count):
            vector = self.member + first
            with self.b.when(context.below(vector, tile.vectors_in_line)):
                at = context.index(tile.at(self.row, vector * 4))
                self.b.store(self.memory, at, pack(context, [factor] * 4))

    def _finish(self, kernel: Kernel, result: Sums) -> None:
        context, b, tiles = self.context, self.b, self.tiles
        total = narrow(self.team.reduce("add", "f32", [self.total.get()])[0])
        b.barrier()
        result.stage(0, tiles.result)
        self._fill_row(tiles.totals, total)
        b.barrier()

        def read(row: Index, column: Index) -> list[Value]:
            total = read_floats(context, self.memory, tiles.totals.at(row, 0))[0]
            scale = b.const(1, "f32") / total
            values = [
                x * scale for x in read_floats(context, self.memory, tiles.result.at(row, column))
            ]
            return (
                [b.select(total > 0, x, 0) for x in values]
                if self.source.zero_if_all_masked
                else values
            )

        axes, corner = (self.axes.queries, self.axes.outputs), (self.first, Index.of(0))
        Epilogue(context, kernel, self.outer, axes, tiles.result, corner).write(read)
