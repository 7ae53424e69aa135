"""Makes a plan show what it stores on the way, with the very same shaders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from texelrt.kernels.kernel import Kernel, Target, axes_in_memory, moving
from texelrt.plan.plan import Plan, Step
from texelrt.primitives.tensor import Map, Tensor
from texelrt.sizes.index import Index, Var


def exposing(plan: Plan, tensors: Sequence[Tensor], target: Target) -> Plan:
    """Its outputs are copies of `tensors`, with their axes in the order of their memory."""
    copies = {tensor: _copy(tensor, target) for tensor in tensors}
    last = {k.out: at for at, step in enumerate(plan.steps) for k in step.kernel.parts}
    steps = []
    for at, step in enumerate(plan.steps[: 1 + max(map(last.__getitem__, tensors))]):
        steps.append(step)
        for part in step.kernel.parts:
            if (copy := copies.get(part.out)) and last[part.out] == at:
                steps += [Step(dispatch, copy) for dispatch in target.schedule(copy, "copy")]
    return replace(plan, steps=steps, outputs=[copy.out for copy in copies.values()])


def _copy(tensor: Tensor, target: Target) -> Kernel:
    order = axes_in_memory(tensor)
    variables = tuple(Var(tensor.shape[axis]) for axis in order)
    at = tuple(map(Index.of, variables))
    value = tensor[[at[order.index(axis)] for axis in range(tensor.rank)]]
    out = Tensor([v.extent for v in variables], tensor.dtype, Map(variables, (value,)))
    kernel = Kernel(out, moving(variables), at, value)
    target.store_result(kernel, False)
    return kernel
