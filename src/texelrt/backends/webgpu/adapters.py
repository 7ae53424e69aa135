"""The WebGPU instance, and what each adapter can do."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from texelrt.backends.base import Device
from texelrt.backends.facts import Report, facts_of
from texelrt.backends.webgpu.api import NULL, ffi, lib, new, text
from texelrt.errors import DeviceError
from texelrt.kernels.kernel import Capabilities

# cffi has no values for these flags.
_VULKAN, _METAL, _DIRECT3D = 1 << 0, 1 << 2, 1 << 3
_NO_LABELS = 1 << 2
_KINDS = {
    lib.WGPUAdapterType_DiscreteGPU: "discrete",
    lib.WGPUAdapterType_IntegratedGPU: "integrated",
    lib.WGPUAdapterType_CPU: "software",
}
_APIS = {
    lib.WGPUBackendType_D3D12: "Direct3D 12",
    lib.WGPUBackendType_Metal: "Metal",
    lib.WGPUBackendType_Vulkan: "Vulkan",
}


@functools.cache
def adapters() -> list[Adapter]:
    # Not wgpu's own GL: it would take over the thread's context, and the GL back end serves those.
    extras = new(
        "InstanceExtras",
        chain={"sType": lib.WGPUSType_InstanceExtras},
        backends=_VULKAN | _METAL | _DIRECT3D,
        flags=_NO_LABELS,
    )
    chain = ffi.addressof(extras, "chain")
    instance = lib.wgpuCreateInstance(new("InstanceDescriptor", nextInChain=chain))
    handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, NULL, NULL))
    if not len(handles):
        raise DeviceError(
            "no device has Metal, Direct3D 12 or Vulkan; install your GPU's driver, "
            "or on Debian and Ubuntu run `sudo apt install mesa-vulkan-drivers`"
        )
    lib.wgpuInstanceEnumerateAdapters(instance, NULL, handles)
    return [Adapter(handle, index) for index, handle in enumerate(handles)]


class Adapter:
    def __init__(self, handle: Any, index: int) -> None:
        self.handle, self.limits, info = handle, new("Limits"), new("AdapterInfo")
        lib.wgpuAdapterGetLimits(handle, self.limits)
        lib.wgpuAdapterGetInfo(handle, info)
        self.has_timestamps = self._has(lib.WGPUFeatureName_TimestampQuery)
        kind, sizes = (
            _KINDS.get(info.adapterType, "other"),
            (info.subgroupMinSize, info.subgroupMaxSize),
        )
        self.facts = facts_of(Report(info.vendorID, kind, text(info.device), subgroups=sizes))
        if info.backendType != lib.WGPUBackendType_Vulkan:
            # There one invocation zeroes all shared memory while the rest wait (wgpu 4592).
            self.facts = replace(self.facts, shared_bytes=min(self.facts.shared_bytes, 2**14))
        # A shader cannot ask for a size of subgroup. wgpu 0.33 does not even say what it may get.
        least, most = sizes if all(sizes) else self.facts.subgroups
        self.subgroup = least if self._has(lib.WGPUNativeFeature_Subgroup) else 0
        self.subgroups_vary = least != most
        self.device = Device(
            "webgpu",
            index,
            text(info.device),
            kind,
            f"{_APIS[info.backendType]} {text(info.description)}".strip(),
            ("subgroups",) * bool(self.subgroup) + ("f16",),
        )
        lib.wgpuAdapterInfoFreeMembers(info[0])

    def _has(self, feature: int) -> bool:
        return bool(lib.wgpuAdapterHasFeature(self.handle, feature))

    @property
    def features(self) -> list[int]:
        wanted = [lib.WGPUFeatureName_TimestampQuery] * self.has_timestamps
        return wanted + [lib.WGPUNativeFeature_Subgroup] * bool(self.subgroup)

    @property
    def block_bytes(self) -> int:
        return int(min(2**31, self.limits.maxBufferSize)) // 256 * 256

    @property
    def capabilities(self) -> Capabilities:
        limits = self.limits
        offered = Capabilities(
            invocations=min(
                limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX
            ),
            shared_bytes=limits.maxComputeWorkgroupStorageSize,
            bindings=min(limits.maxStorageBuffersPerShaderStage, 24),
            binding_bytes=min(limits.maxStorageBufferBindingSize, self.block_bytes) // 256 * 256,
            subgroup=self.subgroup,
            subgroups_vary=self.subgroups_vary,
            emulated=self.device.kind == "software",
        )
        return self.facts.applied(offered)
