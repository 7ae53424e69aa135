"""Operators that read at indices which come from data."""

from __future__ import annotations

from texelrt.ops.table import Call, op
from texelrt.primitives.compose import axis_of, checked_index
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.sizes.index import Index


@op("Gather")
def gather(call: Call, data: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(call.attribute("axis", 0), data.rank)
    end = axis + indices.rank

    def element(*at: Index) -> Expr:
        return data[[*at[:axis], checked_index(indices[at[axis:end]], data.shape[axis]), *at[end:]]]

    return tensor(
        (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), data.dtype, element
    )
