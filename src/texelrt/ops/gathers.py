"""Operators that read at indices which come from data."""

from __future__ import annotations

from texelrt.errors import InputError
from texelrt.ops.table import Call, op
from texelrt.primitives.compose import axis_of, checked_index, replaced, show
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


@op("GatherElements", word="gather_elements")
def gather_elements(call: Call, data: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(call.attribute("axis", 0), data.rank)
    if indices.rank != data.rank or any(
        at != axis and dim > data.shape[at] for at, dim in enumerate(indices.shape)
    ):
        raise InputError(f"indices of {show(indices.shape)} do not suit {show(data.shape)}")

    def element(*at: Index) -> Expr:
        return data[replaced(at, axis, checked_index(indices[at], data.shape[axis]))]

    return tensor(indices.shape, data.dtype, element)


@op("GatherND", word="gather_nd")
def gather_nd(call: Call, data: Tensor, indices: Tensor) -> Tensor:
    batch, outer = call.attribute("batch_dims", 0), indices.rank - 1
    if (
        not 0 <= batch <= outer
        or indices.shape[-1] > data.rank - batch
        or indices.shape[:batch] != data.shape[:batch]
    ):
        raise InputError(
            f"indices of {show(indices.shape)} with {batch} batch axes "
            f"do not suit {show(data.shape)}"
        )
    depth = int(indices.shape[-1])

    def element(*at: Index) -> Expr:
        chosen = [
            checked_index(indices[[*at[:outer], part]], data.shape[batch + part])
            for part in range(depth)
        ]
        return data[[*at[:batch], *chosen, *at[outer:]]]

    return tensor((*indices.shape[:-1], *data.shape[batch + depth :]), data.dtype, element)
