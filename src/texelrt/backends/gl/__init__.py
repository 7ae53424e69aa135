"""The GL back end: fragment shaders on OpenGL ES 3.0 or OpenGL 3.3, with no window."""

from __future__ import annotations

from texelrt.backends.base import Device, Engine, Options


def devices() -> list[Device]:
    from texelrt.backends.gl.gpu import gpus

    return [gpu.device for gpu in gpus()]


def start(device: Device) -> None:
    """Only a device that opens is listed."""


def open_engine(device: Device, options: Options) -> Engine:
    from texelrt.backends.gl.engine import GlEngine
    from texelrt.backends.gl.gpu import gpus

    return GlEngine(gpus()[device.index], options)
