"""Chooses each stored tensor's order of axes, and whether it holds halves."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from texelrt.kernels.kernel import Kernel, Target, axes_in_memory
from texelrt.plan.fusion import Fused
from texelrt.primitives import types
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Known, Tensor
from texelrt.primitives.walk import loads, nodes, reads
from texelrt.sizes.size import hint


def lay_out(fused: Fused, outputs: Collection[Tensor], target: Target, half: bool) -> None:
    """With `half`, activations and weights are halves. Masks, logits and statistics never are.

    An output is halves only if that is its type.
    """
    activations: set[Tensor] = set()
    exact = fused.exact | _logits(fused.kernels) if half else fused.exact

    def may_be_half(tensor: Tensor) -> bool:
        allowed = tensor.dtype == types.FLOAT16 or (half and tensor.type == "f32")
        if tensor in outputs:
            allowed = half and tensor.dtype == types.FLOAT16
        return allowed and target.capabilities.half_storage and tensor not in exact

    for kernel in fused.kernels:
        out, sources = kernel.out, kernel.reads
        for tensor in sources:
            if tensor.storage is None:
                weight = isinstance(tensor.source, Known) and tensor in fused.operands
                target.store_given(tensor, weight and may_be_half(tensor))
        if out in outputs:
            out.order = None
        elif out.order is None:
            out.order = _like_its_input(kernel)
        if kernel.core is None:
            _iterate_in_memory_order(kernel)
        if kernel.core or out in fused.operands or _is_activation(kernel, sources, activations):
            activations.add(out)
        keeps_bits = any(tensor.keeps_bits for tensor in kernel.fused)
        suits = out in activations or out in outputs
        target.store_result(kernel, suits and may_be_half(out) and not keeps_bits)


def _logits(kernels: Sequence[Kernel]) -> set[Tensor]:
    """What a softmax reads, back to the last product. A mask puts that beyond a half's range."""
    found: set[Tensor] = set()
    for kernel in reversed(kernels):
        loops = [expr for expr in nodes([kernel.value]) if expr.binds]
        found.update(reads(loop for loop in loops if loop.data == "peak"))
        if kernel.out in found and not loops:
            found.update(reads([kernel.value]))
    return found


def _is_activation(kernel: Kernel, sources: list[Tensor], activations: set[Tensor]) -> bool:
    """Whether it is a plain function of activations, and not a sum or a part of a statistic."""
    if not kernel.columns and any(expr.binds for expr in nodes([kernel.value])):
        return False
    return not activations.isdisjoint(sources)


def _like_its_input(kernel: Kernel) -> tuple[int, ...] | None:
    """The order of the largest input, so that a convolution's layout carries through."""
    candidates = [
        load
        for load in loads([kernel.value])
        if load.free >= set(kernel.variables) and not isinstance(load.data.source, Known)
    ]
    if not candidates:
        return None
    load = max(candidates, key=lambda load: hint(load.data.size))
    return tuple(sorted(range(kernel.out.rank), key=lambda axis: _rank(kernel, load, axis)))


def _rank(kernel: Kernel, load: Expr, axis: int) -> tuple[int, int]:
    variable = kernel.position[axis].atom
    found = (-1, 0)
    for place, index in enumerate(load.indices[at] for at in axes_in_memory(load.data)):
        if variable is not None and variable in index.free:
            found = place, -abs(hint(index.terms.get(variable, 0)))
    return found


def _iterate_in_memory_order(kernel: Kernel) -> None:
    inward = [kernel.position[axis].atom for axis in axes_in_memory(kernel.out)]
    kernel.variables = tuple(sorted(kernel.variables, key=inward.index))
    kernel.columns = tuple(sorted(kernel.columns, key=inward.index))
