"""A session's memory: weights, the arenas that its plans share, and arrays left on the device."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from texelrt.backends.base import Stats
from texelrt.backends.buffers import weight_key, write_weights
from texelrt.backends.vulkan.gpu import Buffer, Gpu, Purpose, Queue
from texelrt.backends.vulkan.pipelines import Range
from texelrt.errors import UnsupportedError
from texelrt.plan.memory import block_sizes, grown, side_by_side
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import Array, DType

_WEIGHT_BLOCK = 2**26  # also about what is staged at once


class Arena:
    """Blocks that grow to the most that any plan has needed. Growing loses their contents."""

    def __init__(self, gpu: Gpu, purpose: Purpose, stats: Stats) -> None:
        self._gpu, self._purpose, self._stats = gpu, purpose, stats
        self.blocks: list[Buffer] = []
        self.generation = 0  # recordings from an earlier one point at freed memory

    def reserve(self, sizes: Sequence[int]) -> None:
        have = [block.size for block in self.blocks] + [0] * len(sizes)
        if all(size <= room for size, room in zip(sizes, have, strict=False)):
            return
        most = self._gpu.physical.block_bytes
        wanted = [
            max(size, min(grown(room, size), most)) for size, room in zip(sizes, have, strict=False)
        ]
        self.free()
        for size in wanted + have[len(sizes) : -len(sizes)]:
            self.blocks.append(Buffer(self._gpu, size, self._purpose, self._stats))

    def free(self) -> None:
        self.generation += 1
        while self.blocks:
            self.blocks.pop().free()


class Weights:
    """Constants are packed and uploaded once, however many plans use them."""

    def __init__(self, queue: Queue, stats: Stats) -> None:
        self._queue, self._stats = queue, stats
        self._blocks: list[Buffer] = []
        self._ranges: dict[Hashable, tuple[Range, Array | None]] = {}

    def place(self, tensors: Sequence[Tensor]) -> dict[Tensor, Range]:
        keys = {tensor: weight_key(tensor) for tensor in tensors}
        new = {key: tensor for tensor, key in keys.items() if key not in self._ranges}
        if new:
            self._upload(new)
        return {tensor: self._ranges[key][0] for tensor, key in keys.items()}

    def _upload(self, new: dict[Hashable, Tensor]) -> None:
        gpu = self._queue.gpu
        sizes = [int(tensor.storage.bytes(tensor)) for tensor in new.values()]
        if max(sizes) > (limit := gpu.physical.capabilities.binding_bytes):
            raise UnsupportedError(
                f"a weight needs {max(sizes):,} bytes; the device binds at most {limit:,}"
            )
        places = dict(zip(new, side_by_side(sizes, _WEIGHT_BLOCK), strict=True))
        totals = block_sizes(places.values())
        staging = Buffer(gpu, max(totals), "staging", self._stats)
        try:
            for at, total in enumerate(totals):
                block = Buffer(gpu, total, "device", self._stats)
                self._blocks.append(block)
                mine = {key: place for key, place in places.items() if place.block == at}
                write_weights([(staging.bytes[p.offset :], new[key]) for key, p in mine.items()])
                self._queue.copy([(staging, 0, block, 0, total)])
                for key, place in mine.items():
                    self._ranges[key] = (block, place.offset, place.size), new[key].array
        finally:
            staging.free()

    def free(self) -> None:
        self._ranges.clear()
        while self._blocks:
            self._blocks.pop().free()


class Pool:
    """Buffers for arrays that stay on the device. The last few dropped are kept for reuse."""

    def __init__(self, gpu: Gpu, stats: Stats) -> None:
        self.gpu, self._stats = gpu, stats
        self._spare: list[Buffer] = []
        self._open = True

    def lease(self, size: int) -> Lease:
        for buffer in list(self._spare):
            if size <= buffer.size <= max(2 * size, 2**16):
                self._spare.remove(buffer)
                return Lease(self, buffer)
        return Lease(self, Buffer(self.gpu, grown(size, size + 1), "device", self._stats))

    def give_back(self, buffer: Buffer) -> None:
        self._spare.append(buffer)
        while len(self._spare) > (4 if self._open else 0):
            self._spare.pop(0).free()

    def free(self) -> None:
        self._open = False
        while self._spare:
            self._spare.pop().free()


class Lease:
    def __init__(self, pool: Pool, buffer: Buffer) -> None:
        self._pool, self.buffer = pool, buffer

    def __del__(self) -> None:
        self._pool.give_back(self.buffer)


class VulkanArray:
    """It outlives its session, and any session on its device can read it."""

    def __init__(
        self, lease: Lease, offset: int, shape: tuple[int, ...], dtype: DType, storage: Any
    ) -> None:
        self.lease, self.offset = lease, offset
        self.shape, self.dtype, self.storage = shape, dtype, storage

    def numpy(self) -> Array:
        buffer, stats = self.lease.buffer, Stats()
        size = math.prod(self.shape) * self.storage.dtype.itemsize
        queue, readback = Queue(buffer.gpu, stats), Buffer(buffer.gpu, size, "readback", stats)
        try:
            queue.copy([(buffer, self.offset, readback, 0, size)])
            return np.ndarray(self.shape, self.storage.dtype, readback.bytes).astype(self.dtype)
        finally:
            readback.free()
            queue.close()
