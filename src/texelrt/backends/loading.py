"""Makes a plan ready to run, on the back ends that keep their weights in buffers."""

from __future__ import annotations

from texelrt.backends.memory import Buffer
from texelrt.backends.shaders import Compiled, ShaderStore
from texelrt.backends.weights import Weights
from texelrt.plan.flat import FlatPlan, Slot


def compile_and_upload(
    plan: FlatPlan, store: ShaderStore[Compiled], weights: Weights[Buffer]
) -> tuple[list[Compiled], dict[Slot, tuple[Buffer, int, int]]]:
    """Each step's compiled shader, and each constant's place. The two jobs overlap."""
    shaders = [step.shader for step in plan.steps]
    store.prepare(shaders, meanwhile=lambda: weights.upload(plan.constants))
    return [store.compiled[shader.key] for shader in shaders], weights.places(plan.constants)
