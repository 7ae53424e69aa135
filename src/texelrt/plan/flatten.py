"""Cuts a plan loose from the expressions that it was made of."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.kernels import images, texels
from texelrt.kernels.kernel import axes_in_memory
from texelrt.plan import work
from texelrt.plan.flat import FlatPlan, Launch, Slot
from texelrt.plan.plan import Plan
from texelrt.primitives.tensor import Tensor
from texelrt.sizes.size import Dim
from texelrt.sizes.table import Tabulator


def flatten(plan: Plan) -> FlatPlan:
    row = Tabulator(plan.scope)
    used = (tensor for step in plan.steps for tensor in (*step.tensors, step.kernel.out))
    tensors = dict.fromkeys([*plan.inputs, *plan.constants, *used, *plan.outputs])
    slots = {tensor: _slot(tensor, row) for tensor in tensors}
    steps = [
        Launch(
            step.dispatch.shader,
            [slots[tensor] if tensor else None for tensor in step.dispatch.tensors],
            slots[step.kernel.out],
            row.each(step.dispatch.uniforms),
            row.each(step.dispatch.grid),
            row(sum(map(work.work, step.kernel.parts))),
            tuple(step.dispatch.errors),
            row(step.turns) if step.loop else None,
        )
        for step in plan.steps
    ]
    kernels = {part: step.turns for step in plan.steps for part in step.kernel.parts}
    stored = sum(turns * k.size * (k.out.storage.bits // 8) for k, turns in kernels.items())
    inputs, constants, outputs = (
        [slots[tensor] for tensor in group] for group in (plan.inputs, plan.constants, plan.outputs)
    )
    return FlatPlan(row.table, steps, inputs, constants, outputs, row(stored), row(1))


def _slot(tensor: Tensor, row: Tabulator) -> Slot:
    return Slot(
        row.each(tensor.shape),
        tensor.dtype,
        tensor.storage,
        axes_in_memory(tensor),
        row(tensor.storage.bytes(tensor)),
        row.each(_edges(tensor)),
        tensor.input_name,
        tensor.array,
    )


def _edges(tensor: Tensor) -> Sequence[Dim]:
    if isinstance(tensor.storage, texels.Texels):
        return tensor.storage.grid(tensor.shape)
    if isinstance(tensor.storage, images.ImageTexels):
        return images.extents(tensor.shape, tensor.storage.packed)
    return ()
