"""A product on matrices of known layout, in which only the left operand takes shared memory.

The right one goes straight from memory into the subgroup that multiplies it, and the results go
straight out. A core then holds more workgroups, and one's arithmetic hides another's waits.

For 16-byte accesses an invocation needs 8 neighbours, where the layout gives it pairs that are 8
apart. But a sum takes its terms in any order, and any column can be summed in any place. So each
chunk of 32 is permuted: the depth of the left operand as it is stored, and the columns as they are
fetched.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from texelrt.kernels.emit import Lane
from texelrt.kernels.kernel import Kernel
from texelrt.kernels.quads import QuadSums
from texelrt.kernels.results import take_turn
from texelrt.kernels.tiles import Axis, Epilogue, Loader
from texelrt.primitives.walk import nodes
from texelrt.shader.ir import Memory, Value, is_buffer_load
from texelrt.sizes.index import Index
from texelrt.sizes.size import ceil_div, same

CHUNK = 32
SHORT_EPILOGUE = 12  # nodes


class LeftLoader(Loader):
    """Stores each value where the right operand's value of the same depth will meet it."""

    def put(self, memory: Memory, row: Index, depth: Index, vector: Value) -> None:
        context, tile = self.context, self.tile
        chunk, member = depth // CHUNK * CHUNK, depth % CHUNK // 8
        if not tile.along_depth:
            super().put(memory, row, chunk + depth % 8 // 2 * 8 + member * 2 + depth % 2, vector)
            return
        for word in range(4):
            place = context.index(tile.at(row, chunk + 8 * word)), context.index(member)
            context.b.effect("store_word", "void", (*place, vector[word]), memory)


def run_of(kernel: Kernel, sums: QuadSums) -> int:
    """How many neighbouring results an invocation gets. Partial sums keep their natural places."""
    if sums.split.depth > 1:
        return 0
    return 8 if kernel.out.storage.bits == 16 and len(sums.columns) % 2 == 0 else 4


def _line_columns(sums: QuadSums, run: int) -> list[Index]:
    """The two columns that this invocation fetches for each of its units."""
    quad, count = sums.quad, len(sums.columns)
    if not run:
        return [first + quad + line for first in sums.columns for line in (0, 8)]
    first = sums.right * (16 * count) + quad // 2 * run + quad % 2
    return [first + at // run * 4 * run + at % run for at in range(0, 4 * count, 2)]


def multiply(
    sums: QuadSums,
    left: LeftLoader,
    right: Loader,
    corner: tuple[Index, Index],
    run: int,
    doubled: bool,
) -> None:
    """While one step multiplies, the next one's operands are on their way."""
    context, b, tile = sums.context, sums.b, left.tile
    steps = ceil_div(left.depth.extent, tile.depth)
    chunks = [(sums.part + at) * CHUNK for at in range(0, tile.depth // CHUNK, sums.split.depth)]
    right.corners = [(column, sums.member * 8) for column in _line_columns(sums, run)]

    def turn_to(step: Index) -> None:
        left.tile = replace(tile, shift=step % 2 * tile.size) if doubled else tile

    first = left.fetch(corner[0], Index.of(0))
    held = [list(map(b.variable, right.fetch(corner[1], chunk))) for chunk in chunks]
    left.commit(sums.memory, first)
    b.barrier()
    if not same(steps, 1):
        with b.loop(context.size(steps), start=1, hint="rolled") as counter:
            step = context.hold(counter, steps)
            turn_to(step + 1)
            depth, start = step * tile.depth, b.mark()
            vectors = left.fetch(corner[0], depth)
            fetching = b.since(start)
            early = list(filter(is_buffer_load, fetching))
            for chunk, variables in zip(chunks, held, strict=True):
                _add_chunk(sums, left, chunk, [variable.get() for variable in variables])
                mark = b.mark()
                fetched = right.fetch(corner[1], depth + chunk)
                # Plain halves can arrive in the registers that have just been used. What must be
                # decoded or masked has to be there by now.
                if not all(map(is_buffer_load, fetched)):
                    early += filter(is_buffer_load, b.since(mark))
                for variable, vector in zip(variables, fetched, strict=True):
                    variable.set(vector)
            b.reorder(start, [*early, *b.since(start + len(fetching))])
            if not doubled:
                b.barrier()
            turn_to(step)
            left.commit(sums.memory, vectors)
            b.barrier()
        turn_to(context.hold(context.size(steps - 1), steps))
    for chunk, variables in zip(chunks, held, strict=True):
        _add_chunk(sums, left, chunk, [variable.get() for variable in variables])
    left.watch.report()
    right.watch.report()


def _add_chunk(sums: QuadSums, left: Loader, chunk: Index, lines: Sequence[Value]) -> None:
    for half in (0, 1):
        words = [line[2 * half + at] for line in lines for at in (0, 1)]
        right = {
            column: sums.operand("b", words[4 * at :][:4]) for at, column in enumerate(sums.columns)
        }
        sums.add_step(left.tile, chunk + 16 * half, right.__getitem__)


def write_out(
    kernel: Kernel,
    sums: QuadSums,
    outer: Lane,
    axes: tuple[Axis, Axis],
    corner: tuple[Index, Index],
) -> None:
    """A few rows of units at a time, with one copy of the epilogue. Their loads wait together."""
    context, b, run = sums.context, sums.b, run_of(kernel, sums)
    down, across = len(sums.rows), len(sums.columns)
    most = 8 if len(nodes([kernel.value])) <= SHORT_EPILOGUE else 4  # units
    each = max(n for n in range(1, down + 1) if down % n == 0 and (n == 1 or n * across <= most))
    chosen = [[b.variable(sums.zero) for _ in range(across)] for _ in range(each)]
    first_column = corner[1] + sums.right * (16 * across) + sums.member * run

    def part(turn: int) -> list[Iterator[Value]]:
        return [(unit.get() for unit in row) for row in sums.sums[turn * each :][:each]]

    with b.loop(down // each) as counter:
        skipped = context.hold(counter, down // each) * (each * 16 * sums.split.rows)
        places = [
            (corner[0] + skipped + row, first_column + column, b.const(True, "bool"))
            for row in sums.line_rows()[: 2 * each]
            for column in range(0, 16 * across, 4 * run)
        ]
        epilogue = Epilogue(context, kernel, outer, axes, places, run)
        take_turn(counter, down // each, chosen, part)
        lines = [line for row in chosen for line in sums.lines_of([x.get() for x in row])]
        epilogue.write(line[at : at + run] for line in lines for at in range(0, len(line), run))
