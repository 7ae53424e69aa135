"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives.tensor import Tensor


def reduction(name: str, function: Callable[[Tensor, Sequence[int], bool], Tensor]) -> None:
    @op(name)
    def lower(call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
        chosen = call.axes(axes) or (
            [] if call.attribute("noop_with_empty_axes", 0) else range(x.rank)
        )
        unique = sorted({compose.axis_of(axis, x.rank) for axis in chosen})
        return compose.retyped(function(x, unique, bool(call.attribute("keepdims", 1))), x.dtype)


reduction("ReduceSum", lambda x, axes, keep: compose.reduce("add", x, axes, keep))
reduction("ReduceMean", compose.mean)
