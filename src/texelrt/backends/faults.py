"""Tells a lost device, which no smaller input would cure, from a device's other errors."""

from __future__ import annotations

from texelrt.errors import DeviceError

LOST = "the device was lost; open a new session"
TENSOR_LOST = "a tensor was on a device that was lost; make it again"


class LostDevice(DeviceError):
    def __init__(self, message: str = LOST) -> None:
        super().__init__(message)


class RefusedShader(DeviceError):
    """The driver's compiler would not take a shader."""


def explained(error: DeviceError, need: str) -> DeviceError:
    """A failure to allocate, with what was needed."""
    return error if isinstance(error, LostDevice) else DeviceError(f"{error}; {need}")
