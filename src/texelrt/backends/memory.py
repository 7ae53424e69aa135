"""A session's memory: the arenas that its plans share, and arrays left on the device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from texelrt.backends import forks
from texelrt.backends.faults import explained
from texelrt.errors import DeviceError
from texelrt.plan.memory import Place, aligned, block_sizes, grown, side_by_side
from texelrt.primitives.types import Array, DType

_SPARE_BYTES = 2**25


class Allocation(Protocol):
    size: int

    def free(self) -> None: ...


class Block(Allocation, Protocol):
    """A back end's buffer."""

    bytes: Array  # if the host can reach them

    def read(self, offset: int, size: int) -> Array:
        """A copy of some bytes. It needs no open session."""


Buffer = TypeVar("Buffer", bound=Block)
Memory = TypeVar("Memory", bound=Allocation)


class Arena(Generic[Memory]):
    """Blocks that grow to the most that any plan has needed. Growing loses their contents."""

    def __init__(self, allocate: Callable[[int], Memory], block_bytes: int) -> None:
        self._allocate, self._block_bytes = allocate, block_bytes
        self.blocks: list[Memory] = []
        self.generation = 0  # recordings from an earlier one point at freed memory

    def reserve(self, sizes: Sequence[int]) -> None:
        have = [block.size for block in self.blocks] + [0] * len(sizes)
        if all(size <= room for size, room in zip(sizes, have, strict=False)):
            return
        most = self._block_bytes
        wanted = [
            max(size, min(grown(room, size), most)) for size, room in zip(sizes, have, strict=False)
        ]
        self.free()
        for size in wanted + have[len(sizes) : -len(sizes)]:
            self.blocks.append(self._allocate(size))

    def range(self, place: Place) -> tuple[Memory, int, int]:
        return self.blocks[place.block], place.offset, place.size

    def free(self) -> None:
        self.generation += 1
        while self.blocks:
            self.blocks.pop().free()


def reserve_all(wanted: Mapping[Arena[Buffer], Iterable[Place]]) -> None:
    """If the memory runs out, gives back all that the arenas hold."""
    sizes = {arena: block_sizes(places) for arena, places in wanted.items()}
    try:
        for arena, blocks in sizes.items():
            arena.reserve(blocks)
    except DeviceError as error:
        for arena in sizes:
            arena.free()
        total = sum(map(sum, sizes.values()))
        need = f"this run needs {total:,} bytes beside the weights; try smaller inputs"
        raise explained(error, need) from None


class Pool(Generic[Buffer]):
    """Buffers for arrays that stay on the device.

    The last few dropped are kept for reuse, while they are small or no larger than those in use.
    """

    def __init__(self, allocate: Callable[[int], Buffer], block_bytes: int) -> None:
        self._allocate, self._block_bytes = allocate, block_bytes
        self._spare: list[Buffer] = []
        # Held here too, or a collection that takes a lease would also finalize its buffer.
        self.lent: set[Buffer] = set()
        self._open, self.leased = True, 0  # bytes
        self._free = forks.not_in_a_child(lambda buffer: buffer.free())

    def arrays(
        self, wanted: Mapping[int, tuple[tuple[int, ...], DType, Any]], alone: int
    ) -> dict[int, BufferArray[Buffer]]:
        """An array for each shape, type and storage. Those under `alone` bytes share a buffer."""
        sizes = {at: math.prod(kind[0]) * kind[2].dtype.itemsize for at, kind in wanted.items()}
        small = {at: size for at, size in sizes.items() if size < alone}
        places = side_by_side(small.values(), self._block_bytes)
        leases = [self.lease(size) for size in block_sizes(places)]
        spots = {at: (leases[p.block], p.offset) for at, p in zip(small, places, strict=True)}
        spots |= {at: (self.lease(aligned(sizes[at])), 0) for at in sizes if at not in small}
        return {
            at: BufferArray(lease, offset, *wanted[at]) for at, (lease, offset) in spots.items()
        }

    def lease(self, size: int, exact: bool = False) -> Lease[Buffer]:
        for buffer in list(self._spare):
            if size <= buffer.size <= max(2 * size, 2**16):
                with contextlib.suppress(ValueError):  # another thread's drop pushed it out
                    self._spare.remove(buffer)
                    return Lease(self, buffer)
        room = size if exact else min(grown(size, size + 1), self._block_bytes)
        return Lease(self, self._allocate(room))

    def give_back(self, buffer: Buffer) -> None:
        self._spare.append(buffer)
        self.lent.discard(buffer)
        self.leased -= buffer.size
        self._trim(max(_SPARE_BYTES, self.leased) if self._open else 0)

    def free(self) -> None:
        self._open = False
        self._trim(0)

    def _trim(self, most: int) -> None:
        while len(self._spare) > 4 or sum(spare.size for spare in self._spare) > most:
            with contextlib.suppress(IndexError):  # another thread was quicker
                self._free(self._spare.pop(0))


class Lease(Generic[Buffer]):
    _pool: Pool[Buffer] | None = None

    def __init__(self, pool: Pool[Buffer], buffer: Buffer) -> None:
        self.buffer, self._pool = buffer, pool
        pool.lent.add(buffer)
        pool.leased += buffer.size

    def __del__(self) -> None:
        if self._pool:
            self._pool.give_back(self.buffer)


class BufferArray(Generic[Buffer]):
    """It outlives its session, and any session on its device can read it."""

    def __init__(
        self, lease: Lease[Buffer], offset: int, shape: tuple[int, ...], dtype: DType, storage: Any
    ) -> None:
        self.lease, self.offset, self.spot = lease, offset, (lease.buffer, offset)
        # It reaches to the end of the buffer, so that a recording serves any shape.
        self.binding = lease.buffer, offset, lease.buffer.size - offset
        self.shape, self.dtype, self.storage = shape, dtype, storage
        self.bytes: int = math.prod(shape) * storage.dtype.itemsize
        self.worth: float = self.bytes  # of binding it; infinite if it is written in place
        self.signature: str | None = None  # of such a one: its shape, type and storage

    def numpy(self) -> Array:
        forks.before_using_a_driver()
        data = self.lease.buffer.read(self.offset, self.bytes)
        return np.ndarray(self.shape, self.storage.dtype, data).astype(self.dtype, copy=False)
