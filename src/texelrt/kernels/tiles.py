"""Tiles in shared memory: filling them from expressions, and writing results out of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from texelrt.kernels import gates, halves
from texelrt.kernels.codes import bound, without_cast
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, Lane, lane_at, lanes_at
from texelrt.kernels.kernel import Kernel, is_contiguous
from texelrt.kernels.maps import lanes_in
from texelrt.primitives.expr import Expr
from texelrt.primitives.walk import children, largest_load, nodes
from texelrt.shader.ir import Memory, Value, is_buffer_load
from texelrt.sizes.index import Index, IndexLike, Var, unflatten
from texelrt.sizes.size import Dim, is_multiple, product

# The row and the column where a run of results starts, and whether this invocation is to store it.
Place = tuple[Index, Index, Value]
_Spot = tuple[Lane, Value]  # a place on an axis, and whether that is before its end


@dataclass(frozen=True)
class Axis:
    """Several variables that a tile treats as one, outermost first."""

    variables: tuple[Var, ...]

    @property
    def extent(self) -> Dim:
        return product(variable.extent for variable in self.variables)

    def at(self, position: Index) -> dict[Var, Index]:
        return lane_at(self.variables, position)

    def run(self, first: Index, count: int) -> list[dict[Var, Index]]:
        return lanes_at(self.variables, first, count)


@dataclass(frozen=True)
class Tile:
    """`rows` by `depth` values in 16-byte vectors, which run along the depth or along the rows."""

    rows: int
    depth: int
    width: int  # values in a vector: 8 halves or 4 floats
    along_depth: bool = True
    # Puts each invocation's four neighbouring rows far apart, which keeps its reads off one bank.
    dealt: bool = False
    start: int = 0
    shift: IndexLike = 0  # more than `start`, where two tiles take turns

    @property
    def lines(self) -> int:
        return self.rows if self.along_depth else self.depth

    @property
    def vectors_in_line(self) -> int:
        return (self.depth if self.along_depth else self.rows) // self.width

    @property
    def pitch(self) -> int:
        """Odd, so that the lines start in different banks."""
        return self.vectors_in_line | 1

    @property
    def size(self) -> int:
        return self.lines * self.pitch

    @property
    def end(self) -> int:
        return self.start + self.size

    def moved(self, start: int) -> Tile:
        return replace(self, start=start)

    def at(self, row: IndexLike, depth: IndexLike) -> Index:
        """The vector that holds a value."""
        row, depth = Index.of(row), Index.of(depth)
        if not self.along_depth:
            return depth * self.pitch + row // self.width + self.start + self.shift
        if self.dealt:
            row = row % 4 * (self.rows // 4) + row // 4
        return row * self.pitch + depth // self.width + self.start + self.shift


def runs_along_depth(expr: Expr, rows: Axis, depth: Axis) -> bool:
    """Which way a tile's vectors should run, to match the operand in memory."""
    load = largest_load([expr])
    if load is None or not rows.variables or not is_contiguous(load, rows.variables[-1]):
        return True
    return bool(depth.variables) and is_contiguous(load, depth.variables[-1])


def _block_depth(vectors: int, threads: int) -> int:
    """Of the blocks that are turned. Deep ones take fewer loads, but may leave invocations idle."""
    return 2 if 0 < vectors % (4 * threads) <= 2 * threads else 4


def vectors_each(vectors: int, threads: int, turns: bool) -> int:
    """How many of a tile's vectors a `Loader` has each invocation fetch."""
    block = _block_depth(vectors, threads) if turns else 1
    return block * -(-vectors // (block * threads))


def pack(context: ShaderContext, values: Sequence[Value]) -> Value:
    """Eight values as halves, or four as floats, in one vector."""
    b = context.b
    if len(values) == 8:
        return b.vector([b.pack_half(*values[i : i + 2]) for i in range(0, 8, 2)])
    return b.vector([value.bitcast("u32") for value in values])


def read_floats(context: ShaderContext, memory: Memory, index: Index) -> list[Value]:
    vector = context.b.load(memory, context.index(index))
    return [vector[lane].bitcast("f32") for lane in range(4)]


class Loader:
    """Fills tiles of one operand in two steps, so that loads can overlap other work.

    Rows past the end hold anything, since their results are dropped. Depth past the end holds zero.
    Where the tile's vectors run across the operand's, an invocation turns blocks of four rows.
    """

    def __init__(
        self, context: ShaderContext, expr: Expr, outer: Lane, rows: Axis, depth: Axis, tile: Tile
    ) -> None:
        self.context, self.expr, self.outer = context, expr, outer
        self.rows, self.depth, self.tile = rows, depth, tile
        self.reach = tile.depth  # fetches go up to the next multiple of this, along the depth
        self.watch = halves.Watch(context)
        self.turns = not tile.along_depth and runs_along_depth(expr, rows, depth)
        self.along_depth = tile.along_depth or self.turns
        me, threads = context.thread(), context.b.workgroup
        vectors = tile.lines * tile.vectors_in_line
        self.deep = _block_depth(vectors, threads) if self.turns else 1
        self.count = vectors // self.deep
        self.shares = [me + first for first in range(0, self.count, threads)]
        self.corners = list(map(self._block if self.turns else self._corner, self.shares))
        self._places: dict[tuple[Axis, int, Index], list[_Spot]] = {}

    def _corner(self, share: Index) -> tuple[Index, Index]:
        share, each = self.context.clamped(share, self.count), self.tile.vectors_in_line
        line, along = share // each, share % each * self.tile.width
        if each in (2, 4) and self.tile.lines % 8 == 0 and not self.tile.dealt:
            # Eight invocations store together. Lines `each` apart put them in different banks.
            near = 8 // each
            line = line // 8 * 8 + line % near * each + line % 8 // near
        return (line, along) if self.tile.along_depth else (along, line)

    def _block(self, share: Index) -> tuple[Index, Index]:
        share = self.context.clamped(share, self.count)
        size, along = self.deep, 8 // self.deep
        down, deep = self.tile.rows // 4, self.tile.depth // size
        if down % size or deep % along:
            return share // deep * 4, share % deep * size
        # Eight invocations store together, and these blocks lie in different banks.
        far, late, near, early = unflatten(share, (down // size, deep // along, size, along))
        return (far * size + near) * 4, (late * along + early) * size

    def fetch(self, first_row: Index, first_depth: Index) -> list[Value]:
        context, tile = self.context, self.tile
        lanes: list[Lane] = []
        masks: list[Value] = []
        for row, depth in self.corners:
            for (at_row, real_row), (at_depth, real_depth) in self._lanes(
                first_row + row, first_depth + depth
            ):
                lanes.append({**self.outer, **at_row, **at_depth})
                masks.append(real_row & real_depth)
        values = Emitter(context, lanes, masks).floats(self.expr)
        if tile.width == 8:
            known = zip(masks, map(bound, values), strict=True)
            self.watch.add([context.b.select(mask, value, 0) for mask, value in known])
        values = [
            context.b.select(mask, without_cast(context, value), 0)
            for mask, value in zip(masks, values, strict=True)
        ]
        return [
            pack(context, values[i : i + tile.width]) for i in range(0, len(values), tile.width)
        ]

    def _lanes(self, row: Index, depth: Index) -> list[tuple[_Spot, _Spot]]:
        """Those of the vectors at a corner, in the tile's order."""
        width = self.tile.width
        if not self.along_depth:
            rows = self._along(self.rows, row, self.tile.rows, width)
            return list(itertools.product(rows, self._along(self.depth, depth, self.reach, 1)))
        rows = [self._row(row + line) for line in range(width if self.turns else 1)]
        depths = self._along(self.depth, depth, self.reach, self.deep if self.turns else width)
        return [(row, depth) for depth in depths for row in rows]

    def _row(self, row: Index) -> _Spot:
        if not is_multiple(self.rows.extent, self.tile.rows):
            row = self.context.clamped(row, self.rows.extent)
        return self._along(self.rows, row, 1, 1)[0]

    def _along(self, axis: Axis, first: Index, tile_extent: int, count: int) -> list[_Spot]:
        key = (axis, count, first)
        if key not in self._places:
            tests = [self.context.b.const(True, "bool")] * count
            if not is_multiple(axis.extent, tile_extent):
                alike = lanes_in(axis.extent, count)  # this many lanes have one answer
                ends = [
                    self.context.below((first + i) // alike, axis.extent // alike)
                    for i in range(0, count, alike)
                ]
                tests = [test for test in ends for _ in range(alike)]
            self._places[key] = list(zip(axis.run(first, count), tests, strict=True))
        return self._places[key]

    def commit(self, memory: Memory, vectors: Sequence[Value]) -> None:
        b = self.context.b
        for at, (share, (row, depth)) in enumerate(zip(self.shares, self.corners, strict=True)):
            with b.when(self.context.below(share, self.count)):
                for step in range(self.deep):
                    self.put(memory, row, depth + step, vectors[self.deep * at + step])

    def put(self, memory: Memory, row: Index, depth: Index, vector: Value) -> None:
        self.context.b.store(memory, self.context.index(self.tile.at(row, depth)), vector)


Wanted = tuple[Loader, Index, Index]  # a tile, by its first row and its first depth


def fill(memory: Memory, wanted: Sequence[Wanted], use: Callable[[], None] | None = None) -> None:
    """Fills tiles. They are on their way during the last `use` of those that they replace."""
    b = wanted[0][0].context.b
    start = b.mark()
    fetched = [loader.fetch(row, depth) for loader, row, depth in wanted]
    if use:
        fetching = b.since(start)
        use()
        # Decoding, or any other use of what was fetched, would wait for it.
        b.reorder(start, [*filter(is_buffer_load, fetching), *b.since(start + len(fetching))])
        b.barrier()
    for (loader, _, _), vectors in zip(wanted, fetched, strict=True):
        loader.commit(memory, vectors)


@dataclass(frozen=True)
class _Piece:
    """Neighbouring results of one invocation, which one access stores."""

    emitter: Emitter
    real: Value


class Epilogue:
    """Applies a kernel's value to runs of `width` sums, and stores the results.

    Making it starts the loads of biases and residuals, so they arrive while the sums are gathered.
    """

    def __init__(
        self,
        context: ShaderContext,
        kernel: Kernel,
        outer: Lane,
        axes: tuple[Axis, Axis],
        places: Sequence[Place],
        width: int,
    ) -> None:
        self.context, self.kernel, self.outer, self.width = context, kernel, outer, width
        self.rows, self.columns = axes
        self.runs = [self._start(*place) for place in places]

    def _start(self, row: Index, column: Index, real: Value) -> list[_Piece]:
        context, extent = self.context, self.columns.extent
        width = lanes_in(extent, self.width)
        outer = {**self.outer, **self.rows.at(context.clamped(row, self.rows.extent))}
        real &= context.below(row, self.rows.extent)
        pieces = []
        for first in range(0, self.width, width):
            vector = (column + first) // width
            start = context.clamped(vector, extent // width) * width
            lanes = gates.stored(self.kernel, self.columns.run(start, width))
            emitter = Emitter(context, [outer | lane for lane in lanes])
            start_loads(emitter, self.kernel.value)
            pieces.append(_Piece(emitter, real & context.below(vector, extent // width)))
        return pieces

    def write(self, runs: Iterable[Sequence[Value]]) -> None:
        """Takes the sums for each place."""
        for pieces, sums in zip(self.runs, runs, strict=True):
            width = self.width // len(pieces)
            for at, piece in enumerate(pieces):
                gates.give(piece.emitter, self.kernel, sums[at * width : (at + 1) * width])
                values = piece.emitter(self.kernel.value)
                with self.context.b.when(piece.real):
                    piece.emitter.store(self.kernel, values)


def start_loads(emitter: Emitter, value: Expr) -> None:
    """Emits, ahead of their use, the loads that need no mask and no other value."""
    exprs = nodes([value])
    if not any(expr.op == "masked" or expr.binds for expr in exprs):
        for expr in exprs:
            if expr.op == "load" and next(children(expr), None) is None:
                emitter(expr)
