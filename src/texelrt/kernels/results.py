"""Takes a workgroup's finished sums through the epilogue, and into memory.

They go a part at a time, so that a shader has one copy of the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Lane
from texelrt.kernels.kernel import Kernel
from texelrt.kernels.sums import RegisterSums, Sums
from texelrt.kernels.tiles import Axis, Epilogue, Place, Tile, read_floats
from texelrt.shader.builder import Variable
from texelrt.shader.ir import Value
from texelrt.sizes.index import Index, unflatten


def take_turn(
    counter: Value,
    turns: int,
    chosen: Sequence[Sequence[Variable]],
    part: Callable[[int], Iterable[Iterable[Value]]],
) -> None:
    """Sets `chosen` to this turn's `part` of the sums: registers cannot be indexed at run time."""
    for turn in range(turns):
        with counter.builder.when(counter.eq(turn)):
            for variables, values in zip(chosen, part(turn), strict=True):
                for variable, value in zip(variables, values, strict=True):
                    variable.set(value)


def write_from_registers(
    kernel: Kernel,
    sums: RegisterSums,
    outer: Lane,
    axes: tuple[Axis, Axis],
    corner: tuple[Index, Index],
) -> None:
    """A unit has whole sums of neighbouring columns, so it needs no shared memory."""
    context, b, split = sums.context, sums.b, sums.split
    counts = len(sums.rows), len(sums.columns)
    chosen = [[b.variable(sums.zero) for _ in range(4)] for _ in range(4)]
    units = counts[0] * counts[1]
    with b.loop(units, hint="" if context.capabilities.unrolls else "rolled") as counter:
        down, across = unflatten(context.hold(counter, units), counts)
        row = corner[0] + sums.rows[0] + down * (4 * split.rows)
        column = corner[1] + sums.columns[0] + across * (4 * split.columns)
        places = [(row + at, column, b.const(True, "bool")) for at in range(4)]
        epilogue = Epilogue(context, kernel, outer, axes, places, 4)
        take_turn(counter, units, chosen, lambda at: sums.unit(*divmod(at, counts[1])))
        epilogue.write([[variable.get() for variable in line] for line in chosen])


def write_in_strips(
    kernel: Kernel,
    sums: Sums,
    strip: Tile,
    outer: Lane,
    axes: tuple[Axis, Axis],
    corner: tuple[Index, Index],
) -> None:
    """Shared memory joins partial sums, and sorts out what the driver dealt to matrices."""
    context, b = sums.context, sums.b
    counts = sums.shape[0] // strip.rows, sums.shape[1] // strip.depth

    def read(row: Index, column: Index) -> list[Value]:
        at = strip.at(row, column)
        parts = [
            read_floats(context, sums.memory, at + i * strip.size) for i in range(sums.split.depth)
        ]
        return [sum(lane[1:], lane[0]) for lane in zip(*parts, strict=True)]

    strips = counts[0] * counts[1]
    with b.loop(strips, hint="" if context.capabilities.unrolls else "rolled") as counter:
        down, across = unflatten(context.hold(counter, strips), counts)
        at = corner[0] + down * strip.rows, corner[1] + across * strip.depth
        width, shares = _shares(context, kernel, strip)
        places = [(at[0] + row, at[1] + column, real) for row, column, real in shares]
        epilogue = Epilogue(context, kernel, outer, axes, places, width)
        b.barrier()
        for which in range(strips):
            with b.when(counter.eq(which)):
                sums.stage(*divmod(which, counts[1]), strip)
        b.barrier()
        epilogue.write(
            [x for part in range(0, width, 4) for x in read(row, column + part)]
            for row, column, _ in shares
        )


def _shares(context: ShaderContext, kernel: Kernel, strip: Tile) -> tuple[int, list[Place]]:
    """Deals a strip's results to the invocations, in runs of so many."""
    threads, size = context.b.workgroup, strip.rows * strip.depth
    wide = kernel.out.storage.bits == 16 and strip.depth % 8 == 0
    width = 8 if wide and size >= 8 * threads else 4
    each, count, shares = strip.depth // width, size // width, []
    for first in range(0, count, threads):
        share = context.thread() + first
        mine = context.clamped(share, count)
        shares.append((mine // each, mine % each * width, context.below(share, count)))
    return width, shares
