"""Matrices whose layout is known, so that values enter and leave them without shared memory.

Vulkan leaves the layout to the driver, so `probe` asks. We use one kind of answer, that of NVIDIA's
16x16 matrices. Call a row of `a` or of the sums, and a column of `b`, a line. Each quad of
neighbouring invocations holds two lines, 8 apart. Of each line, its n-th member holds the pairs at
2n and at 2n + 8. A member's four pairs are numbered by line first, and then by place.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from texelrt.kernels.kernel import Quads
from texelrt.kernels.sums import MatrixSums
from texelrt.primitives.types import Array
from texelrt.shader.builder import Builder
from texelrt.shader.ir import Shader, Value
from texelrt.sizes.index import Index

SUBGROUP, SHAPE = 32, (16, 16, 16)
PROBE_BYTES = 2048


def probe() -> Shader:
    """Stores an `a`, a `b` and a `sum` by lines. A value tells its invocation and its component."""
    b = Builder(SUBGROUP)
    b.subgroup, out = SUBGROUP, b.buffer(writable=True)
    numbers = [(b.builtin("lane") * 8 + at).cast("f32") for at in range(8)]
    words = tuple(map(b.pack_half, numbers[::2], numbers[1::2]))
    for at, use in enumerate(Quads._fields):
        op, parts, pitch = (
            ("matrix_of", numbers, 16) if use == "sum" else ("matrix_of_words", words, 8)
        )
        matrix = b.effect(op, f"matrix:{use}:16:16", tuple(parts))
        args = b.value(128 * at), b.value(pitch), matrix
        b.effect("matrix_store", "void", args, (out, use == "b"))
    return b.finish("matrix_layout", 0)


def from_probe(data: Array) -> Quads | None:
    """The layout, if the bytes that `probe` stored show one of our kind."""
    line, place = np.indices((16, 16))
    holder, pair = line % 8 * 4 + place % 8 // 2, line // 8 * 2 + place // 8
    orders = []
    for found in (*data[:1024].view(np.float16).reshape(2, -1), data[1024:].view(np.float32)):
        found = found.reshape(16, 16)
        order = np.argsort(found[::8, ::8], axis=None)
        if not np.array_equal(found, 8 * holder + 2 * np.argsort(order)[pair] + place % 2):
            return None
        orders.append(tuple(order.tolist()))
    return Quads(*orders)


class QuadSums(MatrixSums):
    """Its lines are whole rows, as far as this invocation has them: four values of each unit."""

    def _declare(self) -> None:
        super()._declare()
        assert self.context.capabilities.quads
        self._quads = self.context.capabilities.quads
        lane = self.context.thread() % SUBGROUP
        self.quad, self.member = lane // 4, lane % 4

    def line_rows(self) -> list[Index]:
        return [row + self.quad + below for row in self.rows for below in (0, 8)]

    def line_columns(self) -> list[Index]:
        return [first + self.member * 2 + at for first in self.columns for at in (0, 1, 8, 9)]

    def operand(self, use: str, words: Sequence[Value]) -> Value:
        """An `a` or a `b`, from its four pairs."""
        ordered = tuple(words[pair] for pair in getattr(self._quads, use))
        return self.b.effect("matrix_of_words", f"matrix:{use}:16:16", ordered)

    def lines_of(self, units: Sequence[Value]) -> list[list[Value]]:
        """The two lines of a row of units."""
        at = [2 * self._quads.sum.index(pair) + side for pair in range(4) for side in (0, 1)]
        parts = list(map(self.components, units))
        return [[part[i] for part in parts for i in half] for half in (at[:4], at[4:])]

    def lines(self) -> list[list[Value]]:
        return [line for row in self.sums for line in self.lines_of([x.get() for x in row])]

    def unit(self, lines: Sequence[Sequence[Value]], down: int, across: int) -> Value:
        pairs = pairs_of(lines, down, across)
        components = tuple(value for pair in self._quads.sum for value in pairs[pair])
        return self.b.effect("matrix_of", self.type, components)


def pairs_of(lines: Sequence[Sequence[Value]], down: int, across: int) -> list[Sequence[Value]]:
    """The four pairs of one unit."""
    return [line[4 * across + at :][:2] for line in lines[2 * down :][:2] for at in (0, 2)]
