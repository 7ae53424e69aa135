"""Compute pipelines, and the descriptor sets that feed them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from texelrt.backends.vulkan.api import NULL, Structs, check, create, ffi, lib, vk
from texelrt.backends.vulkan.gpu import Buffer, Gpu
from texelrt.shader import spirv
from texelrt.shader.ir import Shader

_UNIFORM, _STORAGE = vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_REQUIRE_FULL_SUBGROUPS = 0x2  # the package has no value for this flag
Range = tuple[Buffer, int, int]  # a buffer, an offset and a size


@dataclass(frozen=True)
class Pipeline:
    handle: Any
    layout: Any
    set_layout: Any

    def destroy(self, gpu: Gpu) -> None:
        lib.vkDestroyPipeline(gpu.handle, self.handle, NULL)
        lib.vkDestroyPipelineLayout(gpu.handle, self.layout, NULL)
        lib.vkDestroyDescriptorSetLayout(gpu.handle, self.set_layout, NULL)


def compile_pipeline(gpu: Gpu, shader: Shader) -> Pipeline:
    new = Structs()
    kinds = [_UNIFORM] + [_STORAGE] * len(shader.bindings)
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
    layout = create("PipelineLayout", gpu.handle, info)
    code = spirv.write(shader, gpu.physical.dialect)
    info = new(
        "VkShaderModuleCreateInfo", codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code)
    )
    module, handle = create("ShaderModule", gpu.handle, info), ffi.new("VkPipeline*")
    info = new(
        "VkComputePipelineCreateInfo", stage=_stage(new, gpu, shader, module)[0], layout=layout
    )
    result = lib.vkCreateComputePipelines(gpu.handle, NULL, 1, info, NULL, handle)
    lib.vkDestroyShaderModule(gpu.handle, module, NULL)
    check(result, f"compiling {shader.key}")
    return Pipeline(handle[0], layout, set_layout)


def _stage(new: Structs, gpu: Gpu, shader: Shader, module: Any) -> Any:
    stage = new(
        "VkPipelineShaderStageCreateInfo",
        stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
        module=module,
        pName=new.array("char", b"main"),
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

    def __init__(self, gpu: Gpu, pipelines: Sequence[Pipeline], buffers: int) -> None:
        self._gpu, new, count = gpu, Structs(), len(pipelines)
        sizes = new.array("VkDescriptorPoolSize", [(_UNIFORM, count), (_STORAGE, buffers)])
        info = new("VkDescriptorPoolCreateInfo", maxSets=count, poolSizeCount=2, pPoolSizes=sizes)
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

    def write(self, ranges: Sequence[Sequence[Range]]) -> None:
        """Points each set at its uniform block and then its buffers."""
        flat = [(buffer.handle, offset, size) for step in ranges for buffer, offset, size in step]
        infos, writes, at = ffi.new("VkDescriptorBufferInfo[]", flat), [], 0
        kind = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
        for handle, step in zip(self.sets, ranges, strict=True):
            writes.append((kind, NULL, handle, 0, 0, 1, _UNIFORM, NULL, infos + at))
            writes.append((kind, NULL, handle, 1, 0, len(step) - 1, _STORAGE, NULL, infos + at + 1))
            at += len(step)
        array = ffi.new("VkWriteDescriptorSet[]", writes)
        lib.vkUpdateDescriptorSets(self._gpu.handle, len(writes), array, 0, NULL)

    def destroy(self) -> None:
        lib.vkDestroyDescriptorPool(self._gpu.handle, self._pool, NULL)
