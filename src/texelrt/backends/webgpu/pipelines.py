"""Compute pipelines, and the bind groups that feed them. Each is released when it is dropped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from texelrt.backends.webgpu.api import ffi, lib, new, owned
from texelrt.backends.webgpu.gpu import Buffer, Gpu
from texelrt.shader import wgsl
from texelrt.shader.ir import Shader

Range = tuple[Buffer, int, int]  # a buffer, an offset and a size

_MAIN = ffi.new("char[]", b"main")
_STORAGE = (lib.WGPUBufferBindingType_ReadOnlyStorage, lib.WGPUBufferBindingType_Storage)


@dataclass(frozen=True)
class Pipeline:
    handle: Any
    layout: Any  # of its bind group


def _create(gpu: Gpu, kind: str, **members: Any) -> Any:
    handle = getattr(lib, f"wgpuDeviceCreate{kind}")(
        gpu.handle, new(f"{kind}Descriptor", **members)
    )
    return owned(kind, handle)


def compile_pipeline(gpu: Gpu, shader: Shader) -> Pipeline:
    gpu.begin()
    kinds = [lib.WGPUBufferBindingType_Uniform] + [_STORAGE[m.writable] for m in shader.bindings]
    entries = ffi.new("WGPUBindGroupLayoutEntry[]", len(kinds))
    for at, (entry, kind) in enumerate(zip(entries, kinds, strict=True)):
        entry.binding, entry.visibility, entry.buffer.type = at, lib.WGPUShaderStage_Compute, kind
    group = _create(gpu, "BindGroupLayout", entryCount=len(kinds), entries=entries)
    groups = ffi.new("WGPUBindGroupLayout[]", [group])
    layout = _create(gpu, "PipelineLayout", bindGroupLayoutCount=1, bindGroupLayouts=groups)
    module = _module(gpu, shader)
    stage = {"module": module, "entryPoint": (_MAIN, 4)}
    handle = _create(gpu, "ComputePipeline", layout=layout, compute=stage)
    gpu.check("making the pipeline")
    return Pipeline(handle, group)


def _module(gpu: Gpu, shader: Shader) -> Any:
    """Kernels clamp their own indices and count their loops, so wgpu need do neither."""
    code = ffi.from_buffer(wgsl.write(shader).encode())
    source = new(
        "ShaderSourceWGSL", chain={"sType": lib.WGPUSType_ShaderSourceWGSL}, code=(code, len(code))
    )
    descriptor = new("ShaderModuleDescriptor", nextInChain=ffi.addressof(source, "chain"))
    module = lib.wgpuDeviceCreateShaderModuleTrusted(
        gpu.handle, descriptor, lib.WGPUShaderRuntimeChecks_None
    )
    return owned("ShaderModule", module)


def bind_group(gpu: Gpu, pipeline: Pipeline, ranges: Sequence[Range]) -> Any:
    """`ranges` are the uniform block and then the buffers."""
    gpu.begin()
    members = [
        (ffi.NULL, at, buffer.handle, offset, size)
        for at, (buffer, offset, size) in enumerate(ranges)
    ]
    entries = ffi.new("WGPUBindGroupEntry[]", members)
    group = _create(
        gpu, "BindGroup", layout=pipeline.layout, entryCount=len(ranges), entries=entries
    )
    gpu.check("binding buffers")
    return group
