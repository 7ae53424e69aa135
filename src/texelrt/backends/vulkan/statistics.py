"""What a driver's compiler says of a pipeline, through VK_KHR_pipeline_executable_properties."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from texelrt.backends.vulkan.api import Structs, ffi, lib, listed, vk
from texelrt.backends.vulkan.gpu import Gpu

# The names are each driver's own: Mesa's for AMD, Intel, Apple and the Pi, and then AMD's.
_SPILLS = ("Spilled VGPRs", "Spill Count", "Spills", "scratchMemUsageInBytes")
WAVES = "Subgroups per SIMD"  # Mesa's, for AMD
LEAST_WAVES = 3  # that hide the wait for memory from one another


def statistics(gpu: Gpu, pipeline: Any) -> dict[str, int]:
    """The whole numbers among them."""
    name, new = "vkGetPipelineExecutableStatisticsKHR", Structs()
    function = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(gpu.handle, name.encode()))
    info = new("VkPipelineExecutableInfoKHR", pipeline=pipeline)
    whole = (
        vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR,
        vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR,
    )
    found = listed(function, "VkPipelineExecutableStatisticKHR", gpu.handle, info)
    return {ffi.string(x.name).decode(): x.value.i64 for x in found if x.format in whole}


def spills(figures: Mapping[str, int]) -> int:
    return sum(max(0, figures.get(name, 0)) for name in _SPILLS)


def is_too_large(figures: Mapping[str, int]) -> bool:
    """Whether a kernel that asks for fewer registers is likely to be faster."""
    return spills(figures) > 0 or figures.get(WAVES, LEAST_WAVES) < LEAST_WAVES
