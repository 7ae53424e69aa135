"""The Vulkan instance, and what each physical device can do."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from texelrt.backends.base import Device
from texelrt.backends.facts import Report, facts_of
from texelrt.backends.vulkan.api import CURE, NULL, Structs, check, ffi, lib, listed, vk
from texelrt.errors import DeviceError
from texelrt.kernels.kernel import Capabilities
from texelrt.shader.spirv import Dialect

_VULKAN_1_1, _VULKAN_1_3 = 1 << 22 | 1 << 12, 1 << 22 | 3 << 12
_KINDS = ("other", "integrated", "discrete", "virtual", "software")
# The features that we use where they are offered: an extension, its struct, and the members.
_FEATURES = {
    "VK_KHR_shader_float16_int8": ("ShaderFloat16Int8Features", ["shaderFloat16"]),
    "VK_KHR_vulkan_memory_model": (
        "VulkanMemoryModelFeatures",
        ["vulkanMemoryModel", "vulkanMemoryModelDeviceScope"],  # a scatter's atomics need both
    ),
    "VK_KHR_cooperative_matrix": ("CooperativeMatrixFeaturesKHR", ["cooperativeMatrix"]),
    "VK_EXT_subgroup_size_control": (
        "SubgroupSizeControlFeatures",
        ["subgroupSizeControl", "computeFullSubgroups"],
    ),
}
_STATISTICS = "VK_KHR_pipeline_executable_properties"
_FOR_MATRICES = set(_FEATURES)
_FEATURES[_STATISTICS] = "PipelineExecutablePropertiesFeaturesKHR", ["pipelineExecutableInfo"]
_PLAIN_EXTENSIONS = ("VK_KHR_shader_float_controls", "VK_KHR_portability_subset")


def _text(chars: Any) -> str:
    return str(ffi.string(chars).decode(errors="replace"))


@functools.cache
def instance() -> Any:
    new, handle = Structs(), ffi.new("VkInstance*")
    offered = listed(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL)
    # Without this, the loader hides MoltenVK.
    wanted = [
        n for e in offered if (n := _text(e.extensionName)) == "VK_KHR_portability_enumeration"
    ]
    application = new(
        "VkApplicationInfo", pEngineName=new.array("char", b"texelrt"), apiVersion=_VULKAN_1_3
    )
    info = new(
        "VkInstanceCreateInfo",
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if wanted else 0,
        pApplicationInfo=application,
        enabledExtensionCount=len(wanted),
        ppEnabledExtensionNames=new.names(wanted),
    )
    check(lib.vkCreateInstance(info, NULL, handle), "vkCreateInstance")
    return handle[0]


@functools.cache
def physical_devices() -> list[Physical]:
    found: list[Physical] = []
    for handle in listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance()):
        properties = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(handle, properties)
        if properties.apiVersion >= _VULKAN_1_1:
            found.append(Physical(handle, properties, len(found)))
    if not found:
        raise DeviceError(f"no device has Vulkan 1.1; {CURE}")
    return found


class Physical:
    def __init__(self, handle: Any, properties: Any, index: int) -> None:
        self.handle, self.properties, self.limits = handle, properties, properties.limits
        self._new = Structs()
        offered = listed(
            lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, NULL
        )
        self._offered = {_text(extension.extensionName) for extension in offered}
        self._features = [name for name in _FEATURES if self._has(name)]
        self.extensions = self._features + [n for n in _PLAIN_EXTENSIONS if n in self._offered]
        self.sets_subgroup_size = False
        self.block_bytes = min(2**31, self._query("Maintenance3Properties").maxMemoryAllocationSize)
        self.kind = _KINDS[properties.deviceType]
        self.facts = facts_of(self._report())
        self.reports_spills = self.facts.reports_spills and _STATISTICS in self._features
        self.dialect = replace(
            self._dialect(),
            no_contraction=self.facts.no_contraction,
            subgroup_barriers=self.facts.subgroup_barriers,
        )
        self.capabilities = self.facts.applied(self._limits())
        name, driver = _text(properties.deviceName), self._driver()
        self.device = Device("vulkan", index, name, self.kind, driver, self._names(), self._bytes())

    def _bytes(self) -> int:
        """A GPU that shares the host's memory may call only a small part of it its own."""
        memory = self._new("VkPhysicalDeviceMemoryProperties")
        lib.vkGetPhysicalDeviceMemoryProperties(self.handle, memory)
        heaps = list(memory.memoryHeaps)[: memory.memoryHeapCount]
        own = [heap for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
        return int(sum(heap.size for heap in (own if self.kind == "discrete" else heaps)))

    def _query(self, name: str) -> Any:
        struct = self._new(f"VkPhysicalDevice{name}")
        if "Features" in name:
            lib.vkGetPhysicalDeviceFeatures2(
                self.handle, self._new("VkPhysicalDeviceFeatures2", pNext=struct)
            )
        else:
            lib.vkGetPhysicalDeviceProperties2(
                self.handle, self._new("VkPhysicalDeviceProperties2", pNext=struct)
            )
        return struct

    def _has(self, extension: str) -> bool:
        name, members = _FEATURES[extension]
        return extension in self._offered and all(getattr(self._query(name), m) for m in members)

    def feature_structs(self, new: Structs) -> list[Any]:
        wanted = (_FEATURES[extension] for extension in self._features)
        return [
            new(f"VkPhysicalDevice{name}", **dict.fromkeys(members, 1)) for name, members in wanted
        ]

    def _dialect(self) -> Dialect:
        if "VK_KHR_shader_float_controls" not in self._offered:
            return Dialect()
        controls = self._query("FloatControlsProperties")
        halves = "VK_KHR_shader_float16_int8" in self._features
        return Dialect(
            bool(controls.shaderSignedZeroInfNanPreserveFloat32),
            halves and bool(controls.shaderRoundingModeRTEFloat16),
        )

    def _report(self) -> Report:
        """A struct of an extension that is not offered must not be asked for."""

        def read(extension: str, struct: str, member: str) -> int:
            return int(getattr(self._query(struct), member)) if extension in self._offered else 0

        sizes = "VK_EXT_subgroup_size_control", "SubgroupSizeControlProperties"
        dots = "VK_KHR_shader_integer_dot_product", "ShaderIntegerDotProductProperties"
        amd = functools.partial(read, "VK_AMD_shader_core_properties", "ShaderCorePropertiesAMD")
        arrays = amd("shaderEngineCount") * amd("shaderArraysPerEngineCount")
        return Report(
            self.properties.vendorID,
            self.kind,
            _text(self.properties.deviceName),
            read("VK_KHR_driver_properties", "DriverProperties", "driverID"),
            (read(*sizes, "minSubgroupSize"), read(*sizes, "maxSubgroupSize")),
            arrays * amd("computeUnitsPerShaderArray")
            or read("VK_NV_shader_sm_builtins", "ShaderSMBuiltinsPropertiesNV", "shaderSMCount"),
            amd("vgprsPerSimd"),
            bool(read(*dots, "integerDotProduct4x8BitPackedMixedSignednessAccelerated")),
        )

    def _limits(self) -> Capabilities:
        limits = self.limits
        subgroup, most_subgroups = self._subgroups()
        invocations = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        shapes = self._matrices(vk.VK_COMPONENT_TYPE_FLOAT32_KHR) if subgroup else []
        matrix = min(shapes, key=lambda shape: sum(abs(size - 16) for size in shape), default=None)
        return Capabilities(
            invocations=min(invocations, subgroup * most_subgroups or invocations),
            shared_bytes=limits.maxComputeSharedMemorySize,
            bindings=min(limits.maxPerStageDescriptorStorageBuffers, 24),
            binding_bytes=min(limits.maxStorageBufferRange, self.block_bytes) // 256 * 256,
            subgroup=subgroup,
            matrix=matrix,
            half_sums=matrix in self._matrices(vk.VK_COMPONENT_TYPE_FLOAT16_KHR),
            rounds_halves=self.dialect.rounds_halves,
            emulated=self.kind == "software",
        )

    def _subgroups(self) -> tuple[int, int]:
        """A size that we can be sure of, and how many such subgroups a workgroup may have."""
        basics, compute = self._query("SubgroupProperties"), vk.VK_SHADER_STAGE_COMPUTE_BIT
        wanted = vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT | vk.VK_SUBGROUP_FEATURE_VOTE_BIT
        shuffles = basics.supportedOperations & wanted == wanted
        if not (shuffles and basics.supportedStages & compute):
            return 0, 0
        if "VK_EXT_subgroup_size_control" not in self._features:
            return 0, 0
        control = self._query("SubgroupSizeControlProperties")
        self.sets_subgroup_size = bool(control.requiredSubgroupSizeStages & compute)
        if self.sets_subgroup_size:
            size = min(
                max(self.facts.preferred_subgroup, control.minSubgroupSize), control.maxSubgroupSize
            )
            return size, control.maxComputeWorkgroupSubgroups
        fixed = control.minSubgroupSize == control.maxSubgroupSize
        return (basics.subgroupSize, 1024) if fixed else (0, 0)

    def _matrices(self, sums: int) -> list[tuple[int, int, int]]:
        """The shapes in which it multiplies halves into sums of that type."""
        if not _FOR_MATRICES.issubset(self._features):
            return []
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance(), name.encode()))
        half = vk.VK_COMPONENT_TYPE_FLOAT16_KHR
        return sorted(
            (m.MSize, m.NSize, m.KSize)
            for m in listed(function, "VkCooperativeMatrixPropertiesKHR", self.handle)
            if (m.AType, m.BType, m.CType, m.ResultType) == (half, half, sums, sums)
            and m.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not (m.MSize % 8 or m.NSize % 8 or m.KSize % 8)
        )

    def _driver(self) -> str:
        if "VK_KHR_driver_properties" not in self._offered:
            return f"version {self.properties.driverVersion:#x}"
        driver = self._query("DriverProperties")
        return f"{_text(driver.driverName)} {_text(driver.driverInfo)}"

    def _names(self) -> tuple[str, ...]:
        offers = {
            "cooperative_matrix": self.capabilities.matrix,
            "subgroups": self.capabilities.subgroup,
            "f16": True,
        }
        return tuple(name for name, offered in offers.items() if offered)
