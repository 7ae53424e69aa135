"""A logical device, which all sessions on one GPU share, and its buffers and command buffers."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from texelrt.backends.base import Stats
from texelrt.backends.vulkan.api import NULL, Structs, check, create, ffi, lib, listed, vk
from texelrt.backends.vulkan.physical import Physical, physical_devices
from texelrt.errors import DeviceError
from texelrt.primitives.types import Array

Purpose = Literal["device", "staging", "readback", "direct"]

_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
# For each purpose, the memory properties to look for, best first, as (wanted, unwanted).
_MEMORY: dict[Purpose, list[tuple[int, int]]] = {
    "device": [(_LOCAL, _MAPPED), (_LOCAL, 0), (0, 0)],
    "staging": [(_MAPPED | _CACHED, 0), (_MAPPED, _LOCAL), (_MAPPED, 0)],
    "readback": [(_MAPPED | _CACHED, 0), (_MAPPED, 0)],
    "direct": [(_MAPPED | _LOCAL, 0), (_MAPPED, 0)],  # the host writes it and shaders read it
}
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_FOREVER = 2**64 - 1
_NOT_READY, _LOST = 1, -4
_POLL_SECONDS = 0.005

_opened: dict[int, Gpu] = {}
_opening = threading.Lock()


def open_gpu(index: int) -> Gpu:
    with _opening:
        if index not in _opened or _opened[index].lost:
            _opened[index] = Gpu(physical_devices()[index])
        return _opened[index]


class Gpu:
    def __init__(self, physical: Physical) -> None:
        self.physical, self.lost = physical, False
        families = listed(
            lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", physical.handle
        )
        self.family = next(
            i for i, f in enumerate(families) if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
        )
        self.timestamp_bits = families[self.family].timestampValidBits
        self.handle = self._create()
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(self.handle, self.family, 0, queue)
        self.queue, self.queue_lock = queue[0], threading.Lock()
        self._memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(physical.handle, self._memory)
        # With unified memory or a resizable BAR, inputs need no staging.
        direct = self._memory.memoryTypes[self.memory_type("direct", ~0)]
        large = self._memory.memoryHeaps[direct.heapIndex].size >= 2**30
        self.maps_device_memory = bool(direct.propertyFlags & _LOCAL) and large

    def _create(self) -> Any:
        new, physical = Structs(), self.physical
        queue = new(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=self.family,
            queueCount=1,
            pQueuePriorities=new.array("float", [1]),
        )
        info = new(
            "VkDeviceCreateInfo",
            pNext=new.chain(physical.feature_structs(new)),
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=new.names(physical.extensions),
        )
        return create("Device", physical.handle, info)

    def memory_type(self, purpose: Purpose, allowed: int) -> int:
        for wanted, unwanted in _MEMORY[purpose]:
            for index in range(self._memory.memoryTypeCount):
                flags = self._memory.memoryTypes[index].propertyFlags
                if allowed >> index & 1 and flags & wanted == wanted and not flags & unwanted:
                    return index
        raise DeviceError(f"the device has no memory fit for {purpose} use")


class Buffer:
    """A buffer with memory of its own."""

    def __init__(self, gpu: Gpu, size: int, purpose: Purpose, stats: Stats) -> None:
        self.gpu, self.size, self._stats = gpu, size, stats
        self._counted = size if purpose in ("device", "direct") else 0
        new, needs = Structs(), ffi.new("VkMemoryRequirements*")
        self.handle = create(
            "Buffer", gpu.handle, new("VkBufferCreateInfo", size=size, usage=_USAGE)
        )
        lib.vkGetBufferMemoryRequirements(gpu.handle, self.handle, needs)
        kind = gpu.memory_type(purpose, needs.memoryTypeBits)
        info = new("VkMemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=kind)
        try:
            self._memory = create("DeviceMemory", gpu.handle, info, "vkAllocateMemory")
        except DeviceError as error:
            lib.vkDestroyBuffer(gpu.handle, self.handle, NULL)
            raise DeviceError(f"{error}: {size:,} more bytes were needed") from None
        check(
            lib.vkBindBufferMemory(gpu.handle, self.handle, self._memory, 0), "vkBindBufferMemory"
        )
        stats.allocations += 1
        stats.device_bytes += self._counted
        if purpose != "device":
            pointer = ffi.new("void**")
            check(lib.vkMapMemory(gpu.handle, self._memory, 0, size, 0, pointer), "vkMapMemory")
            self.bytes: Array = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)

    def read(self, offset: int, size: int) -> Array:
        queue, readback = Queue(self.gpu, Stats()), Buffer(self.gpu, size, "readback", Stats())
        try:
            queue.copy([(self, offset, readback, 0, size)])
            return readback.bytes.copy()
        finally:
            readback.free()
            queue.close()

    def free(self) -> None:
        if self.handle is not None:
            lib.vkDestroyBuffer(self.gpu.handle, self.handle, NULL)
            lib.vkFreeMemory(self.gpu.handle, self._memory, NULL)
            self._stats.device_bytes -= self._counted
            self.handle = None


# A stage, and what it does to memory.
COMPUTE = (
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_READ_BIT,
    vk.VK_ACCESS_SHADER_WRITE_BIT,
)
TRANSFER = (
    vk.VK_PIPELINE_STAGE_TRANSFER_BIT,
    vk.VK_ACCESS_TRANSFER_READ_BIT,
    vk.VK_ACCESS_TRANSFER_WRITE_BIT,
)
HOST = (vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT, 0)
Stage = tuple[int, int, int]
# From a buffer and an offset, to a buffer and an offset, so many bytes.
Copy = tuple[Buffer, int, Buffer, int, int]


class Queue:
    """One session's way to the device: its command pool, and a fence to wait on."""

    def __init__(self, gpu: Gpu, stats: Stats) -> None:
        self.gpu, self._stats, self._new = gpu, stats, Structs()
        new = self._new
        flags = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        info = new("VkCommandPoolCreateInfo", flags=flags, queueFamilyIndex=gpu.family)
        self._pool = create("CommandPool", gpu.handle, info)
        self._fence = new.array("VkFence", [create("Fence", gpu.handle, new("VkFenceCreateInfo"))])
        self._begin = new("VkCommandBufferBeginInfo")
        self._commands = new.array("VkCommandBuffer", 4)
        self._submit = new("VkSubmitInfo", pCommandBuffers=self._commands)
        self._barriers: dict[tuple[tuple[Stage, ...], ...], tuple[int, int, Any]] = {}
        self._scratch = self.allocate()

    def allocate(self) -> Any:
        new, handle = Structs(), ffi.new("VkCommandBuffer*")
        info = new("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        check(
            lib.vkAllocateCommandBuffers(self.gpu.handle, info, handle), "vkAllocateCommandBuffers"
        )
        return handle[0]

    def release(self, commands: Sequence[Any]) -> None:
        lib.vkFreeCommandBuffers(self.gpu.handle, self._pool, len(commands), list(commands))

    def begin(self, commands: Any) -> None:
        check(lib.vkBeginCommandBuffer(commands, self._begin), "vkBeginCommandBuffer")

    def end(self, commands: Any) -> None:
        check(lib.vkEndCommandBuffer(commands), "vkEndCommandBuffer")

    def barrier(self, commands: Any, before: tuple[Stage, ...], after: tuple[Stage, ...]) -> None:
        if (before, after) not in self._barriers:
            access = self._new(
                "VkMemoryBarrier",
                srcAccessMask=sum(writes for _, _, writes in before),
                dstAccessMask=sum(reads | writes for _, reads, writes in after),
            )
            self._barriers[before, after] = (
                sum(s[0] for s in before),
                sum(s[0] for s in after),
                access,
            )
        source, target, access = self._barriers[before, after]
        lib.vkCmdPipelineBarrier(commands, source, target, 0, 1, access, 0, NULL, 0, NULL)

    def record_copies(self, commands: Any, copies: Iterable[Copy]) -> None:
        """A command buffer that copies, in order with all that comes before and after it."""
        regions: dict[tuple[Buffer, Buffer], list[tuple[int, int, int]]] = {}
        for source, start, target, offset, size in copies:
            regions.setdefault((source, target), []).append((start, offset, size))
        if any(source.gpu is not self.gpu for source, _ in regions):
            raise DeviceError("a tensor was on a device that was lost; make it again")
        self.begin(commands)
        self.barrier(commands, (COMPUTE, TRANSFER), (TRANSFER,))
        for (source, target), parts in regions.items():
            lib.vkCmdCopyBuffer(commands, source.handle, target.handle, len(parts), parts)
        self.barrier(commands, (TRANSFER,), (COMPUTE, HOST))
        self.end(commands)

    def copy(self, copies: Iterable[Copy]) -> None:
        self.record_copies(self._scratch, copies)
        self.run([self._scratch])

    def run(self, commands: Sequence[Any]) -> None:
        """One submit, and the wait for it."""
        gpu = self.gpu
        self._commands[0 : len(commands)] = commands
        self._submit.commandBufferCount = len(commands)
        self._stats.submits += 1
        result = _LOST
        try:
            if not gpu.lost:
                with gpu.queue_lock:
                    result = lib.vkQueueSubmit(gpu.queue, 1, self._submit, self._fence[0])
            if result >= 0:
                self._poll()
                result = lib.vkWaitForFences(gpu.handle, 1, self._fence, 1, _FOREVER)
        except BaseException:  # Ctrl-C, and the work may or may not be under way
            with gpu.queue_lock:
                lib.vkQueueWaitIdle(gpu.queue)
            raise
        finally:
            lib.vkResetFences(gpu.handle, 1, self._fence)
        if result < 0:
            gpu.lost |= result == _LOST
            check(result, "running commands")

    def _poll(self) -> None:
        """Waking from a sleep costs tens of microseconds, which is much of a short run."""
        if self.gpu.physical.kind != "software":
            status, device, fence = lib.vkGetFenceStatus, self.gpu.handle, self._fence[0]
            until = time.perf_counter() + _POLL_SECONDS
            while status(device, fence) == _NOT_READY and time.perf_counter() < until:
                pass

    def close(self) -> None:
        lib.vkDestroyFence(self.gpu.handle, self._fence[0], NULL)
        lib.vkDestroyCommandPool(self.gpu.handle, self._pool, NULL)
