"""A workgroup's tile of running sums, held by matrix units or in each invocation's registers."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from texelrt.kernels.context import ShaderContext
from texelrt.kernels.kernel import Capabilities
from texelrt.kernels.tiles import Tile, pack, read_floats
from texelrt.shader.builder import Variable
from texelrt.shader.ir import Memory, Value
from texelrt.sizes.index import Index, unflatten

_MOST_UNROLLED = 2048  # multiply-adds, which then still fit a core's cache of instructions


@dataclass(frozen=True)
class Split:
    """How a tile is dealt to workers, which are subgroups on matrix units and else invocations.

    A worker's unit is one matrix, or 4x4 values. Workers along the depth each make a partial sum.
    """

    rows: int
    columns: int
    depth: int = 1

    @property
    def workers(self) -> int:
        return self.rows * self.columns * self.depth


@dataclass(frozen=True)
class Units:
    """What multiplies: matrix units, or plain arithmetic."""

    shape: tuple[int, int, int] = (4, 4, 4)
    subgroup: int = 0  # the invocations in a worker, on matrix units
    half_sums: bool = False
    quads: bool = False  # whether their layout is known

    @staticmethod
    def best(capabilities: Capabilities, half: bool) -> Units:
        if half and capabilities.matrix:
            quads = bool(capabilities.quads)
            return Units(capabilities.matrix, capabilities.subgroup, capabilities.half_sums, quads)
        return Units()

    @property
    def width(self) -> int:
        """The values in 16 bytes of an operand's tile."""
        return 8 if self.subgroup else 4

    def threads(self, split: Split) -> int:
        return split.workers * (self.subgroup or 1)

    def twins(self, split: Split, capabilities: Capabilities) -> int:
        """How many neighbouring workers take the same columns.

        Shared memory serves them with one read, as it does those that take the same rows.
        """
        fits = 2 * split.columns <= capabilities.subgroup and split.rows % 2 == 0
        return 2 if fits and not self.subgroup else 1

    def tile(self, rows: int, depth: int, along_depth: bool = True) -> Tile:
        return Tile(rows, depth, self.width, along_depth, dealt=not self.subgroup)

    def sums(
        self, context: ShaderContext, memory: Memory, rows: int, columns: int, split: Split
    ) -> Sums:
        kind = MatrixSums if self.subgroup else RegisterSums
        return kind(context, memory, self, rows, columns, split)

    def registers(self, rows: int, columns: int, split: Split, turned: bool) -> tuple[int, int]:
        """An invocation's registers for a tile's sums, and for the operands of one step."""
        m, n, k = self.shape
        down, across = rows // (m * split.rows), columns // (n * split.columns)
        if not self.subgroup:
            return 16 * down * across, 8 + 4 * (down + across if turned else 4 * min(down, across))
        held = min(down * m + n, across * n + m) * k
        return down * across * m * n // self.subgroup, held // (2 * self.subgroup)


class Sums(ABC):
    zero: Value
    sums: list[list[Variable]]

    def __init__(
        self,
        context: ShaderContext,
        memory: Memory,
        units: Units,
        rows: int,
        columns: int,
        split: Split,
    ) -> None:
        self.context, self.b, self.memory, self.split = context, context.b, memory, split
        self.m, self.n, self.k = units.shape
        self.shape = rows, columns
        worker = context.thread() // (units.subgroup or 1)
        self.twins = units.twins(split, context.capabilities)
        self.part, down, self.right, twin = unflatten(
            worker, (split.depth, split.rows // self.twins, split.columns, self.twins)
        )
        self.down = down * self.twins + twin
        # Units are dealt in turn, so a strip of the tile has one from each worker.
        self.rows = [(self.down + i) * self.m for i in range(0, rows // self.m, split.rows)]
        self.columns = [
            (self.right + i) * self.n for i in range(0, columns // self.n, split.columns)
        ]
        self._declare()

    @abstractmethod
    def _declare(self) -> None: ...

    def clear(self) -> None:
        for variable in (variable for row in self.sums for variable in row):
            variable.set(self.zero)

    @abstractmethod
    def add_product(self, a: Tile, b: Tile) -> None: ...

    @abstractmethod
    def lines(self) -> list[list[Value]]:
        """This invocation's sums. Those of a line are all in one row of the tile."""

    @abstractmethod
    def set_lines(self, lines: Sequence[Sequence[Value]]) -> None: ...

    @abstractmethod
    def stage(self, down: int, across: int, strip: Tile) -> None:
        """Writes one of the strips that make up the tile. Partial sums follow one another."""

    def _in_strip(self, across: int, strip: Tile) -> list[tuple[int, Index]]:
        """Which of a worker's columns of units lie in a strip, and where."""
        each = strip.depth // (self.n * self.split.columns)
        return list(enumerate(self.columns[:each], across * each))


def _pairs(rows: int, columns: int) -> list[tuple[int, int]]:
    """An order in which only the fewer operands stay in registers."""
    if columns <= rows:
        return list(itertools.product(range(rows), range(columns)))
    return [(i, j) for j in range(columns) for i in range(rows)]


class MatrixSums(Sums):
    def _declare(self) -> None:
        self.type = f"matrix:sum:{self.m}:{self.n}"
        self.length = self.m * self.n // self.b.subgroup
        self.zero = self.b.pure("matrix_zero", self.type)
        self.sums = [[self.b.variable(self.zero) for _ in self.columns] for _ in self.rows]
        self.kept: dict[tuple[Index, Index], Value] = {}  # left operands, by row and depth

    def load(self, type: str, tile: Tile, at: Index, by_columns: bool = False) -> Value:
        args = (self.context.index(at), self.b.value(tile.pitch))
        return self.b.effect("matrix_load", type, args, (self.memory, by_columns))

    def store(self, matrix: Value, tile: Tile, at: Index) -> None:
        args = (self.context.index(at), self.b.value(tile.pitch), matrix)
        self.b.effect("matrix_store", "void", args, (self.memory, False))

    def components(self, matrix: Value) -> list[Value]:
        return [self.b.pure("extract", "f32", (matrix,), at) for at in range(self.length)]

    def depths(self, tile: Tile) -> list[Index]:
        return [(self.part + i) * self.k for i in range(0, tile.depth // self.k, self.split.depth)]

    def _left(self, a: Tile, depth: Index, row: Index) -> Value:
        if (row, depth) in self.kept:
            return self.kept[row, depth]
        return self.load(f"matrix:a:{self.m}:{self.k}", a, a.at(row, depth), not a.along_depth)

    def _right(self, b: Tile, depth: Index, column: Index) -> Value:
        return self.load(f"matrix:b:{self.k}:{self.n}", b, b.at(column, depth), b.along_depth)

    def keep(self, a: Tile) -> None:
        """Takes a left operand into registers, which frees its shared memory."""
        self.kept = {
            (row, at): self._left(a, at, row) for row in self.rows for at in self.depths(a)
        }

    def add_product(self, a: Tile, b: Tile) -> None:
        for depth in self.depths(a):
            right = cache(partial(self._right, b, depth))
            if len(self.columns) <= len(self.rows):
                list(map(right, self.columns))  # all on their way before the first is needed
            self.add_step(a, depth, right)

    def add_step(self, a: Tile, depth: Index, right: Callable[[Index], Value]) -> None:
        """`right` gives the operand for each of this worker's columns."""
        left = cache(partial(self._left, a, depth))
        for i, j in _pairs(len(self.rows), len(self.columns)):
            args = left(self.rows[i]), right(self.columns[j]), self.sums[i][j].get()
            self.sums[i][j].set(self.b.effect("matrix_multiply_add", self.type, args))

    def lines(self) -> list[list[Value]]:
        units = ([self.components(variable.get()) for variable in row] for row in self.sums)
        return [list(line) for row in units for line in zip(*row, strict=True)]

    def set_lines(self, lines: Sequence[Sequence[Value]]) -> None:
        for i, variables in enumerate(self.sums):
            for j, variable in enumerate(variables):
                variable.set(self.unit(lines, i, j))

    def unit(self, lines: Sequence[Sequence[Value]], down: int, across: int) -> Value:
        components = (line[across] for line in lines[down * self.length :][: self.length])
        return self.b.effect("matrix_of", self.type, tuple(components))

    def stage(self, down: int, across: int, strip: Tile) -> None:
        for j, column in self._in_strip(across, strip):
            at = strip.at(self.down * self.m, column) + self.part * strip.size
            self.store(self.sums[down][j].get(), strip, at)


class RegisterSums(Sums):
    def _declare(self) -> None:
        self.zero = self.b.const(0, "f32")
        across = range(4 * len(self.columns))
        self.sums = [
            [self.b.variable(self.zero) for _ in across] for _ in range(4 * len(self.rows))
        ]

    def _read(self, tile: Tile, row: Index, depth: Index) -> list[Value]:
        return read_floats(self.context, self.memory, tile.at(row, depth))

    def add_product(self, a: Tile, b: Tile) -> None:
        steps = a.depth // (4 * self.split.depth)
        length = 64 * steps * len(self.rows) * len(self.columns)
        unrolls = length <= _MOST_UNROLLED and self.context.capabilities.unrolls
        with self.b.loop(steps, hint="unrolled" if unrolls else "rolled") as counter:
            depth = (self.context.hold(counter, steps) * self.split.depth + self.part) * 4
            if a.along_depth or b.along_depth:
                self._add_dots(a, b, depth)
            else:
                self._add_outer_products(a, b, depth)

    def _add_outer_products(self, a: Tile, b: Tile, depth: Index) -> None:
        """Four, each to and fro, so that a multiply-add shares an operand with the one before."""
        totals = self.lines()
        for at in range(4):
            left = [x for row in self.rows for x in self._read(a, row, depth + at)]
            right = [x for column in self.columns for x in self._read(b, column, depth + at)]
            for i, (x, line) in enumerate(zip(left, totals, strict=True)):
                for j in range(len(line))[:: -1 if i % 2 else 1]:
                    line[j] = self.b.apply("fma", x, right[j], line[j])
        self.set_lines(totals)

    def _add_dots(self, a: Tile, b: Tile, depth: Index) -> None:
        left, right = self._reader(a, self.rows, depth), self._reader(b, self.columns, depth)
        if self.context.capabilities.unrolls:  # then there are registers to read them all first
            list(map(left, range(len(self.sums)))), list(map(right, range(len(self.sums[0]))))
        for i, j in _pairs(len(self.sums), len(self.sums[0])):
            total = self.sums[i][j].get()
            for x, y in zip(left(i), right(j), strict=True):
                total = self.b.apply("fma", x, y, total)
            self.sums[i][j].set(total)

    def _reader(
        self, tile: Tile, firsts: list[Index], depth: Index
    ) -> Callable[[int], list[Value]]:
        """Gives four steps of depth for one of this invocation's rows, read when first wanted."""
        read = cache(partial(self._read, tile))

        def line(at: int) -> list[Value]:
            if tile.along_depth:
                return read(firsts[at // 4] + at % 4, depth)
            return [read(firsts[at // 4], depth + i)[at % 4] for i in range(4)]

        return line

    def lines(self) -> list[list[Value]]:
        return [[variable.get() for variable in row] for row in self.sums]

    def set_lines(self, lines: Sequence[Sequence[Value]]) -> None:
        for variables, line in zip(self.sums, lines, strict=True):
            for variable, value in zip(variables, line, strict=True):
                variable.set(value)

    def unit(self, down: int, across: int) -> list[list[Value]]:
        return [[x.get() for x in row[4 * across :][:4]] for row in self.sums[4 * down :][:4]]

    def stage(self, down: int, across: int, strip: Tile) -> None:
        for j, column in self._in_strip(across, strip):
            for row, line in enumerate(self.unit(down, j)):
                at = strip.at(self.down * 4 + row, column) + self.part * strip.size
                self.b.store(self.memory, self.context.index(at), pack(self.context, line))
