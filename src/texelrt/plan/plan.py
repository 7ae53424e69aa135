"""A plan: the dispatches that compute some tensors, for every shape that meets its guards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from texelrt.cache import DiskCache
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.kernel import Kernel, Program, Target
from texelrt.plan.folding import Folder
from texelrt.plan.fusion import fuse
from texelrt.plan.layout import lay_out
from texelrt.plan.saved import Recipe, SavedPrograms
from texelrt.primitives.tensor import Attention, Fed, Known, Tensor
from texelrt.primitives.walk import nodes
from texelrt.sizes.size import Dim, Scope, product


@dataclass(eq=False)
class Step:
    program: Program
    kernel: Kernel

    @property
    def nodes(self) -> list[str]:
        """The labels of the model's nodes that it computes."""
        origins = (tensor.origin for tensor in self.kernel.fused if tensor.origin)
        return list(dict.fromkeys(origin.label for origin in origins))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.program.tensors if tensor is not None]

    @property
    def flops(self) -> Dim:
        """Of its products and reductions, with a multiply-add as two."""
        kernel, core = self.kernel, self.kernel.core
        if isinstance(core, Attention):
            scores = product(v.extent for v in (*core.variables[:-1], core.loops[0]))
            return 2 * scores * (core.variables[-1].extent + core.loops[1].extent)
        if core:
            return 2 * product(v.extent for v in (*core.variables, *core.loops))
        rows = product(v.extent for v in kernel.variables if v not in kernel.columns)
        loops = [expr for expr in nodes([kernel.value]) if expr.op == "reduce"]
        return rows * sum(
            product(v.extent for v in loop.binds) * (1 + (loop.args[0].op == "mul"))
            for loop in loops
        )


@dataclass(eq=False)
class Plan:
    scope: Scope
    steps: list[Step]
    inputs: list[Tensor]
    constants: list[Tensor]
    outputs: list[Tensor]  # stored in row-major order


def make_plan(
    scope: Scope,
    outputs: Sequence[Tensor],
    target: Target,
    folder: Folder,
    half: bool,
    merge: bool = True,
    cache: DiskCache | None = None,
) -> Plan:
    """`outputs` are distinct, computed and not empty."""
    fused = fuse(outputs, target, folder, merge)
    lay_out(fused, set(outputs), target, half)
    steps = _steps(
        fused.kernels, scope, target, cache if isinstance(target, ComputeTarget) else None
    )
    tensors = dict.fromkeys(tensor for step in steps for tensor in step.tensors)
    inputs = [tensor for tensor in tensors if isinstance(tensor.source, Fed)]
    constants = [tensor for tensor in tensors if isinstance(tensor.source, Known)]
    return Plan(scope, steps, inputs, constants, list(outputs))


def words_for(kernel: Kernel) -> str:
    """The start of a shader's key: the ops that do the work."""
    working = [tensor for tensor, works in kernel.fused.items() if works] or list(kernel.fused)
    words = dict.fromkeys(tensor.origin.word for tensor in working if tensor.origin)
    return "_".join(["attention"] * isinstance(kernel.core, Attention) + [*words]) or "copy"


def _steps(
    kernels: Sequence[Kernel], scope: Scope, target: Target, cache: DiskCache | None
) -> list[Step]:
    """A model's layers repeat, so most kernels reuse a program with other tensors bound."""
    texts = [kernel.describe() for kernel in kernels]
    recipes = [(words_for(k), *text.lines) for k, text in zip(kernels, texts, strict=True)]
    originals: dict[Recipe, list[Tensor]] = {}
    for recipe, text in zip(recipes, texts, strict=True):
        originals.setdefault(recipe, text.tensors)
    saved = SavedPrograms(cache, scope, target, originals) if cache and cache.folder else None
    made = saved.load() if saved else {}
    missed, steps = not made, []
    for kernel, text, recipe in zip(kernels, texts, recipes, strict=True):
        if recipe not in made:
            made[recipe] = target.schedule(kernel, recipe[0])
        mine: dict[Tensor | None, Tensor] = dict(zip(originals[recipe], text.tensors, strict=True))
        # Scratch tensors that a schedule made stay shared: its dispatches never overlap another's.
        for program in made[recipe]:
            tensors = [mine.get(tensor, tensor) for tensor in program.tensors]
            steps.append(Step(replace(program, tensors=tensors), kernel))
    if saved and missed:
        saved.save(made)
    return steps
