"""Products of vectors and matrices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from texelrt.errors import InputError
from texelrt.tensors.arrays.elementwise import multiply
from texelrt.tensors.arrays.manipulation import diagonal, moveaxis, permute_dims, ravel, reshape
from texelrt.tensors.arrays.operands import apply, axes_of, common_type, operand
from texelrt.tensors.arrays.reductions import sum
from texelrt.tensors.integers import is_integer

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor


def matmul(x1: Any, x2: Any) -> Tensor:
    return apply("MatMul", common_type(x1, x2), x1, x2)


def tensordot(x1: Any, x2: Any, axes: Any = 2) -> Tensor:
    dtype = common_type(x1, x2)
    a, b = operand(x1, dtype), operand(x2, dtype)
    left, right = (range(-axes, 0), range(axes)) if is_integer(axes) else axes
    summed_a, summed_b = axes_of(left, a.ndim), axes_of(right, b.ndim)
    depths = [a.shape[at] for at in summed_a]
    if depths != [b.shape[at] for at in summed_b]:
        raise InputError(f"the axes {axes!r} of {a.shape} and {b.shape} differ in size")
    kept_a = [at for at in range(a.ndim) if at not in summed_a]
    kept_b = [at for at in range(b.ndim) if at not in summed_b]
    rows, columns = [a.shape[at] for at in kept_a], [b.shape[at] for at in kept_b]
    first = reshape(permute_dims(a, [*kept_a, *summed_a]), [math.prod(rows), math.prod(depths)])
    second = reshape(permute_dims(b, [*summed_b, *kept_b]), [math.prod(depths), math.prod(columns)])
    return reshape(matmul(first, second), rows + columns)


def vecdot(x1: Any, x2: Any, axis: int = -1) -> Tensor:
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise InputError(f"vectors of {a.shape[-1]!r} and {b.shape[-1]!r} elements have no product")
    return sum(a * b, -1, common_type(a, b))


def dot(a: Any, b: Any) -> Tensor:
    ranks = operand(a).ndim, operand(b).ndim
    if 0 in ranks:
        return multiply(a, b)
    return matmul(a, b) if ranks[1] <= 2 else tensordot(a, b, ([-1], [-2]))


def outer(a: Any, b: Any) -> Tensor:
    return ravel(a)[:, None] * ravel(b)


def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return sum(diagonal(x, offset, axis1, axis2), -1)


def einsum(subscripts: str, *operands: Any) -> Tensor:
    return apply("Einsum", common_type(*operands), *operands, equation=subscripts)
