"""The WebGPU back end, which reaches Metal, Direct3D 12 and Vulkan through wgpu."""

from __future__ import annotations

from texelrt.backends.base import Device, Engine, Options


def devices() -> list[Device]:
    from texelrt.backends.webgpu.adapters import adapters

    return [adapter.device for adapter in adapters()]


def start(device: Device) -> None:
    from texelrt.backends.webgpu.gpu import open_gpu

    open_gpu(device.index)


def open_engine(device: Device, options: Options) -> Engine:
    from texelrt.backends.webgpu.engine import WebGpuEngine
    from texelrt.backends.webgpu.gpu import open_gpu

    return WebGpuEngine(open_gpu(device.index), options)
