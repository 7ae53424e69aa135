"""A running softmax over tiles of scores, which stay in the registers where they were summed."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce

from texelrt.kernels.attention.blockings import Tiles
from texelrt.kernels.attention.common import LOWEST, greatest
from texelrt.kernels.quads import QuadSums, pairs_of
from texelrt.kernels.scalars import narrow
from texelrt.kernels.sums import MatrixSums, Sums
from texelrt.kernels.team import Team
from texelrt.kernels.tiles import Tile, pack, read_floats
from texelrt.shader.ir import Value
from texelrt.sizes.index import Index, IndexLike

Lines = Sequence[Sequence[Value]]  # see `Sums.lines`
_SLACK = 8.0  # how far a score may pass its row's peak; e to this power fits a half


class Softmax(ABC):
    """`weights` is the tile through which they reach the second product."""

    def __init__(self, scores: Sums, result: Sums, weights: Tile) -> None:
        self.scores, self.result, self.weights = scores, result, weights
        self.context, self.b = scores.context, scores.b
        count = len(scores.lines())
        self._peaks = [self.b.variable(self.b.const(LOWEST, "f32")) for _ in range(count)]
        self._totals = [self.b.variable(self.b.const(0, "f32")) for _ in range(count)]

    def weigh(self, scores: Lines) -> Lines:
        """Gives the weights, and brings the result so far to their scale."""
        b, tops = self.b, list(map(greatest, scores))
        with self._if_peaks_move(tops):
            factors = []
            for top, peak, total in zip(
                self._across("peak", tops), self._peaks, self._totals, strict=True
            ):
                before = peak.get()
                peak.set(b.apply("max", before, top))
                factors.append(b.apply("exp", before - b.apply("max", before, top)))
                total.set(total.get() * factors[-1])
            self._scale_result(factors)
        weights = []
        for line, peak, total in zip(scores, self._peaks, self._totals, strict=True):
            level = peak.get()
            weights.append([b.apply("exp", score - level) for score in line])
            total.set(sum(weights[-1], total.get()))
        return weights

    def _scale_result(self, factors: Sequence[Value]) -> None:
        lines = zip(self.result.lines(), factors, strict=True)
        self.result.set_lines([[x * factor for x in line] for line, factor in lines])

    def totals(self) -> list[Value]:
        return self._across("add", [total.get() for total in self._totals])

    @abstractmethod
    def places(self) -> list[tuple[Index, list[Index]]]:
        """Each line's row, and the columns of its scores."""

    @abstractmethod
    def write(self, weights: Lines, part: Index) -> None:
        """Stores as many columns as the tile holds."""

    def mix(self, weights: Lines, part: Index, values: Tile) -> None:
        """Adds the values to the result, by the weights that were written before a barrier."""
        self.result.add_product(self.weights, values)

    @abstractmethod
    def _across(self, kind: str, values: list[Value]) -> list[Value]:
        """Combines each line's value with those of the other invocations that have its row."""

    def _if_peaks_move(self, tops: list[Value]) -> AbstractContextManager[None]:
        """On matrix units a subgroup has whole rows, and can wait until a peak is passed by far."""
        if not isinstance(self.scores, MatrixSums):
            return nullcontext()
        rises = [top - peak.get() > _SLACK for top, peak in zip(tops, self._peaks, strict=True)]
        return self.b.when(self.b.effect("any", "bool", (reduce(Value.__or__, rises),)))


class InRegisters(Softmax):
    def __init__(self, scores: Sums, result: Sums, weights: Tile) -> None:
        super().__init__(scores, result, weights)
        self._team = Team(self.context, scores.split.columns, scores.twins)
        self._rows = [first + i for first in scores.rows for i in range(4)]

    def places(self) -> list[tuple[Index, list[Index]]]:
        columns = [first + i for first in self.scores.columns for i in range(4)]
        return [(row, columns) for row in self._rows]

    def write(self, weights: Lines, part: Index) -> None:
        context, tile = self.context, self.weights
        for j, column in enumerate(self.scores.columns):
            with self.b.when(context.index(column // tile.depth - part).eq(0)):
                for (i, row), k in itertools.product(enumerate(self.scores.rows), range(4)):
                    unit = [line[4 * j :][:4] for line in weights[4 * i :][:4]]
                    if tile.along_depth:
                        at, values = tile.at(row + k, column % tile.depth), unit[k]
                    else:
                        at, values = tile.at(row, column % tile.depth + k), [x[k] for x in unit]
                    self.b.store(self.scores.memory, context.index(at), pack(context, values))

    def _across(self, kind: str, values: list[Value]) -> list[Value]:
        return list(map(narrow, self._team.reduce(kind, "f32", values)))


class OnQuads(Softmax):
    """The weights go from one product's sums to the next one's operands within the registers."""

    scores: QuadSums
    result: QuadSums

    def places(self) -> list[tuple[Index, list[Index]]]:
        return [(row, self.scores.line_columns()) for row in self.scores.line_rows()]

    def weigh_with_no_branch(self, scores: Lines, gain: float) -> Lines:
        """`weigh`, of the scores times a positive `gain`. The peaks stay without it."""
        b, gain = self.b, gain * math.log2(math.e)
        weights, factors, tops = [], [], self._across("peak", list(map(greatest, scores)))
        for line, top, peak, total in zip(scores, tops, self._peaks, self._totals, strict=True):
            before = peak.get()
            level = b.apply("max", before, top)
            factor, *mine = (b.apply("exp2", (x - level) * gain) for x in (before, *line))
            peak.set(level)
            total.set(b.apply("fma", total.get(), factor, reduce(Value.__add__, mine)))
            weights.append(mine)
            factors.append(factor)
        self._scale_result(factors)
        return weights

    def scale_peaks(self, gain: float) -> None:
        for peak in self._peaks:
            level = peak.get()
            peak.set(self.b.select(level > LOWEST, level * gain, level))

    def write(self, weights: Lines, part: Index) -> None:
        pass

    def mix(self, weights: Lines, part: Index, values: Tile) -> None:
        b, result, depths = self.b, self.result, self.result.depths(self.weights)
        for (i, row), (k, depth) in itertools.product(enumerate(result.rows), enumerate(depths)):
            first, *others = (
                [b.pack_half(*pair) for pair in pairs_of(weights, i, j)]
                for j in range(k, len(self.scores.columns), len(depths))
            )
            for at, other in enumerate(others, 1):
                is_due = self.context.index(part).eq(at)
                first = [b.select(is_due, *pair) for pair in zip(other, first, strict=True)]
            result.kept[row, depth] = result.operand("a", first)
        super().mix(weights, part, values)

    def _across(self, kind: str, values: list[Value]) -> list[Value]:
        return list(map(narrow, Team(self.context, 4).reduce(kind, "f32", values)))


class OnMatrixUnits(Softmax):
    """A subgroup has whole rows, but which invocation has which score is the driver's secret.

    So a line is one component of each matrix, and a row's peak is shared through memory. A matrix
    of numbers, in `numbered`, tells a component's place.
    """

    scores: MatrixSums

    def __init__(self, scores: MatrixSums, result: Sums, tiles: Tiles) -> None:
        super().__init__(scores, result, tiles.weights)
        self._numbered, self._scratch = tiles.numbered, tiles.scratch
        context, numbered = self.context, tiles.numbered
        length = self.b.pure("matrix_length", "i32", (scores.zero,))
        context.fail_if(~length.eq(scores.length), "the driver's matrices have an unknown layout")
        count = numbered.rows * numbered.vectors_in_line
        for first in range(0, count, self.b.workgroup):
            vector = context.thread() + first
            with self.b.when(context.below(vector, count)):
                numbers = [context.index(vector * 4 + i).cast("f32") for i in range(4)]
                at = numbered.at(vector * 4 // scores.n, vector * 4 % scores.n)
                self.b.store(scores.memory, context.index(at), pack(context, numbers))

    def places(self) -> list[tuple[Index, list[Index]]]:
        sums, tile = self.scores, self._numbered
        numbers = sums.components(sums.load(sums.type, tile, tile.at(0, 0)))
        places = [self.context.hold(x.cast("i32"), sums.m * sums.n) for x in numbers]
        return [
            (row + place // sums.n, [column + place % sums.n for column in sums.columns])
            for row in sums.rows
            for place in places
        ]

    def write(self, weights: Lines, part: Index) -> None:
        sums, tile = self.scores, self.weights
        for j, column in enumerate(sums.columns):
            with self.b.when(self.context.index(column // tile.depth - part).eq(0)):
                for i, row in enumerate(sums.rows):
                    self._write_unit(sums.unit(weights, i, j), row, column % tile.depth)

    def _write_unit(self, matrix: Value, row: Index, column: Index) -> None:
        context, b, sums, tile = self.context, self.b, self.scores, self.weights
        if context.capabilities.half_sums:
            halves = b.effect("matrix_halves", f"matrix:half:{sums.m}:{sums.n}", (matrix,))
            sums.store(halves, tile, tile.at(row, column))
            return
        self._stage(matrix, row)
        for share in self._shares(sums.m * sums.n // 8):
            down, across = row + share * 8 // sums.n, share * 8 % sums.n
            vector = pack(context, self._staged(down, across, 8))
            b.store(sums.memory, context.index(tile.at(down, column + across)), vector)

    def _stage(self, matrix: Value, row: Index) -> None:
        self.b.effect("subgroup_barrier", "void")
        self.scores.store(matrix, self._scratch, self._scratch.at(row, 0))
        self.b.effect("subgroup_barrier", "void")

    def _staged(self, row: Index, column: IndexLike, count: int) -> list[Value]:
        places = (self._scratch.at(row, column + at) for at in range(0, count, 4))
        return [x for at in places for x in read_floats(self.context, self.scores.memory, at)]

    def _shares(self, count: int) -> Iterator[Index]:
        """Deals so many jobs to a subgroup."""
        for first in range(0, count, self.b.subgroup):
            share = self.context.thread() % self.b.subgroup + first
            with self.b.when(self.context.below(share, count)):
                yield share

    def _across(self, kind: str, values: list[Value]) -> list[Value]:
        context, b, sums, tile = self.context, self.b, self.scores, self._scratch
        results = []
        for i, row in enumerate(sums.rows):
            self._stage(sums.unit([[value] for value in values], i, 0), row)
            for share in self._shares(sums.m):
                found = self._staged(row + share, 0, sums.n)
                whole = greatest(found) if kind == "peak" else sum(found[1:], found[0])
                for column in range(0, sums.n, 4):
                    at = context.index(tile.at(row + share, column))
                    b.store(sums.memory, at, pack(context, [whole] * 4))
            b.effect("subgroup_barrier", "void")
            results += sums.components(sums.load(sums.type, tile, tile.at(row, 0)))
        b.effect("subgroup_barrier", "void")
        return results
