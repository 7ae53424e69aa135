"""The schedule for many queries: two tiled products, with the softmax between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from texelrt.kernels.attention.blockings import Blocking, Head, Tiles
from texelrt.kernels.attention.common import Axes, bounds, normalized
from texelrt.kernels.attention.softmax import InRegisters, Lines, OnMatrixUnits, OnQuads, Softmax
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, Lane
from texelrt.kernels.kernel import Capabilities, Kernel
from texelrt.kernels.quads import QuadSums
from texelrt.kernels.results import write_in_strips
from texelrt.kernels.sums import MatrixSums, Units
from texelrt.kernels.tiles import Loader, Wanted, fill
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import BOUNDED_QUERIES, DOT, Attention
from texelrt.shader.ir import Value
from texelrt.sizes.index import Index, unflatten
from texelrt.sizes.size import ceil_div, hint, is_multiple, product

_ZERO = Index.of(0)


def schedule(
    kernel: Kernel, capabilities: Capabilities, units: Units, blocking: Blocking
) -> ShaderContext:
    source = kernel.core
    assert isinstance(source, Attention)
    context = ShaderContext(capabilities, units.threads(blocking.split))
    context.use_subgroups()
    axes = Axes(source)
    counts = [
        axes.batch.extent,
        ceil_div(axes.queries.extent, blocking.queries),
        ceil_div(axes.outputs.extent, blocking.outputs),
    ]
    with context.workgroups(product(counts)) as group:
        batch, down, across = unflatten(group, counts)
        # Under a causal mask the last queries have the most keys, so they should start first.
        # Where workgroups are few, that counts for more than sharing a head's keys in the cache.
        if source.bounds and hint(product(counts)) < 16 * capabilities.parallelism:
            down, batch, across = unflatten(group, [counts[1], counts[0], counts[2]])
        down = context.hold(context.size(counts[1] - 1) - context.index(down), counts[1])
        corner = down * blocking.queries, across * blocking.outputs
        _Block(context, source, units, blocking, axes.batch.at(batch), corner).run(kernel)
    return context


def _without_gain(score: Expr) -> tuple[Expr, float]:
    """Another score, and the positive constant that makes this one from it."""
    if score.op == "select" and score.args[2] is ex.const(-math.inf, "f32"):
        inner, gain = _without_gain(score.args[1])
        return ex.select(score.args[0], inner, score.args[2]), gain
    inner, number = ex.scaling(score)
    if inner is score or not 2**-20 < number < 2**20:
        return score, 1.0
    inner, gain = _without_gain(inner)
    return inner, gain * number


class _Order:
    """The tiles of a span, with those first whose keys are all among the `plain` ones."""

    def __init__(self, span: tuple[Value, Value], plain: list[Value] | None, keys: int) -> None:
        (self._first, end), b = span, span[0].builder
        start, stop = plain or [b.const(0, "i32")] * 2
        self._low = b.apply("max", (start + (keys - 1)) // keys, self._first)
        high = b.apply("min", b.apply("max", stop, 0) // keys, end)  # a band may end before key 0
        self.plain = b.apply("max", high - self._low, 0)
        self.count = end - self._first

    def tile(self, turn: Value) -> Value:
        b, other = turn.builder, self._first + turn - self.plain
        masked = b.select(other < self._low, other, other + self.plain)
        return b.select(turn < self.plain, self._low + turn, masked)


class _Block:
    """One workgroup's queries, against all the keys that count for them."""

    def __init__(
        self,
        context: ShaderContext,
        source: Attention,
        units: Units,
        blocking: Blocking,
        outer: Lane,
        corner: tuple[Index, Index],
    ) -> None:
        self.context, self.b, self.source = context, context.b, source
        self.blocking, self.outer, self.corner = blocking, outer, corner
        self.axes, self.tiles = Axes(source), Tiles(Head.of(source), units, blocking)
        tiles, self.memory = self.tiles, self.b.shared("u32x4", self.tiles.size)
        operands = tiles.query, tiles.key, tiles.value
        self.queries, self.keys, self.values = (
            Loader(context, expr, outer, *axes, tile)
            for expr, axes, tile in zip(source.exprs, self.axes.of_operands, operands, strict=False)
        )
        self.values.reach = blocking.keys  # also where they come in shorter steps
        make = partial(QuadSums, units=units) if units.quads else units.sums
        self.scores, self.result = (
            make(context, self.memory, rows=blocking.queries, columns=n, split=blocking.split)
            for n in (blocking.keys, blocking.outputs)
        )
        self.softmax: Softmax
        if units.quads:
            self.softmax = OnQuads(self.scores, self.result, tiles.weights)
        elif isinstance(self.scores, MatrixSums):
            self.softmax = OnMatrixUnits(self.scores, self.result, tiles)
        else:
            self.softmax = InRegisters(self.scores, self.result, tiles.weights)
        runs = [self._query(Index.of(row)) for row in range(0, blocking.queries, BOUNDED_QUERIES)]
        start, end, *self.plain = bounds(context, source, runs)
        self.steps = ceil_div(self.axes.keys.extent, blocking.keys)
        if step := blocking.step:
            self.slices = int(ceil_div(self.axes.channels.extent, step))
            self.parts = blocking.keys // step
        self.span = start // blocking.keys, (end + (blocking.keys - 1)) // blocking.keys

    def _query(self, row: Index) -> Lane:
        queries = self.axes.queries
        return {
            **self.outer,
            **queries.at(self.context.clamped(self.corner[0] + row, queries.extent)),
        }

    def run(self, kernel: Kernel) -> None:
        if self.blocking.lean:
            self._in_lean_steps()
        elif self.blocking.step:
            self._in_steps()
        elif isinstance(self.softmax, OnQuads):
            self._plain_tiles_first(self.softmax)
        else:
            self._fetching_ahead()
        for loader in self.queries, self.keys, self.values:
            loader.watch.report()
        rows = zip(self.result.lines(), self.softmax.totals(), strict=True)
        self.result.set_lines([normalized(self.source, *row) for row in rows])
        axes = self.axes.queries, self.axes.outputs
        write_in_strips(kernel, self.result, self.tiles.strip, self.outer, axes, self.corner)

    def _fetching_ahead(self) -> None:
        context, b, tiles, memory = self.context, self.b, self.tiles, self.memory
        keys = self.keys.fetch(self._start_of(self.span[0]), _ZERO)
        self._take_queries()
        self.keys.commit(memory, keys)
        b.barrier()
        with b.loop(self.span[1], start=self.span[0], hint="rolled") as counter:
            start = context.hold(counter, self.steps) * self.blocking.keys
            values = self.values.fetch(self.corner[1], start)
            self.scores.clear()
            self.scores.add_product(tiles.query, tiles.key)
            self.softmax.write(self._weights(start), _ZERO)
            self.values.commit(memory, values)
            keys = self.keys.fetch(self._start_of(counter + 1), _ZERO)
            b.barrier()
            self.result.add_product(tiles.weights, tiles.value)
            self.keys.commit(memory, keys)
            b.barrier()

    def _plain_tiles_first(self, softmax: OnQuads) -> None:
        """In two loops with no branch. Around one, NVIDIA's compiler copies every sum."""
        b, source, key = self.b, self.source, self.source.loops[0]
        is_whole = not source.bounds and is_multiple(key.extent, self.blocking.keys)
        has_plain = bool(source.bounds) or key not in source.score.free
        # A second loop is not worth its time in the compiler where there are so few tiles.
        has_plain &= is_whole or hint(self.steps) > 2
        order = _Order(self.span, self.plain if has_plain else None, self.blocking.keys)
        zero = b.const(0, "i32")
        operands = self._fetch(order.tile(zero))
        self._take_queries()
        self._commit(operands)
        if has_plain:
            self._sweep(softmax, order, (zero, order.plain), is_plain=True)
            gains = [_without_gain(score)[1] for score in (source.plain_score, source.score)]
            softmax.scale_peaks(gains[0] / gains[1])
        if not (has_plain and is_whole):
            self._sweep(softmax, order, (order.plain, order.count), is_plain=False)

    def _sweep(
        self, softmax: OnQuads, order: _Order, turns: tuple[Value, Value], is_plain: bool
    ) -> None:
        b, tiles = self.b, self.tiles
        score, gain = _without_gain(self.source.plain_score if is_plain else self.source.score)
        with b.loop(turns[1], start=turns[0], hint="rolled") as turn:
            operands = self._fetch(order.tile(turn + 1))
            self.scores.clear()
            self.scores.add_product(tiles.query, tiles.key)
            start = None if is_plain else self._start_of(order.tile(turn))
            scores = self._apply(score, self.scores.lines(), start)
            softmax.mix(softmax.weigh_with_no_branch(scores, gain), _ZERO, tiles.value)
            b.barrier()
            self._commit(operands)

    def _start_of(self, tile: Value) -> Index:
        """Its first key. A tile past the end, which is only fetched, repeats the last."""
        inside = self.b.apply("min", tile, self.context.size(self.steps - 1))
        return self.context.hold(inside, self.steps) * self.blocking.keys

    def _fetch(self, tile: Value) -> tuple[list[Value], list[Value]]:
        start = self._start_of(tile)
        return self.keys.fetch(start, _ZERO), self.values.fetch(self.corner[1], start)

    def _commit(self, operands: tuple[list[Value], list[Value]]) -> None:
        self.keys.commit(self.memory, operands[0])
        self.values.commit(self.memory, operands[1])
        self.b.barrier()

    def _take_queries(self) -> None:
        self.queries.commit(self.memory, self.queries.fetch(self.corner[0], _ZERO))
        if isinstance(self.scores, MatrixSums):
            self.b.barrier()
            self.scores.keep(self.tiles.query)
            self.b.barrier()

    def _in_steps(self) -> None:
        """While one step multiplies, the next one's tiles are on their way."""
        b, tiles, memory = self.b, self.tiles, self.memory
        score = partial(self.scores.add_product, tiles.query, tiles.key)

        def turn(wanted: list[Wanted], use: Callable[[], None]) -> None:
            b.barrier()
            fill(memory, wanted, use)

        fill(memory, self._factors(self._start_of(self.span[0]), _ZERO))
        with b.loop(self.span[1], start=self.span[0], hint="rolled") as counter:
            start = self.context.hold(counter, self.steps) * self.blocking.keys
            self.scores.clear()
            for at in self._loop(1, self.slices):
                turn(self._factors(start, at), score)
            turn(self._values(start, _ZERO), score)
            weights = self._weights(start)
            self.softmax.write(weights, _ZERO)
            mix = partial(self.softmax.mix, weights, values=tiles.value)
            for at in self._loop(1, self.parts):
                turn(self._values(start, at), partial(mix, at - 1))
                self.softmax.write(weights, at)
            upcoming = self._factors(self._start_of(counter + 1), _ZERO)
            turn(upcoming, partial(mix, Index.of(self.parts - 1)))
        b.barrier()

    def _in_lean_steps(self) -> None:
        """Each step waits for its own tiles, which takes the fewest registers."""
        b, tiles = self.b, self.tiles
        replace = partial(fill, self.memory, use=lambda: None)  # the last use is under way
        with b.loop(self.span[1], start=self.span[0], hint="rolled") as counter:
            start = self.context.hold(counter, self.steps) * self.blocking.keys
            self.scores.clear()
            for at in self._loop(0, self.slices):
                replace(self._factors(start, at))
                b.barrier()
                self.scores.add_product(tiles.query, tiles.key)
            weights = self._weights(start)
            for at in self._loop(0, self.parts):
                replace(self._values(start, at))
                self.softmax.write(weights, at)
                b.barrier()
                self.softmax.mix(weights, at, tiles.value)
        b.barrier()

    def _loop(self, start: int, stop: int) -> Iterator[Index]:
        """Gives its counter once, or not at all if it is empty."""
        if start < stop:
            with self.b.loop(stop, start=start, hint="rolled") as counter:
                yield self.context.hold(counter, stop)

    def _factors(self, start: Index, at: Index) -> list[Wanted]:
        channel = at * self.blocking.step
        return [(self.queries, self.corner[0], channel), (self.keys, start, channel)]

    def _values(self, start: Index, at: Index) -> list[Wanted]:
        return [(self.values, self.corner[1], start + at * self.blocking.step)]

    def _weights(self, start: Index) -> Lines:
        return self.softmax.weigh(self._scores(start))

    def _scores(self, start: Index) -> Lines:
        """A tile with no masked key, and none past the end, takes a short way."""
        context, b, source = self.context, self.b, self.source
        dots, key = self.scores.lines(), source.loops[0]
        if not source.bounds and key in source.score.free:
            return self._apply(source.score, dots, start)
        scores = self._apply(source.plain_score, dots, None)
        if not source.bounds and is_multiple(key.extent, self.blocking.keys):
            return scores
        chosen = [list(map(b.variable, line)) for line in scores]
        first = context.index(start)
        with b.when((first < self.plain[0]) | (self.plain[1] < first + self.blocking.keys)):
            # Read again here, or what depends on it would be hoisted out of the branch.
            start = context.hold(b.variable(first // self.blocking.keys).get(), self.steps)
            masked = self._apply(source.score, dots, start * self.blocking.keys)
            for variables, line in zip(chosen, masked, strict=True):
                for variable, score in zip(variables, line, strict=True):
                    variable.set(score)
        return [[variable.get() for variable in line] for line in chosen]

    def _apply(self, score: Expr, dots: Lines, start: Index | None) -> Lines:
        """With no `start`, the score does not depend on the key."""
        context, keys = self.context, self.axes.keys
        lanes: list[Lane] = []
        real = []
        for row, columns in self.softmax.places():
            query = self._query(row)
            for column in columns:
                place = _ZERO if start is None else start + column
                lanes.append({**query, **keys.at(context.clamped(place, keys.extent))})
                real.append(context.below(place, keys.extent))
        emitter = Emitter(context, lanes)
        emitter.values[DOT] = [dot for line in dots for dot in line]
        scores = (
            self.b.select(*pair, -math.inf)
            for pair in zip(real, emitter.floats(score), strict=True)
        )
        return [[next(scores) for _ in line] for line in dots]
