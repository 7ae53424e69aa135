"""The Vulkan back end: a plan is recorded once, and each run replays it."""

from __future__ import annotations

from texelrt.backends.base import Device, Engine, Options


def devices() -> list[Device]:
    from texelrt.backends.vulkan.physical import physical_devices

    return [physical.device for physical in physical_devices()]


def start(device: Device) -> None:
    from texelrt.backends.vulkan.gpu import open_gpu

    open_gpu(device.index)


def open_engine(device: Device, options: Options) -> Engine:
    from texelrt.backends.vulkan.engine import VulkanEngine
    from texelrt.backends.vulkan.gpu import open_gpu

    return VulkanEngine(open_gpu(device.index), options)
