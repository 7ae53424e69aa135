"""A logical device, which all sessions on one adapter share, and its buffers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from texelrt.backends import locks
from texelrt.backends.base import Stats
from texelrt.backends.faults import LOST, LostDevice
from texelrt.backends.webgpu.adapters import Adapter, adapters
from texelrt.backends.webgpu.api import NULL, ffi, lib, new, owned, text
from texelrt.errors import DeviceError
from texelrt.plan.memory import aligned
from texelrt.primitives.types import Array

Purpose = Literal["device", "uniform", "queries", "staging", "readback"]

_COPIES = lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
_USAGE: dict[Purpose, int] = {
    "device": lib.WGPUBufferUsage_Storage | _COPIES,
    "uniform": lib.WGPUBufferUsage_Uniform | _COPIES,
    "queries": lib.WGPUBufferUsage_QueryResolve | _COPIES,
    "staging": lib.WGPUBufferUsage_MapWrite | lib.WGPUBufferUsage_CopySrc,
    "readback": lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst,
}
_MAP_MODES = {"staging": lib.WGPUMapMode_Write, "readback": lib.WGPUMapMode_Read}

_opened: dict[int, Gpu] = {}
# wgpu reports an error through a callback, on the thread whose call caused it.
_errors: dict[int, str | BaseException] = {}


def _report(message: Any) -> None:
    words = " ".join(text(message).split())
    _errors.setdefault(threading.get_ident(), LostDevice() if "device is lost" in words else words)


def _mapped(status: int, message: Any, *unused: Any) -> None:
    if status != lib.WGPUMapAsyncStatus_Success:
        _report(message)


def _interrupted(kind: type, exception: BaseException, traceback: object) -> None:
    """Ctrl-C during a wait surfaces in the callback, where cffi would drop it."""
    _errors[threading.get_ident()] = exception


_ON_ERROR = ffi.callback(
    "WGPUUncapturedErrorCallback", lambda *args: _report(args[2]), onerror=_interrupted
)
_ON_MAPPED = ffi.callback("WGPUBufferMapCallback", _mapped, onerror=_interrupted)
_MAPPING = new("BufferMapCallbackInfo", callback=_ON_MAPPED)


def open_gpu(index: int) -> Gpu:
    return locks.holding(locks.drivers, _open, index)


def _open(index: int) -> Gpu:
    if index not in _opened or _opened[index].lost:
        _opened[index] = Gpu(adapters()[index])
    return _opened[index]


class Gpu:
    def __init__(self, adapter: Adapter) -> None:
        self.lost = ""  # or why
        self._on_loss = ffi.callback("WGPUDeviceLostCallback", lambda *args: self._lose(args[2]))
        self.adapter, self.handle = adapter, _request_device(adapter, self._on_loss)
        self.queue = lib.wgpuDeviceGetQueue(self.handle)
        # Held from a submit to the end of its wait, since any thread's call may end a mapping.
        # A garbage collection meanwhile may close a session, which can submit.
        self._lock = threading.RLock()

    def _lose(self, message: Any) -> None:
        self.lost = f"{LOST} ({text(message)})"

    def begin(self) -> None:
        """Comes before calls that `check` follows. It drops what an exception left unchecked."""
        if _errors:
            _errors.pop(threading.get_ident(), None)

    def check(self, doing: str) -> None:
        """Raises what wgpu has reported. It would abort the process if given the faulty object."""
        message = _errors.pop(threading.get_ident(), None) if _errors else None
        if isinstance(message, BaseException):
            if isinstance(message, LostDevice):
                self.lost = self.lost or LOST
            raise message
        if self.lost:
            raise LostDevice(self.lost)
        if message is not None:
            raise DeviceError(f"{doing} failed: {message}")

    def encode(self, record: Callable[[Any], None]) -> Any:
        """A command buffer, which can be submitted once."""
        self.begin()
        encoder = lib.wgpuDeviceCreateCommandEncoder(self.handle, NULL)
        try:
            record(encoder)
            commands = lib.wgpuCommandEncoderFinish(encoder, NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        self.check("encoding commands")
        return owned("CommandBuffer", commands)

    def run(self, submits: Iterable[Any], mapped: Sequence[Buffer]) -> None:
        """Submits command buffers, and waits. The device works on one while the next is produced.

        `mapped` are the host's buffers that they copy.
        """
        self.settle(mapped)
        locks.holding(self._lock, self._run, submits, mapped)

    def _run(self, submits: Iterable[Any], mapped: Sequence[Buffer]) -> None:
        for commands in submits:
            self.begin()
            for buffer in mapped:
                buffer.unmap()
            self.check("running commands")  # a submit to a lost device ends the process
            lib.wgpuQueueSubmit(self.queue, 1, [commands])
        self._wait_for(mapped)

    def _wait_for(self, mapped: Sequence[Buffer]) -> None:
        for buffer in mapped:
            buffer.request_map()
        self.poll()
        self.check("running commands")
        for buffer in mapped:
            buffer.take_map()

    def poll(self) -> None:
        """Waits for all that was submitted, and ends the mappings that were asked for."""
        if not self.lost:
            locks.holding(self._lock, lib.wgpuDevicePoll, self.handle, True, NULL)

    def settle(self, mapped: Sequence[Buffer]) -> None:
        """Maps afresh those that an exception left mapped, unmapped or on their way."""
        for buffer in mapped:
            if not buffer.settled:
                locks.holding(self._lock, self._map_afresh, buffer)

    def _map_afresh(self, buffer: Buffer) -> None:
        self.begin()
        self.poll()
        self.check("running commands")
        lib.wgpuBufferUnmap(buffer.handle)
        self.begin()  # it is an error if it was not mapped
        self._wait_for([buffer])

    def write(self, buffer: Buffer, array: Array) -> None:
        """It takes effect before the next submit."""
        self.begin()
        lib.wgpuQueueWriteBuffer(self.queue, buffer.handle, 0, ffi.from_buffer(array), array.nbytes)
        self.check("writing to a buffer")

    def copy(self, copies: Sequence[Copy]) -> None:
        ends = dict.fromkeys(buffer for copy in copies for buffer in (copy[0], copy[2]))
        commands = self.encode(lambda encoder: record_copies(encoder, copies))
        self.run([commands], [buffer for buffer in ends if buffer.purpose in _MAP_MODES])


def _request_device(adapter: Adapter, on_loss: Any) -> Any:
    features, answers = ffi.new("WGPUFeatureName[]", adapter.features), []
    descriptor = new(
        "DeviceDescriptor",
        requiredFeatureCount=len(features),
        requiredFeatures=features,
        requiredLimits=adapter.limits,
        deviceLostCallbackInfo={"callback": on_loss},
        uncapturedErrorCallbackInfo={"callback": _ON_ERROR},
    )
    answer = ffi.callback(
        "WGPURequestDeviceCallback",
        lambda *args: answers.append((args[1], text(args[2]))),
        onerror=_interrupted,
    )
    lib.wgpuAdapterRequestDevice(adapter.handle, descriptor, {"callback": answer})
    if not answers and isinstance(error := _errors.pop(threading.get_ident(), None), BaseException):
        raise error
    ((handle, message),) = answers  # wgpu answers before it returns
    if not handle:
        raise DeviceError(f"{adapter.device.name} could not be opened: {message}")
    return handle


class Buffer:
    """The host has the `bytes` of a staging buffer, and of a read-back one after a run."""

    def __init__(self, gpu: Gpu, size: int, purpose: Purpose, stats: Stats) -> None:
        self.gpu, self.size, self.purpose, self._stats = gpu, aligned(size), purpose, stats
        self._counted = 0 if purpose in _MAP_MODES else self.size
        self._mapped = False
        self.settled = True  # false from before a submit until it is mapped again
        self._address = None
        gpu.begin()
        descriptor = new("BufferDescriptor", usage=_USAGE[purpose], size=self.size)
        self.handle = lib.wgpuDeviceCreateBuffer(gpu.handle, descriptor)
        gpu.check(f"allocating {self.size:,} more bytes")
        stats.allocations += 1
        stats.device_bytes += self._counted
        if purpose == "staging":
            gpu.run([gpu.encode(lambda encoder: None)], [self])

    def unmap(self) -> None:
        self.settled = False
        if self._mapped:
            self._mapped = False
            lib.wgpuBufferUnmap(self.handle)

    def request_map(self) -> None:
        lib.wgpuBufferMapAsync(self.handle, _MAP_MODES[self.purpose], 0, self.size, _MAPPING[0])

    def take_map(self) -> None:
        if self.purpose == "staging":
            address = lib.wgpuBufferGetMappedRange(self.handle, 0, self.size)
        else:
            address = lib.wgpuBufferGetConstMappedRange(self.handle, 0, self.size)
        if address != self._address:
            self._address = None
            self.bytes: Array = np.frombuffer(ffi.buffer(address, self.size), np.uint8)
        self._address, self._mapped, self.settled = address, True, True

    def read(self, offset: int, size: int) -> Array:
        readback = Buffer(self.gpu, size, "readback", Stats())
        try:
            self.gpu.copy([(self, offset, readback, 0, size)])
            return readback.bytes[:size].copy()
        finally:
            readback.free()

    def free(self) -> None:
        if not self.settled:
            self.gpu.poll()  # or its mapping would fail, in the middle of another's call
        handle, self.handle = self.handle, None
        if handle is not None:
            self._stats.device_bytes -= self._counted
            # Releasing alone would leave the memory with the bind groups of idle plans.
            lib.wgpuBufferDestroy(handle)
            lib.wgpuBufferRelease(handle)


# From a buffer and an offset, to a buffer and an offset, so many bytes.
Copy = tuple[Buffer, int, Buffer, int, int]


def record_copies(encoder: Any, copies: Iterable[Copy]) -> None:
    for source, start, target, offset, size in copies:
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            encoder, source.handle, start, target.handle, offset, (size + 3) // 4 * 4
        )
