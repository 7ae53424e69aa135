"""One session's hold on a WebGPU device."""

from __future__ import annotations

from functools import partial
from weakref import WeakSet

from texelrt.backends.arrays import BufferArrays
from texelrt.backends.base import Arrays, Executable, Options
from texelrt.backends.loading import compile_and_upload
from texelrt.backends.shaders import ShaderStore
from texelrt.backends.webgpu.gpu import Gpu
from texelrt.backends.webgpu.passes import Passes, Resources
from texelrt.backends.webgpu.pipelines import compile_pipeline
from texelrt.backends.weights import Weights
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.kernel import Target
from texelrt.plan.flat import FlatPlan
from texelrt.shader import wgsl


class WebGpuEngine:
    def __init__(self, gpu: Gpu, options: Options) -> None:
        capabilities = gpu.adapter.capabilities.without(options.flags.disable)
        literal_sizes = not options.flags.shape_uniforms
        self.target: Target = ComputeTarget(capabilities, literal_sizes)
        self.plans: WeakSet[FlatPlan] = WeakSet()
        self._shaders = ShaderStore(options, partial(compile_pipeline, gpu), source=wgsl.write)
        self._resources = Resources(gpu, options.stats)
        self._weights = Weights(self._resources.allocate, gpu.copy, capabilities.binding_bytes)
        pool, allocate = self._resources.arenas.pool, self._resources.allocate
        self.arrays: Arrays = BufferArrays(pool, allocate, gpu.copy, capabilities, options.stats)

    def compile(self, plan: FlatPlan) -> None:
        self._shaders.prepare(step.shader for step in plan.steps)

    def load(self, plan: FlatPlan) -> Executable:
        pipelines, weights = compile_and_upload(plan, self._shaders, self._weights)
        self.plans.add(plan)
        return Passes(plan, pipelines, weights, self._resources)

    def trim(self) -> None:
        list(self._shaders.drop_unused(self.plans))
        self._weights.trim(self.plans)

    def close(self) -> None:
        self._shaders.compiled.clear()
        self._weights.free()
        self._resources.arenas.free()
