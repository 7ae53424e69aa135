"""Reads the machine code that Mesa's compilers for AMD and Intel make."""

import re
from typing import Any

from texelrt.backends.vulkan.api import Structs, ffi, lib, listed, vk
from texelrt.backends.vulkan.gpu import Gpu
from texelrt.backends.vulkan.pipelines import Compiler
from texelrt.cache import DiskCache
from texelrt.shader.ir import Shader

_LABEL = re.compile(r"(BB\d+|LABEL\d+):")
_JUMP = re.compile(r"(?:s_c?branch\w* |while.*JIP: +)(BB\d+|LABEL\d+)")
_INSTRUCTION = re.compile(r"\t\w|(\(.*?\) )?\w[\w.]*( \w+)?\(\d+\)")
_SCALAR = re.compile(r"v_(?:dual_)?(?:fmac?|ma[cd])_f32|\bmad\(")
_MATRIX = re.compile(r"v_wmma|\bdpas")


def assembly(gpu: Gpu, shader: Shader) -> str:
    keep = vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR
    pipeline = Compiler(gpu, DiskCache(""), keep).compile(shader)
    name, new = "vkGetPipelineExecutableInternalRepresentationsKHR", Structs()
    function = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(gpu.handle, name.encode()))
    info = new("VkPipelineExecutableInfoKHR", pipeline=pipeline.handle)
    parts = listed(function, "VkPipelineExecutableInternalRepresentationKHR", gpu.handle, info)
    texts: list[Any] = [ffi.new("char[]", part.dataSize) for part in parts]
    for part, text in zip(parts, texts, strict=True):
        part.pData = text
    function(gpu.handle, info, ffi.new("uint32_t*", len(parts)), parts)
    pipeline.destroy(gpu)
    return str(ffi.string(texts[-1]).decode())


def inner_loop(listing: str) -> str:
    """Instructions for each multiply-add, in the shortest of the loops that have the most."""
    lines, labels, loops = listing.splitlines(), {}, []
    for at, line in enumerate(lines):
        if label := _LABEL.match(line):
            labels[label[1]] = at
        elif (jump := _JUMP.search(line)) and jump[1] in labels:
            loops.append([x for x in lines[labels[jump[1]] : at + 1] if _INSTRUCTION.match(x)])
    kind = _MATRIX if _MATRIX.search(listing) else _SCALAR
    counts = [(len(kind.findall("\n".join(loop))), -len(loop)) for loop in loops]
    products, length = max(counts)
    return f"{-length / products:.2f}{' (of matrices)' * (kind is _MATRIX)}"
