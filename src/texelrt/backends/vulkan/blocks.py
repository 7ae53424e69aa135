"""Device memory. Small buffers share it, since a driver may allow only 4,096 allocations.

A block is cut into slots of one size, and lives for as long as a buffer refers to it. So nothing
here takes a lock, and a finalizer may free a buffer in the middle of an allocation.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

from texelrt.backends import forks
from texelrt.backends.base import Stats
from texelrt.backends.faults import explained
from texelrt.backends.vulkan.api import NULL, Structs, check, create, ffi, lib
from texelrt.errors import DeviceError
from texelrt.plan.memory import ALIGNMENT

if TYPE_CHECKING:
    from texelrt.backends.vulkan.gpu import Gpu

_LARGEST_SLOT = 2**23
_LEAST_BLOCK, _LARGEST_BLOCK = 2**16, 2**25


class Block:
    def __init__(self, gpu: Gpu, kind: int, mapped: bool, slot: int, count: int) -> None:
        self.size = slot * count
        self.vacant = list(range(0, self.size, slot))[::-1]  # offsets
        new = Structs()
        info = new("VkMemoryAllocateInfo", allocationSize=self.size, memoryTypeIndex=kind)
        self.handle = create("DeviceMemory", gpu.handle, info, "vkAllocateMemory")
        weakref.finalize(self, forks.not_in_a_child(_free), gpu, self.handle).atexit = False
        if mapped:
            pointer = ffi.new("void**")
            check(lib.vkMapMemory(gpu.handle, self.handle, 0, self.size, 0, pointer), "vkMapMemory")
            self.address = ffi.cast("char*", pointer[0])


def _free(gpu: Gpu, handle: Any) -> None:
    gpu.settle()
    lib.vkFreeMemory(gpu.handle, handle, NULL)


class Blocks:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._shared: dict[tuple[int, bool, int], list[weakref.ref[Block]]] = {}

    def take(self, kind: int, mapped: bool, needs: Any, stats: Stats) -> tuple[Block, int]:
        """A block of this type of memory, and an offset to give back to its `vacant`."""
        slot = _slot_size(needs)
        key = kind, mapped, slot
        blocks = [block for ref in self._shared.get(key, ()) if (block := ref())]
        for block in blocks:
            with contextlib.suppress(IndexError):
                return block, block.vacant.pop()
        # Each block doubles the room, so that few are needed and little lies unused.
        room = min(_LARGEST_BLOCK, max(_LEAST_BLOCK, sum(block.size for block in blocks)))
        block = self._allocate(key, max(1, room // slot) if slot <= _LARGEST_SLOT else 1)
        stats.allocations += 1
        offset = block.vacant.pop()
        if slot <= _LARGEST_SLOT:
            self._shared[key] = list(map(weakref.ref, [*blocks, block]))
        return block, offset

    def _allocate(self, key: tuple[int, bool, int], count: int) -> Block:
        try:
            return Block(self._gpu, *key, count)
        except DeviceError as error:
            if count == 1:
                raise explained(error, f"{key[2]:,} more bytes were needed") from None
        return self._allocate(key, 1)


def _slot_size(needs: Any) -> int:
    """Small sizes are rounded up to three leading bits, so that there are few of them.

    ALIGNMENT is also the most that Vulkan may ask of a range that is flushed or invalidated.
    """
    size = int(needs.size)
    step = 1 << max(0, size.bit_length() - 3) if size <= _LARGEST_SLOT else 1
    unit = max(step, int(needs.alignment), ALIGNMENT)
    return -(-size // unit) * unit
