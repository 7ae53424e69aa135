"""Compute pipelines, and the descriptor sets that feed them."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from texelrt.backends.vulkan.api import NULL, Structs, check, create, ffi, lib, vk
from texelrt.backends.vulkan.gpu import Buffer, Gpu
from texelrt.backends.vulkan.images import Image
from texelrt.backends.vulkan.statistics import is_too_large, statistics
from texelrt.cache import DiskCache, code_digest
from texelrt.errors import DeviceError
from texelrt.shader import spirv
from texelrt.shader.ir import Memory, Shader

_UNIFORM, _STORAGE = vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_SAMPLED, _IMAGE = vk.VK_DESCRIPTOR_TYPE_SAMPLED_IMAGE, vk.VK_DESCRIPTOR_TYPE_STORAGE_IMAGE
_REQUIRE_FULL_SUBGROUPS = 0x2  # the package has no value for this flag
_HEAD = struct.Struct("<I?")  # of a cache entry: the length of its SPIR-V, and `too_large`
Range = tuple[Buffer, int, int]  # a buffer, an offset and a size


@dataclass(frozen=True)
class Pipeline:
    handle: Any
    layout: Any
    set_layout: Any
    kinds: Sequence[int]  # of its descriptors
    too_large: bool = False  # for the registers, where the driver tells

    def destroy(self, gpu: Gpu) -> None:
        lib.vkDestroyPipeline(gpu.handle, self.handle, NULL)
        lib.vkDestroyPipelineLayout(gpu.handle, self.layout, NULL)
        lib.vkDestroyDescriptorSetLayout(gpu.handle, self.set_layout, NULL)


class Compiler:
    """Keeps each shader's SPIR-V on disk, with what the driver made of it."""

    def __init__(self, gpu: Gpu, cache: DiskCache, flags: int = 0) -> None:
        self._gpu, self._cache, self._flags = gpu, cache, flags
        if gpu.physical.reports_spills:
            self._flags |= vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        physical, facts = gpu.physical, gpu.physical.properties
        self._driver = (
            f"{physical.device} {facts.vendorID} {facts.deviceID} {facts.driverVersion} "
            f"{bytes(facts.pipelineCacheUUID).hex()} {physical.dialect}"
        )

    def _key(self, shader: Shader) -> str:
        return f"pipeline {code_digest()} {self._driver} {shader.key}"

    def compile(self, shader: Shader) -> Pipeline:
        code = spirv.write(shader, self._gpu.physical.dialect)
        with _driver_cache(self._gpu, b"") as made:
            pipeline = _pipeline(self._gpu, shader, code, made, self._flags)
            if self._gpu.physical.reports_spills:
                pipeline = replace(
                    pipeline, too_large=is_too_large(statistics(self._gpu, pipeline.handle))
                )
            if self._cache.folder:
                head = _HEAD.pack(len(code), pipeline.too_large)
                self._cache.put(self._key(shader), head + code + _data(self._gpu, made))
        return pipeline

    def restore(self, shader: Shader) -> Pipeline | None:
        entry = self._cache.get(self._key(shader)) if self._cache.folder else None
        if entry is None:
            return None
        length, too_large = _HEAD.unpack_from(entry)
        end = _HEAD.size + length
        try:
            with _driver_cache(self._gpu, entry[end:]) as made:
                pipeline = _pipeline(self._gpu, shader, entry[_HEAD.size : end], made, self._flags)
                return replace(pipeline, too_large=too_large)
        except DeviceError:
            return None


@contextmanager
def _driver_cache(gpu: Gpu, data: bytes) -> Iterator[Any]:
    new = Structs()
    start = ffi.from_buffer(data) if data else NULL
    info = new("VkPipelineCacheCreateInfo", initialDataSize=len(data), pInitialData=start)
    handle = create("PipelineCache", gpu.handle, info)
    try:
        yield handle
    finally:
        lib.vkDestroyPipelineCache(gpu.handle, handle, NULL)


def _data(gpu: Gpu, made: Any) -> bytes:
    """What the driver wants kept, or nothing if it will not say."""
    size = ffi.new("size_t*")
    if lib.vkGetPipelineCacheData(gpu.handle, made, size, NULL):
        return b""
    data = ffi.new("char[]", size[0])
    failed = lib.vkGetPipelineCacheData(gpu.handle, made, size, data)
    return b"" if failed else bytes(ffi.buffer(data, size[0]))


def _kind(memory: Memory) -> int:
    return int(_STORAGE if memory.space == "buffer" else _IMAGE if memory.writable else _SAMPLED)


def _layouts(gpu: Gpu, kinds: Sequence[int]) -> tuple[Any, Any]:
    new = Structs()
    bindings = [(at, kind, 1, vk.VK_SHADER_STAGE_COMPUTE_BIT) for at, kind in enumerate(kinds)]
    info = new(
        "VkDescriptorSetLayoutCreateInfo",
        bindingCount=len(kinds),
        pBindings=new.array("VkDescriptorSetLayoutBinding", bindings),
    )
    set_layout = create("DescriptorSetLayout", gpu.handle, info)
    info = new(
        "VkPipelineLayoutCreateInfo",
        setLayoutCount=1,
        pSetLayouts=new.array("VkDescriptorSetLayout", [set_layout]),
    )
    return create("PipelineLayout", gpu.handle, info), set_layout


def _pipeline(gpu: Gpu, shader: Shader, code: bytes, made: Any, flags: int) -> Pipeline:
    new = Structs()
    info = new(
        "VkShaderModuleCreateInfo", codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code)
    )
    module, handle = create("ShaderModule", gpu.handle, info), ffi.new("VkPipeline*")
    kinds = [_UNIFORM, *map(_kind, shader.bindings)]
    layout, set_layout = _layouts(gpu, kinds)
    info = new(
        "VkComputePipelineCreateInfo", stage=_stage(new, gpu, shader, module)[0], layout=layout
    )
    info.flags = flags
    result = lib.vkCreateComputePipelines(gpu.handle, made, 1, info, NULL, handle)
    lib.vkDestroyShaderModule(gpu.handle, module, NULL)
    pipeline = Pipeline(handle[0], layout, set_layout, kinds)
    if result < 0:
        pipeline.destroy(gpu)
    check(result, "vkCreateComputePipelines")
    return pipeline


def _stage(new: Structs, gpu: Gpu, shader: Shader, module: Any) -> Any:
    stage = new(
        "VkPipelineShaderStageCreateInfo",
        stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
        module=module,
        pName=new.array("char", b"main"),
    )
    packed = {at: m.packed for at, m in enumerate(shader.bindings, 1) if m.packed is not None}
    if packed:
        entries = [(binding, 4 * at, 4) for at, binding in enumerate(packed)]
        stage.pSpecializationInfo = new(
            "VkSpecializationInfo",
            mapEntryCount=len(packed),
            pMapEntries=new.array("VkSpecializationMapEntry", entries),
            dataSize=4 * len(packed),
            pData=new.array("uint32_t", list(packed.values())),
        )
    if shader.subgroup:
        stage.flags = _REQUIRE_FULL_SUBGROUPS
        if gpu.physical.sets_subgroup_size:
            stage.pNext = new(
                "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
                requiredSubgroupSize=shader.subgroup,
            )
    return stage


class DescriptorSets:
    """One set for each of a plan's steps."""

    def __init__(self, gpu: Gpu, pipelines: Sequence[Pipeline]) -> None:
        self._gpu, self._pipelines, new, count = gpu, pipelines, Structs(), len(pipelines)
        kinds = Counter(kind for pipeline in pipelines for kind in pipeline.kinds)
        sizes = new.array("VkDescriptorPoolSize", list(kinds.items()))
        info = new(
            "VkDescriptorPoolCreateInfo", maxSets=count, poolSizeCount=len(kinds), pPoolSizes=sizes
        )
        self._pool = create("DescriptorPool", gpu.handle, info)
        layouts = new.array(
            "VkDescriptorSetLayout", [pipeline.set_layout for pipeline in pipelines]
        )
        info = new(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=self._pool,
            descriptorSetCount=count,
            pSetLayouts=layouts,
        )
        self.sets = ffi.new("VkDescriptorSet[]", count)
        check(lib.vkAllocateDescriptorSets(gpu.handle, info, self.sets), "vkAllocateDescriptorSets")

    def write(self, bound: Sequence[Sequence[Range | Image]]) -> None:
        """Points each set at its uniform block, and then its buffers and images."""
        new, writes, write = Structs(), [], vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
        for handle, pipeline, step in zip(self.sets, self._pipelines, bound, strict=True):
            for binding, (kind, what) in enumerate(zip(pipeline.kinds, step, strict=True)):
                if isinstance(what, Image):
                    view = (NULL, what.view, vk.VK_IMAGE_LAYOUT_GENERAL)
                    infos = new.array("VkDescriptorImageInfo", [view]), NULL
                else:
                    infos = NULL, new.array("VkDescriptorBufferInfo", [(what[0].handle, *what[1:])])
                writes.append((write, NULL, handle, binding, 0, 1, kind, *infos))
        array = ffi.new("VkWriteDescriptorSet[]", writes)
        lib.vkUpdateDescriptorSets(self._gpu.handle, len(writes), array, 0, NULL)

    def destroy(self) -> None:
        lib.vkDestroyDescriptorPool(self._gpu.handle, self._pool, NULL)
