"""What both of attention's schedules need."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, Lane
from texelrt.kernels.kernel import moving
from texelrt.kernels.tiles import Axis
from texelrt.primitives.tensor import Attention
from texelrt.shader.ir import Value

LOWEST = -3.4028234663852886e38  # a peak starts here, so that it is finite if every score is -inf


class Axes:
    def __init__(self, source: Attention) -> None:
        self.batch = Axis(moving(source.variables[:-2]))
        self.queries, self.outputs = (Axis(moving([v])) for v in source.variables[-2:])
        self.keys, self.channels = (Axis(moving([v])) for v in source.loops)
        # The rows and the depth of the query, the key and the value.
        self.of_operands = (
            (self.queries, self.channels),
            (self.keys, self.channels),
            (self.outputs, self.keys),
        )


def greatest(values: Sequence[Value]) -> Value:
    return reduce(partial(values[0].builder.apply, "max"), values)


def bounds(context: ShaderContext, source: Attention, queries: Sequence[Lane]) -> list[Value]:
    """`Attention.bounds` for some queries together. Without them, every key counts."""
    b, key = context.b, source.loops[0]
    zero, keys = b.const(0, "i32"), context.size(key.extent)
    if not source.bounds:
        return [zero, keys, zero, zero if key in source.score.free else keys]
    emitter = Emitter(context, queries)
    return [
        reduce(partial(b.apply, kind), dict.fromkeys(emitter.floats(bound)))
        for kind, bound in zip(("min", "max", "max", "min"), source.bounds, strict=True)
    ]


def normalized(source: Attention, sums: Sequence[Value], total: Value) -> list[Value]:
    """A row with no weight is NaN, unless the model replaces that."""
    b = total.builder
    results = [value * (b.const(1, "f32") / total) for value in sums]
    return [b.select(total > 0, x, 0.0) for x in results] if source.zero_if_all_masked else results
