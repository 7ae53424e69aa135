"""Reading and writing a `texelrt.State`. Only a traced function holds these nodes."""

from __future__ import annotations

from texelrt.ops.table import PRIVATE, Call, op
from texelrt.primitives import compose
from texelrt.primitives.tensor import Tensor


@op("Read", domain=PRIVATE)
def read(call: Call, state: Tensor) -> Tensor:
    """A view, which the planner stores if it is needed after the state has changed."""
    return compose.elementwise(lambda value: value, state)


@op("Write", domain=PRIVATE)
def write(call: Call, state: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
    """With `in_place`, no later node may read `state`."""
    return compose.updated(state, rows, call.dims(starts), bool(call.attribute("in_place")))
