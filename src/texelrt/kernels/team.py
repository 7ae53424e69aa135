"""Reductions across the invocations of a workgroup."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.kernels import scalars
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.scalars import Scalar
from texelrt.primitives.types import Type
from texelrt.shader.ir import Memory


class Team:
    """`count` invocations that lie `stride` apart; both are powers of two."""

    def __init__(self, context: ShaderContext, count: int, stride: int = 1) -> None:
        self.context, self.count, self.stride = context, count, stride
        self._memory: Memory | None = None

    def reduce(self, kind: str, type: Type, values: Sequence[Scalar]) -> list[Scalar]:
        """Every member gets the same result. The whole workgroup must call this together."""
        b, stride, count = self.context.b, self.stride, self.count
        results = list(values)
        while count > 1:
            ways = 2 if stride < b.subgroup else min(count, 8)
            if stride < b.subgroup:
                groups = [[value, self._shuffled(value, type, stride)] for value in results]
            else:
                groups = self._exchanged(results, type, stride, ways)
            for lane, (total, *others) in enumerate(groups):
                for other in others:
                    total = scalars.combine(b, kind, type, total, other)
                results[lane] = total
            stride, count = stride * ways, count // ways
        return results

    def _shuffled(self, value: Scalar, type: Type, mask: int) -> Scalar:
        b = self.context.b
        words = [b.effect("shuffle_xor", "u32", (word,), mask) for word in scalars.to_words(value)]
        return scalars.from_words(words, type)

    def _exchanged(
        self, values: Sequence[Scalar], type: Type, stride: int, ways: int
    ) -> list[list[Scalar]]:
        b, me = self.context.b, self.context.index(self.context.thread())
        words = [scalars.to_words(value) for value in values]
        each = len(words[0])
        memory = self._memory = self._memory or b.shared("u32", 0)
        memory.length = max(memory.length, len(values) * each * b.workgroup)
        for row, word in enumerate(word for lane in words for word in lane):
            b.store(memory, me + row * b.workgroup, word)
        b.barrier()
        first = me & ~((ways - 1) * stride)

        def read(lane: int, way: int) -> Scalar:
            rows = range(lane * each, (lane + 1) * each)
            parts = [b.load(memory, first + (row * b.workgroup + way * stride)) for row in rows]
            return scalars.from_words(parts, type)

        groups = [[read(lane, way) for way in range(ways)] for lane in range(len(values))]
        b.barrier()
        return groups
