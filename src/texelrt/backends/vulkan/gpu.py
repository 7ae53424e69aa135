"""A logical device, which all sessions on one GPU share, and its buffers and command buffers."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from texelrt.backends import locks
from texelrt.backends.base import Stats
from texelrt.backends.faults import TENSOR_LOST
from texelrt.backends.vulkan.api import (
    DEVICE_LOST,
    NULL,
    Structs,
    check,
    create,
    ffi,
    lib,
    listed,
    vk,
)
from texelrt.backends.vulkan.blocks import Block, Blocks
from texelrt.backends.vulkan.physical import Physical, physical_devices
from texelrt.backends.vulkan.waiting import Waiter
from texelrt.errors import DeviceError
from texelrt.plan.memory import aligned
from texelrt.primitives.types import Array

Purpose = Literal["device", "staging", "readback", "direct"]

_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
_MAPPED = _VISIBLE | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
# For each purpose, the memory properties to look for, best first, as (wanted, unwanted).
_MEMORY: dict[Purpose, list[tuple[int, int]]] = {
    "device": [(_LOCAL, _MAPPED), (_LOCAL, 0), (0, 0)],
    "staging": [(_MAPPED | _CACHED, 0), (_MAPPED, _LOCAL), (_MAPPED, 0)],
    # Uncached memory is many times slower to read, which costs more than invalidating does.
    "readback": [(_MAPPED | _CACHED, 0), (_VISIBLE | _CACHED, 0), (_MAPPED, 0)],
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
_NOT_READY = 1

_opened: dict[int, Gpu] = {}


def open_gpu(index: int) -> Gpu:
    return locks.holding(locks.drivers, _open, index)


def _open(index: int) -> Gpu:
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
        self.queue, self.queue_lock = queue[0], threading.RLock()
        self.submitted: set[Queue] = set()  # those whose work may be under way
        self.blocks = Blocks(self)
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

    def is_coherent(self, kind: int) -> bool:
        return bool(self._memory.memoryTypes[kind].propertyFlags & _MAPPED == _MAPPED)

    def settle(self) -> None:
        """Comes before anything is destroyed, since an exception may have cut a wait short."""
        if any(not queue.waiting.locked() for queue in list(self.submitted)):
            self.wait_idle()

    def wait_idle(self) -> None:
        locks.holding(self.queue_lock, lib.vkQueueWaitIdle, self.queue)


class Buffer:
    """The host has the `bytes` of any but a "device" one."""

    def __init__(self, gpu: Gpu, size: int, purpose: Purpose, stats: Stats) -> None:
        self.gpu, self.size, self._stats = gpu, size, stats
        self._counted = size if purpose in ("device", "direct") else 0
        new, needs = Structs(), ffi.new("VkMemoryRequirements*")
        self.handle = create(
            "Buffer", gpu.handle, new("VkBufferCreateInfo", size=size, usage=_USAGE)
        )
        lib.vkGetBufferMemoryRequirements(gpu.handle, self.handle, needs)
        kind, mapped = gpu.memory_type(purpose, needs.memoryTypeBits), purpose != "device"
        try:
            block, offset = gpu.blocks.take(kind, mapped, needs, stats)
        except DeviceError:
            lib.vkDestroyBuffer(gpu.handle, self.handle, NULL)
            raise
        self._slot: tuple[Block, int] | None = block, offset
        check(
            lib.vkBindBufferMemory(gpu.handle, self.handle, block.handle, offset),
            "vkBindBufferMemory",
        )
        stats.device_bytes += self._counted
        self.coherent = gpu.is_coherent(kind)  # if not, the host calls `fetch` and `publish`
        if mapped:
            self.bytes: Array = np.frombuffer(ffi.buffer(block.address + offset, size), np.uint8)

    def fetch(self, size: int) -> None:
        """Lets the host see what the device wrote to the first bytes."""
        self._synchronize("vkInvalidateMappedMemoryRanges", size)

    def publish(self) -> None:
        """Lets the device see what the host wrote."""
        self._synchronize("vkFlushMappedMemoryRanges", self.size)

    def _synchronize(self, function: str, size: int) -> None:
        if self._slot and not self.coherent:
            (block, offset), new = self._slot, Structs()
            part = new(
                "VkMappedMemoryRange", memory=block.handle, offset=offset, size=aligned(size)
            )
            check(getattr(lib, function)(self.gpu.handle, 1, part), function)

    def read(self, offset: int, size: int) -> Array:
        queue, readback = Queue(self.gpu, Stats()), Buffer(self.gpu, size, "readback", Stats())
        try:
            queue.copy([(self, offset, readback, 0, size)])
            readback.fetch(size)
            return readback.bytes.copy()
        finally:
            readback.free()
            queue.close()

    def free(self) -> None:
        self.gpu.settle()
        slot, self._slot = self._slot, None
        if slot:
            self._stats.device_bytes -= self._counted
            lib.vkDestroyBuffer(self.gpu.handle, self.handle, NULL)
            self.handle, (block, offset) = None, slot
            block.vacant.append(offset)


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
        self._described: list[Any] | None = None  # the commands that `_submit` holds
        self._barriers: dict[tuple[tuple[Stage, ...], ...], tuple[int, int, Any]] = {}
        self._scratch, self._waiter = self.allocate(), Waiter(gpu.physical.kind)
        self.waiting = threading.Lock()  # held from a submit to the end of its wait

    def allocate(self) -> Any:
        new, handle = Structs(), ffi.new("VkCommandBuffer*")
        info = new("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        check(
            lib.vkAllocateCommandBuffers(self.gpu.handle, info, handle), "vkAllocateCommandBuffers"
        )
        return handle[0]

    def release(self, commands: Sequence[Any]) -> None:
        self.settle()
        lib.vkFreeCommandBuffers(self.gpu.handle, self._pool, len(commands), list(commands))

    def begin(self, commands: Any) -> None:
        self.settle()
        lib.vkResetCommandBuffer(commands, 0)  # an exception may have left it recording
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
            raise DeviceError(TENSOR_LOST)
        self.begin(commands)
        self.barrier(commands, (COMPUTE, TRANSFER), (TRANSFER,))
        for (source, target), parts in regions.items():
            lib.vkCmdCopyBuffer(commands, source.handle, target.handle, len(parts), parts)
        self.barrier(commands, (TRANSFER,), (COMPUTE, HOST))
        self.end(commands)

    def copy(self, copies: Iterable[Copy]) -> None:
        self.record_copies(self._scratch, copies)
        self.run([self._scratch])

    def run(self, commands: Sequence[Any], earlier: Iterable[Sequence[Any]] = ()) -> None:
        """One submit, and the wait for it.

        Each of `earlier` is submitted first. The device works on one while the next is produced.
        """
        self.settle()
        lost = self.gpu.lost
        result = DEVICE_LOST if lost else locks.holding(self.waiting, self._run, commands, earlier)
        if result < 0:
            self.gpu.lost |= result == DEVICE_LOST
            check(result, "running commands")

    def _start(self, commands: Sequence[Any], fence: Any) -> int:
        gpu = self.gpu
        if commands != self._described:
            self._described = None
            if len(commands) > len(self._commands):
                self._commands = ffi.new("VkCommandBuffer[]", 2 * len(commands))
            self._commands[0 : len(commands)] = commands
            self._submit.pCommandBuffers = self._commands
            self._submit.commandBufferCount = len(commands)
            self._described = list(commands)
        self._stats.submits += 1
        gpu.submitted.add(self)
        result: int = locks.holding(
            gpu.queue_lock, lib.vkQueueSubmit, gpu.queue, 1, self._submit, fence
        )
        return result

    def _run(self, commands: Sequence[Any], earlier: Iterable[Sequence[Any]]) -> int:
        gpu = self.gpu
        for part in earlier:
            if (result := self._start(part, NULL)) < 0:
                return result
        result = self._start(commands, self._fence[0])  # which comes after all earlier submits
        if result >= 0:
            result = self._waiter.wait(self._has_ended, self._block)
        if result >= 0:
            lib.vkResetFences(gpu.handle, 1, self._fence)
            gpu.submitted.discard(self)
        return result

    def settle(self) -> None:
        """Comes before the host touches what the last submit used, which may be under way."""
        if self in self.gpu.submitted:
            self.gpu.wait_idle()
            lib.vkResetFences(self.gpu.handle, 1, self._fence)
            self.gpu.submitted.discard(self)

    def _has_ended(self) -> object:
        return lib.vkGetFenceStatus(self.gpu.handle, self._fence[0]) != _NOT_READY

    def _block(self) -> int:
        result: int = lib.vkWaitForFences(self.gpu.handle, 1, self._fence, 1, _FOREVER)
        return result

    def close(self) -> None:
        self.settle()
        fence, pool, self._fence[0], self._pool = self._fence[0], self._pool, NULL, NULL
        lib.vkDestroyFence(self.gpu.handle, fence, NULL)
        lib.vkDestroyCommandPool(self.gpu.handle, pool, NULL)
