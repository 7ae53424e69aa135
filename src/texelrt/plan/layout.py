"""Chooses each stored tensor's order of axes, and whether it holds halves."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from texelrt.kernels.kernel import Kernel, Target, axes_in_memory, moving
from texelrt.kernels.storage import Linear
from texelrt.plan.codes import is_code
from texelrt.plan.outlining import bindings_of
from texelrt.plan.precision import Precision
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Contraction, Known, Map, Primitive, Tensor
from texelrt.primitives.types import FLOAT16
from texelrt.primitives.walk import loads
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import hint, roughly

_WORTH_ROUNDING = 2**14  # elements


def lay_out(
    kernels: Sequence[Kernel], outputs: Collection[Tensor], target: Target, precision: Precision
) -> None:
    stores_halves = target.capabilities.half_storage
    for kernel in kernels:
        out = kernel.out
        for tensor in kernel.reads:
            _store_given(kernel, tensor, target, precision)
        if out in outputs:
            out.order = None
        elif out.order is None:
            out.order = _like_its_input(kernel)
        if kernel.core is None:
            _iterate_in_memory_order(kernel)
        can_report = target.cooperates and (
            len(bindings_of(kernel.exprs) | {None}) < target.capabilities.bindings
        )
        if kernel.core and not can_report:
            kernel.core.halves = False
        # An output of halves is infinite where its type says so. Nothing else may be in silence.
        half = stores_halves and out.may_be_half and (can_report or out in outputs)
        target.store_result(kernel, half and (out in outputs or not _multiplies_a_vector(kernel)))
        is_small = isinstance(out.source, Map) and is_code(out.source.value)
        kernel.watched = out.storage.bits == 16 and not (is_small or out in outputs)


def with_rounded_outputs(kernels: Sequence[Kernel], outputs: Collection[Tensor]) -> list[Kernel]:
    """A large output of halves whose kernel cannot write pairs is rounded by one more kernel.

    The host would take ten times as long over that as over copying it.
    """
    result = []
    for kernel in kernels:
        out = kernel.out
        is_wide = out in outputs and out.may_be_half and out.storage.bits == 32
        result.append(kernel)
        if is_wide and roughly(out.size) >= _WORTH_ROUNDING:
            assert isinstance(out.source, Primitive)
            kernel.out = wide = Tensor(out.shape, out.dtype, out.source)
            wide.storage, wide.origin, wide.serial = out.storage, out.origin, out.serial
            out.storage, variables = Linear(FLOAT16), tuple(map(Var, out.shape))
            position = tuple(map(Index.of, variables))
            result.append(
                Kernel(out, moving(variables), position, wide[position], fused={out: False})
            )
    return result


def _store_given(kernel: Kernel, tensor: Tensor, target: Target, precision: Precision) -> None:
    if tensor.array is not None and tensor.may_be_half and not precision.holds(tensor.array):
        if isinstance(kernel.core, Contraction):
            kernel.core.halves = False
        half = False
    else:
        half = tensor.array is not None and tensor.may_be_half
    if tensor.storage is None:
        target.store_given(tensor, half and target.capabilities.half_storage)


def _multiplies_a_vector(kernel: Kernel) -> bool:
    """It then reads so much more than it writes that halves would gain nothing."""
    products = (t.source for t in kernel.fused if isinstance(t.source, Contraction))
    return kernel.core is None and any(len(product.loops) == 1 for product in products)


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
    return tuple(sorted(range(kernel.out.rank), key=lambda axis: _inwardness(kernel, load, axis)))


def _inwardness(kernel: Kernel, load: Expr, axis: int) -> tuple[int, int]:
    """How far inward the load has what moves along an axis: by its own axis, then by stride."""
    variable = next(reversed(kernel.position[axis].terms), None)  # a group's member comes last
    found = (-1, 0)
    for place, index in enumerate(load.indices[at] for at in axes_in_memory(load.data)):
        if variable is not None and variable in index.free:
            found = place, -abs(hint(index.terms.get(variable, 0)))
    return found


def _iterate_in_memory_order(kernel: Kernel) -> None:
    inward = [v for axis in axes_in_memory(kernel.out) for v in kernel.position[axis].terms]
    kernel.variables = tuple(sorted(kernel.variables, key=inward.index))
    kernel.columns = tuple(sorted(kernel.columns, key=inward.index))
