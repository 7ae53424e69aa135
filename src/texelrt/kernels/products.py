"""The tiled schedule for matrix products and, as implicit products, convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from texelrt.kernels import straight
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.kernel import Capabilities, Kernel, moving
from texelrt.kernels.quads import QuadSums
from texelrt.kernels.results import write_from_registers, write_in_strips
from texelrt.kernels.sums import RegisterSums, Split, Sums, Units
from texelrt.kernels.tiles import Axis, Loader, Tile, Wanted, fill, runs_along_depth
from texelrt.primitives.tensor import Primitive
from texelrt.shader.ir import Memory
from texelrt.sizes.index import Index, Var, unflatten
from texelrt.sizes.size import ceil_div, same


class Product:
    """A contraction as a batch of matrix products. `variables` are in the result's memory order."""

    def __init__(self, source: Primitive, variables: Sequence[Var]) -> None:
        a, b = source.exprs
        variables = moving(variables)
        self.a, self.b = (b, a) if variables and variables[-1] in a.free else (a, b)
        self.batch = Axis(tuple(v for v in variables if v in self.a.free and v in self.b.free))
        self.columns = Axis(tuple(v for v in variables if v not in self.a.free))
        self.rows = Axis(tuple(v for v in variables if v in self.a.free and v not in self.b.free))
        self.depth = Axis(moving(source.loops))
        # Results are stored in vectors along the columns.
        self.can_tile = bool(variables) and variables[-1] in self.columns.variables


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    split: Split
    strips: int = 1  # side by side; narrow ones need less shared memory, and fewer registers
    straight: bool = False  # see `straight.py`
    turned: bool = False  # whether vectors in shared memory run across the depth; see `Loader`
    doubled: bool = False  # whether two left tiles take turns, which saves a barrier

    def __str__(self) -> str:
        kind = "_straight" * self.straight + "_turned" * self.turned + "_doubled" * self.doubled
        split = self.split
        size = f"{self.rows}x{self.columns}x{self.depth}"
        return f"{size}_by{split.rows}x{split.columns}x{split.depth}{kind}"

    def strip(self, units: Units) -> Tile:
        return Tile(self.split.rows * units.shape[0], self.columns // self.strips, 4)

    def shared_vectors(self, units: Units, product: Product) -> int:
        a, b = self.tiles(units, product)
        operands = a.size * (1 + self.doubled) + b.size * (not self.straight)
        return max(operands, self.staged_vectors(units))

    def staged_vectors(self, units: Units) -> int:
        """For the sums, on their way out."""
        stages = (bool(units.subgroup) and not self.straight) or self.split.depth > 1
        return stages * self.strip(units).size * self.split.depth

    def tiles(self, units: Units, product: Product) -> tuple[Tile, Tile]:
        a, b = (
            not self.turned and runs_along_depth(*operand, product.depth)
            for operand in ((product.a, product.rows), (product.b, product.columns))
        )
        return units.tile(self.rows, self.depth, a), units.tile(self.columns, self.depth, b)


def schedule(
    kernel: Kernel, product: Product, capabilities: Capabilities, units: Units, tiling: Tiling
) -> ShaderContext:
    context = ShaderContext(capabilities, units.threads(tiling.split))
    context.b.subgroup = units.subgroup
    memory = context.b.shared("u32x4", tiling.shared_vectors(units, product))
    counts = [
        product.batch.extent,
        ceil_div(product.rows.extent, tiling.rows),
        ceil_div(product.columns.extent, tiling.columns),
    ]
    with context.workgroups(counts[0] * counts[1] * counts[2]) as group:
        batch, down, across = unflatten(group, counts)
        outer = product.batch.at(batch)
        corner = down * tiling.rows, across * tiling.columns
        a, b = tiling.tiles(units, product)
        left = context, product.a, outer, product.rows, product.depth, a
        right = Loader(context, product.b, outer, product.columns, product.depth, b.moved(a.size))
        axes, shape = (product.rows, product.columns), (tiling.rows, tiling.columns, tiling.split)
        if tiling.straight:
            sums: Sums = (quads := QuadSums(context, memory, units, *shape))
            run = straight.run_of(kernel, quads)
            straight.multiply(quads, straight.LeftLoader(*left), right, corner, run, tiling.doubled)
            if run:
                straight.write_out(kernel, quads, outer, axes, corner)
                return context
        else:
            sums = units.sums(context, memory, *shape)
            _multiply(context, memory, sums, (Loader(*left), right), corner, tiling)
        if isinstance(sums, RegisterSums) and tiling.split.depth == 1:
            write_from_registers(kernel, sums, outer, axes, corner)
        else:
            write_in_strips(kernel, sums, tiling.strip(units), outer, axes, corner)
    return context


def _multiply(
    context: ShaderContext,
    memory: Memory,
    sums: Sums,
    loaders: tuple[Loader, Loader],
    corner: tuple[Index, Index],
    tiling: Tiling,
) -> None:
    """While one step multiplies, the next one's tiles are on their way into registers.

    A second pair of tiles in shared memory would save a barrier, but costs an H100 a quarter of its
    speed, since half as many workgroups fit a core.
    """
    b, (left, right) = context.b, loaders
    steps = ceil_div(left.depth.extent, tiling.depth)
    multiply = partial(sums.add_product, left.tile, right.tile)

    def tiles(step: Index) -> list[Wanted]:
        return [(x, at, step * tiling.depth) for x, at in zip(loaders, corner, strict=True)]

    fill(memory, tiles(Index.of(0)))
    b.barrier()
    if not same(steps, 1):
        # Unrolling would spend registers on addresses, and gains nothing across the barriers.
        with b.loop(context.size(steps), start=1, hint="rolled") as counter:
            fill(memory, tiles(context.hold(counter, steps)), multiply)
            b.barrier()
    multiply()
    for loader in loaders:
        loader.watch.report()
