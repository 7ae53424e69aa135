"""One session's hold on a Vulkan device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from texelrt.backends.arrays import BufferArrays
from texelrt.backends.base import Arrays, Executable, Options
from texelrt.backends.loading import compile_and_upload
from texelrt.backends.memory import Arena, Pool
from texelrt.backends.placing import Arenas
from texelrt.backends.shaders import ShaderStore
from texelrt.backends.vulkan.gpu import Buffer, Gpu, Purpose, Queue
from texelrt.backends.vulkan.images import ImageMemory
from texelrt.backends.vulkan.layouts import quads_of
from texelrt.backends.vulkan.pipelines import Compiler, Pipeline
from texelrt.backends.vulkan.replay import Replay, Resources
from texelrt.backends.weights import Weights
from texelrt.kernels import quads
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.images import PACKED_DIMS
from texelrt.kernels.kernel import Capabilities, Probe, Target
from texelrt.plan.flat import FlatPlan
from texelrt.plan.images import ImageTarget
from texelrt.shader.ir import Shader

_CACHE_BLOCK = 2**26


class VulkanEngine:
    def __init__(self, gpu: Gpu, options: Options) -> None:
        flags, stats = options.flags, options.stats
        capabilities = gpu.physical.capabilities.without(flags.disable)
        compiler = Compiler(gpu, options.cache)
        is_square = (capabilities.subgroup, capabilities.matrix) == (quads.SUBGROUP, quads.SHAPE)
        if is_square and gpu.physical.facts.quads:
            capabilities = replace(capabilities, quads=quads_of(gpu, compiler))
        target = _target(capabilities, gpu.physical.limits, options)
        self.target: Target = target
        self.plans: WeakSet[FlatPlan] = WeakSet()
        self._gpu = gpu
        self._shaders = ShaderStore(options, compiler.compile, restore=compiler.restore)
        if gpu.physical.reports_spills:
            target.probe = Probe(partial(_spilling, self._shaders))
        queue = Queue(gpu, stats)
        block_bytes = gpu.physical.block_bytes

        def allocate(size: int, purpose: Purpose = "device") -> Buffer:
            return Buffer(gpu, size, purpose, stats)

        def arena(purpose: Purpose) -> Arena[Buffer]:
            return Arena(partial(allocate, purpose=purpose), block_bytes)

        self._weights = Weights(allocate, queue.copy, capabilities.binding_bytes)
        pool = Pool(allocate, block_bytes)
        inputs = arena("direct" if gpu.maps_device_memory else "device")
        staging = inputs if gpu.maps_device_memory else arena("staging")
        arenas = Arenas(pool, arena("device"), inputs, staging, arena("readback"))
        images = Arena(partial(ImageMemory, gpu, stats), block_bytes)
        self._resources = Resources(queue, stats, arenas, images)
        self.arrays: Arrays = BufferArrays(
            pool, allocate, queue.copy, capabilities, stats, _CACHE_BLOCK
        )

    def compile(self, plan: FlatPlan) -> None:
        self._shaders.prepare(step.shader for step in plan.steps)

    def load(self, plan: FlatPlan) -> Executable:
        pipelines, weights = compile_and_upload(plan, self._shaders, self._weights)
        self.plans.add(plan)
        return Replay(plan, pipelines, weights, self._resources)

    def trim(self) -> None:
        self._resources.queue.settle()
        for pipeline in self._shaders.drop_unused(self.plans):
            pipeline.destroy(self._gpu)
        self._weights.trim(self.plans)

    def close(self) -> None:
        self._gpu.settle()
        while self._shaders.compiled:
            self._shaders.compiled.popitem()[1].destroy(self._gpu)
        self._weights.free()
        self._resources.free()


def _spilling(store: ShaderStore[Pipeline], shaders: Sequence[Shader]) -> set[str]:
    store.prepare(shaders)
    return {shader.key for shader in shaders if store.compiled[shader.key].too_large}


def _target(capabilities: Capabilities, limits: Any, options: Options) -> ComputeTarget:
    flags = options.flags
    literal_sizes = not flags.shape_uniforms
    if flags.storage != "texture":
        return ComputeTarget(capabilities, literal_sizes)
    bindings = min(capabilities.bindings, limits.maxPerStageDescriptorSampledImages)
    edge = limits.maxImageDimension3D
    return ImageTarget(
        replace(capabilities, bindings=bindings),
        literal_sizes,
        packed=None if flags.packed_dim == "auto" else PACKED_DIMS.index(flags.packed_dim),
        longest_edge=min(edge, flags.max_texture_size or edge),
    )
