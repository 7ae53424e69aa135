"""A plan's 3D images. Like its buffers, they share memory when they are never alive together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from texelrt.backends.base import Stats
from texelrt.backends.faults import explained
from texelrt.backends.memory import Arena
from texelrt.backends.vulkan.api import NULL, Structs, check, create, ffi, lib, vk
from texelrt.backends.vulkan.gpu import COMPUTE, Gpu
from texelrt.errors import DeviceError
from texelrt.kernels.images import ImageTexels
from texelrt.plan import memory
from texelrt.plan.flat import FlatPlan, Launch, Slot
from texelrt.plan.memory import Place

# Every device can sample these two and store to them.
_FORMATS = {32: vk.VK_FORMAT_R32G32B32A32_UINT, 16: vk.VK_FORMAT_R16G16B16A16_UINT}
_WHOLE = (vk.VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1)
_NO_FAMILY = 2**32 - 1
Extent = tuple[int, ...]


class Image:
    def __init__(self, gpu: Gpu, extent: Extent, bits: int) -> None:
        self._gpu, self._format, new = gpu, _FORMATS[bits], Structs()
        info = new(
            "VkImageCreateInfo",
            imageType=vk.VK_IMAGE_TYPE_3D,
            format=self._format,
            extent=extent,
            mipLevels=1,
            arrayLayers=1,
            samples=vk.VK_SAMPLE_COUNT_1_BIT,
            tiling=vk.VK_IMAGE_TILING_OPTIMAL,
            usage=vk.VK_IMAGE_USAGE_SAMPLED_BIT | vk.VK_IMAGE_USAGE_STORAGE_BIT,
        )
        self.handle, self.view = create("Image", gpu.handle, info), NULL
        self.needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetImageMemoryRequirements(gpu.handle, self.handle, self.needs)

    def bind(self, block: ImageMemory, offset: int) -> None:
        device, new = self._gpu.handle, Structs()
        check(lib.vkBindImageMemory(device, self.handle, block.handle, offset), "vkBindImageMemory")
        info = new(
            "VkImageViewCreateInfo",
            image=self.handle,
            viewType=vk.VK_IMAGE_VIEW_TYPE_3D,
            format=self._format,
            subresourceRange=_WHOLE,
        )
        self.view = create("ImageView", device, info)

    def destroy(self) -> None:
        lib.vkDestroyImageView(self._gpu.handle, self.view, NULL)
        lib.vkDestroyImage(self._gpu.handle, self.handle, NULL)


class ImageMemory:
    def __init__(self, gpu: Gpu, stats: Stats, size: int) -> None:
        self._gpu, self._stats, self.size = gpu, stats, size
        # Vulkan promises that colour images of one tiling all take the same types of memory.
        sample, new = Image(gpu, (1, 1, 1), 32), Structs()
        sample.destroy()
        kind = gpu.memory_type("device", sample.needs.memoryTypeBits)
        info = new("VkMemoryAllocateInfo", allocationSize=size, memoryTypeIndex=kind)
        try:
            self.handle = create("DeviceMemory", gpu.handle, info, "vkAllocateMemory")
        except DeviceError as error:
            raise explained(error, f"{size:,} more bytes were needed") from None
        stats.allocations += 1
        stats.device_bytes += size

    def free(self) -> None:
        self._gpu.settle()
        lib.vkFreeMemory(self._gpu.handle, self.handle, NULL)
        self._stats.device_bytes -= self.size


class Images:
    """An image may be larger than its tensor, so that a new shape seldom needs a new one."""

    def __init__(self, gpu: Gpu, plan: FlatPlan, alive_with: Mapping[Slot, Sequence[Slot]]) -> None:
        self._gpu = gpu
        self.alive_with = {
            t: rest for t, rest in alive_with.items() if isinstance(t.storage, ImageTexels)
        }
        edges = [edge for t in self.alive_with for edge in t.edges]
        self._edges = plan.sizes.function(edges)
        self._room: list[Extent] = [(0, 0, 0)] * len(self.alive_with)
        self.made: dict[Slot, Image] = {}

    def grow(self, symbols: Sequence[int]) -> bool:
        """Whether these symbols need larger images."""
        edges, before = self._edges(symbols), list(self._room)
        longest_edge = self._gpu.physical.limits.maxImageDimension3D
        for at, room in enumerate(before):
            needed = tuple(edges[3 * at : 3 * at + 3])
            if any(map(int.__gt__, needed, room)):
                wanted = tuple(
                    have if edge <= have else min(longest_edge, max(edge, have + have // 2))
                    for have, edge in zip(room, needed, strict=True)
                )
                # One shape that is wide and one that is deep must not make an image that is both.
                fits = 16 * math.prod(wanted) <= min(
                    max(64 * math.prod(needed), 2**26), self._gpu.physical.block_bytes // 2
                )
                self._room[at] = wanted if fits else needed
        return self._room != before

    def arrange(self, arena: Arena[ImageMemory]) -> dict[Slot, Place]:
        """Makes the images anew. Their places are in blocks below zero, apart from any buffer."""
        self.destroy()
        for tensor, extent in zip(self.alive_with, self._room, strict=True):
            self.made[tensor] = Image(self._gpu, extent, tensor.storage.bits)
        unit = max((image.needs.alignment for image in self.made.values()), default=1)
        sizes = {t: -(-image.needs.size // unit) * unit for t, image in self.made.items()}
        places = memory.arrange(sizes, self.alive_with, self._gpu.physical.block_bytes)
        arena.reserve(memory.block_sizes(places.values()))
        for tensor, place in places.items():
            self.made[tensor].bind(arena.blocks[place.block], place.offset)
        return {tensor: replace(place, block=~place.block) for tensor, place in places.items()}

    def take_over(self, commands: Any, step: Launch) -> None:
        """Before a step writes an image: others have had its memory, so its layout is undefined."""
        if image := self.made.get(step.out):
            (stage, reads, writes), new = COMPUTE, Structs()
            barrier = new(
                "VkImageMemoryBarrier",
                srcAccessMask=writes,
                dstAccessMask=reads | writes,
                oldLayout=vk.VK_IMAGE_LAYOUT_UNDEFINED,
                newLayout=vk.VK_IMAGE_LAYOUT_GENERAL,
                srcQueueFamilyIndex=_NO_FAMILY,
                dstQueueFamilyIndex=_NO_FAMILY,
                image=image.handle,
                subresourceRange=_WHOLE,
            )
            lib.vkCmdPipelineBarrier(commands, stage, stage, 0, 0, NULL, 0, NULL, 1, barrier)

    def destroy(self) -> None:
        while self.made:
            self.made.popitem()[1].destroy()
