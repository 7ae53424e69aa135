"""A workgroup's tile of running sums, held by matrix units or in each invocation's registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from texelrt.kernels.context import ShaderContext
from texelrt.kernels.kernel import Capabilities
from texelrt.kernels.tiles import Tile, pack, read_floats
from texelrt.shader.builder import Variable
from texelrt.shader.ir import Memory, Value
from texelrt.sizes.index import Index, unflatten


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

    @staticmethod
    def best(capabilities: Capabilities, half: bool) -> Units:
        if half and capabilities.matrix:
            return Units(capabilities.matrix, capabilities.subgroup)
        return Units()

    @property
    def width(self) -> int:
        """The values in 16 bytes of an operand's tile."""
        return 8 if self.subgroup else 4

    def threads(self, split: Split) -> int:
        return split.workers * (self.subgroup or 1)

    def tile(self, rows: int, depth: int, along_depth: bool = True) -> Tile:
        return Tile(rows, depth, self.width, along_depth, dealt=not self.subgroup)

    def sums(
        self, context: ShaderContext, memory: Memory, rows: int, columns: int, split: Split
    ) -> Sums:
        kind = _MatrixSums if self.subgroup else _RegisterSums
        return kind(context, memory, self, rows, columns, split)


class Sums(Protocol):
    def add_product(self, a: Tile, b: Tile) -> None: ...

    def keep(self, a: Tile) -> None:
        """Matrix units take a left operand into registers, which frees its shared memory."""

    def clear(self) -> None: ...

    def scale_rows(self, factors: Tile) -> None:
        """Each line of `factors` is one factor, repeated for the width of a unit."""

    def stage(self, strip: int, tile: Tile) -> None:
        """Writes one unit's height from every worker. Partial sums follow one another."""


class _Dealt:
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
        worker = context.thread() // (units.subgroup or 1)
        self.part, self.down, self.right = unflatten(
            worker, (split.depth, split.rows, split.columns)
        )
        # Units are dealt in turn, so a strip of the tile has one from each worker.
        self.rows = [(self.down + i) * self.m for i in range(0, rows // self.m, split.rows)]
        self.columns = [
            (self.right + i) * self.n for i in range(0, columns // self.n, split.columns)
        ]

    def clear(self) -> None:
        for variable in (variable for row in self.sums for variable in row):
            variable.set(self.zero)

    def keep(self, a: Tile) -> None:
        pass


class _MatrixSums(_Dealt):
    def __init__(
        self,
        context: ShaderContext,
        memory: Memory,
        units: Units,
        rows: int,
        columns: int,
        split: Split,
    ) -> None:
        super().__init__(context, memory, units, rows, columns, split)
        self.type = f"matrix:sum:{self.m}:{self.n}"
        self.zero = self.b.pure("matrix_zero", self.type)
        self.sums = [[self.b.variable(self.zero) for _ in self.columns] for _ in self.rows]
        self.kept: dict[tuple[Index, Index], Value] = {}

    def _load(self, type: str, tile: Tile, at: Index, by_columns: bool) -> Value:
        args = (self.context.index(at), self.b.value(tile.pitch))
        return self.b.effect("matrix_load", type, args, (self.memory, by_columns))

    def _depths(self, tile: Tile) -> list[Index]:
        return [(self.part + i) * self.k for i in range(0, tile.depth // self.k, self.split.depth)]

    def _left(self, a: Tile, row: Index, depth: Index) -> Value:
        if (row, depth) in self.kept:
            return self.kept[row, depth]
        return self._load(f"matrix:a:{self.m}:{self.k}", a, a.at(row, depth), not a.along_depth)

    def keep(self, a: Tile) -> None:
        self.kept = {
            (row, at): self._left(a, row, at) for row in self.rows for at in self._depths(a)
        }

    def add_product(self, a: Tile, b: Tile) -> None:
        b_type = f"matrix:b:{self.k}:{self.n}"
        sums = [[variable.get() for variable in row] for row in self.sums]
        for depth in self._depths(a):
            rights = [self._load(b_type, b, b.at(at, depth), b.along_depth) for at in self.columns]
            for row, at in zip(sums, self.rows, strict=True):
                left = self._left(a, at, depth)
                for j, right in enumerate(rights):
                    row[j] = self.b.effect("matrix_multiply_add", self.type, (left, right, row[j]))
        for variables, row in zip(self.sums, sums, strict=True):
            for variable, value in zip(variables, row, strict=True):
                variable.set(value)

    def scale_rows(self, factors: Tile) -> None:
        for variables, row in zip(self.sums, self.rows, strict=True):
            scale = self._load(self.type, factors, factors.at(row, 0), False)
            for variable in variables:
                variable.set(self.b.effect("mul", self.type, (variable.get(), scale)))

    def stage(self, strip: int, tile: Tile) -> None:
        for variable, column in zip(self.sums[strip], self.columns, strict=True):
            at = tile.at(self.down * self.m, column) + self.part * tile.size
            args = (self.context.index(at), self.b.value(tile.pitch), variable.get())
            self.b.effect("matrix_store", "void", args, (self.memory, False))


class _RegisterSums(_Dealt):
    def __init__(
        self,
        context: ShaderContext,
        memory: Memory,
        units: Units,
        rows: int,
        columns: int,
        split: Split,
    ) -> None:
        super().__init__(context, memory, units, rows, columns, split)
        self.zero = self.b.const(0, "f32")
        across = range(4 * len(self.columns))
        self.sums = [
            [self.b.variable(self.zero) for _ in across] for _ in range(4 * len(self.rows))
        ]

    def _read(self, tile: Tile, firsts: list[Index], depth: Index) -> list[list[Value]]:
        """Four steps of depth for each of this invocation's rows."""
        lines: list[list[Value]] = []
        for first in firsts:
            corners = [
                (first + i, depth) if tile.along_depth else (first, depth + i) for i in range(4)
            ]
            block = [read_floats(self.context, self.memory, tile.at(*at)) for at in corners]
            lines += block if tile.along_depth else map(list, zip(*block, strict=True))
        return lines

    def add_product(self, a: Tile, b: Tile) -> None:
        steps = a.depth // (4 * self.split.depth)
        with self.b.loop(steps, hint="unrolled" if steps <= 4 else "rolled") as counter:
            depth = (self.context.hold(counter, steps) * self.split.depth + self.part) * 4
            lefts, rights = self._read(a, self.rows, depth), self._read(b, self.columns, depth)
            for variables, left in zip(self.sums, lefts, strict=True):
                for variable, right in zip(variables, rights, strict=True):
                    total = variable.get()
                    for x, y in zip(left, right, strict=True):
                        total = self.b.apply("fma", x, y, total)
                    variable.set(total)

    def scale_rows(self, factors: Tile) -> None:
        for row, variables in enumerate(self.sums):
            at = factors.at(self.rows[row // 4] + row % 4, 0)
            scale = read_floats(self.context, self.memory, at)[0]
            for variable in variables:
                variable.set(variable.get() * scale)

    def stage(self, strip: int, tile: Tile) -> None:
        for row, variables in enumerate(self.sums[4 * strip : 4 * strip + 4]):
            for j, column in enumerate(self.columns):
                at = tile.at(self.down * 4 + row, column) + self.part * tile.size
                vector = pack(self.context, [v.get() for v in variables[4 * j : 4 * j + 4]])
                self.b.store(self.memory, self.context.index(at), vector)
