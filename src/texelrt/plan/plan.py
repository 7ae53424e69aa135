"""A plan: the dispatches that compute some tensors, for every shape that meets its guards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from texelrt.cache import DiskCache
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.kernel import Dispatch, Kernel, Target
from texelrt.plan import work
from texelrt.plan.codes import take_scales_out
from texelrt.plan.concats import written_in_place
from texelrt.plan.fitting import fuse_to_fit
from texelrt.plan.folding import ConstantFolder
from texelrt.plan.gelus import restate_gelus
from texelrt.plan.images import ImageTarget
from texelrt.plan.layout import lay_out, with_rounded_outputs
from texelrt.plan.loops import ordered_by_loop
from texelrt.plan.pieces import Cuts
from texelrt.plan.precision import Precision, assign
from texelrt.plan.saved import Recipe, SavedSchedules
from texelrt.plan.siblings import with_siblings_joined
from texelrt.plan.splitting import split_products
from texelrt.plan.updates import Updates, write_in_place, writes_in_place
from texelrt.primitives.loops import Loop
from texelrt.primitives.tensor import Attention, Known, Tensor
from texelrt.sizes.size import Dim, Scope


@dataclass(eq=False)
class Step:
    dispatch: Dispatch
    kernel: Kernel
    loop: Loop | None = None  # that repeats it

    @property
    def nodes(self) -> list[str]:
        """The labels of the model's nodes that it computes."""
        origins = (tensor.origin for tensor in self.kernel.fused if tensor.origin)
        return list(dict.fromkeys(origin.label for origin in origins))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.dispatch.tensors if tensor is not None]

    @property
    def turns(self) -> Dim:
        return self.loop.turns if self.loop else 1

    @property
    def flops(self) -> Dim:
        return self.turns * sum(map(work.flops, self.kernel.parts))


@dataclass(eq=False)
class Plan:
    scope: Scope
    steps: list[Step]
    inputs: list[Tensor]
    constants: list[Tensor]
    outputs: list[Tensor]  # stored in row-major order
    cuts: Cuts


def make_plan(
    scope: Scope,
    outputs: Sequence[Tensor],
    target: Target,
    folder: ConstantFolder,
    precision: Precision,
    merge: bool = True,
    cache: DiskCache | None = None,
    updates: Updates | None = None,
) -> Plan:
    """`outputs` are distinct, computed and not empty."""
    updates = updates or Updates()
    if merge and target.cooperates:
        split_products([*outputs, *updates.roots], target.capabilities)
    if merge:
        take_scales_out([*outputs, *updates.roots])
        restate_gelus([*outputs, *updates.roots])
    assign([*outputs, *updates.roots], precision, target.capabilities)
    kernels, outputs, cuts = fuse_to_fit(outputs, target, folder, merge, updates)
    lay_out(kernels, {*outputs, *updates.roots}, target, precision)
    kernels = write_in_place(kernels, updates, target)
    if isinstance(target, ImageTarget):
        kernels = target.with_images(kernels, set(outputs))
    elif isinstance(target, ComputeTarget) and target.capabilities.half_storage:
        kernels = with_rounded_outputs(kernels, set() if updates.roots else set(outputs))
    if merge and writes_in_place(target) and not updates.loops:
        assert isinstance(target, ComputeTarget)
        kernels = written_in_place(kernels, set(outputs), target)
        kernels = with_siblings_joined(kernels, target)
    loops = ordered_by_loop(kernels, updates.loops)
    steps = _steps([*loops], scope, target, cache if isinstance(target, ComputeTarget) else None)
    for step in steps:
        step.loop = loops[step.kernel]
    tensors = dict.fromkeys(tensor for step in steps for tensor in step.tensors)
    inputs = [tensor for tensor in tensors if tensor.input_name is not None]
    constants = [tensor for tensor in tensors if isinstance(tensor.source, Known)]
    return Plan(scope, steps, inputs, constants, outputs, cuts)


def words_for(kernel: Kernel) -> str:
    """The start of a shader's key: the ops that do the work."""
    working = [tensor for tensor, works in kernel.fused.items() if works] or list(kernel.fused)
    words = ["attention"] * isinstance(kernel.core, Attention)
    words += (tensor.origin.word for tensor in working if tensor.origin)
    return "_".join(dict.fromkeys(words)) or "copy"


def _steps(
    kernels: Sequence[Kernel], scope: Scope, target: Target, cache: DiskCache | None
) -> list[Step]:
    """A model's layers repeat, so most kernels reuse a shader with other tensors bound."""
    texts = [kernel.describe() for kernel in kernels]
    recipes = [(words_for(k), *text.lines) for k, text in zip(kernels, texts, strict=True)]
    originals: dict[Recipe, list[Tensor]] = {}
    firsts: dict[Recipe, Kernel] = {}
    for recipe, text, kernel in zip(recipes, texts, kernels, strict=True):
        originals.setdefault(recipe, text.tensors)
        firsts.setdefault(recipe, kernel)
    saved = SavedSchedules(cache, scope, target, originals) if cache and cache.folder else None
    made = saved.load() if saved else {}
    missed, steps = not made, []
    made |= _scheduled({r: kernel for r, kernel in firsts.items() if r not in made}, target)
    for kernel, text, recipe in zip(kernels, texts, recipes, strict=True):
        mine: dict[Tensor | None, Tensor] = dict(zip(originals[recipe], text.tensors, strict=True))
        # Scratch tensors that a schedule made stay shared: its dispatches never overlap another's.
        for dispatch in made[recipe]:
            tensors = [mine.get(tensor, tensor) for tensor in dispatch.tensors]
            steps.append(Step(replace(dispatch, tensors=tensors), kernel))
    if saved and missed:
        saved.save(made)
    return steps


def _scheduled(
    kernels: Mapping[Recipe, Kernel], target: Target, retries: int = 3
) -> dict[Recipe, list[Dispatch]]:
    """A kernel that spills is scheduled again, as if the device had fewer registers."""
    made = {recipe: target.schedule(kernel, recipe[0]) for recipe, kernel in kernels.items()}
    dispatches = [dispatch for some in made.values() for dispatch in some]
    for dispatch in dispatches if target.capabilities.emulated else ():
        work.check_passes(dispatch)
    if dispatches and retries and isinstance(target, ComputeTarget) and target.probe:
        keys = target.probe.spilling([dispatch.shader for dispatch in dispatches])
        again = {r: kernels[r] for r, some in made.items() if keys & {x.shader.key for x in some}}
        leaner = target.with_registers(target.capabilities.registers * 3 // 4)
        made |= _scheduled(again, leaner, retries - 1)
    return made
