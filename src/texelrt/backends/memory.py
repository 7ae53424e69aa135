"""A session's memory: weights, the arenas that its plans share, and arrays left on the device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np

from texelrt.backends import forks, workers
from texelrt.backends.buffers import weight_bytes, weight_key, write_weights
from texelrt.backends.faults import explained
from texelrt.errors import DeviceError, UnsupportedError
from texelrt.plan.flat import FlatPlan, Slot
from texelrt.plan.memory import Place, aligned, block_sizes, grown, side_by_side
from texelrt.primitives.types import Array, DType

_SPARE_BYTES = 2**25
_WEIGHT_BLOCK = 2**26  # also about what is staged at once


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


class Weights(Generic[Buffer]):
    """Constants are packed and uploaded once, however many plans use them."""

    def __init__(
        self,
        allocate: Callable[[int, Literal["device", "staging"]], Buffer],
        copy: Callable[[Sequence[tuple[Buffer, int, Buffer, int, int]]], None],
        binding_bytes: int,
    ) -> None:
        self._allocate, self._copy, self._binding_bytes = allocate, copy, binding_bytes
        self._blocks: list[Buffer] = []
        self._ranges: dict[Hashable, tuple[tuple[Buffer, int, int], Array | None]] = {}

    def upload(self, tensors: Sequence[Slot]) -> None:
        """Uploads those that are new. What is done stays done, if an exception ends it early."""
        new = {key: t for t in tensors if (key := weight_key(t)) not in self._ranges}
        held = len(self._blocks)
        try:
            if new:
                self._upload(new)
        except DeviceError as error:
            self._ranges = {key: kept for key, kept in self._ranges.items() if key not in new}
            while len(self._blocks) > held:
                self._blocks.pop().free()
            total = sum(weight_bytes(tensor) for tensor in new.values())
            raise explained(error, f"the weights need {total:,} bytes") from None
        finally:
            self._drop_unused()

    def places(self, tensors: Sequence[Slot]) -> dict[Slot, tuple[Buffer, int, int]]:
        return {tensor: self._ranges[weight_key(tensor)][0] for tensor in tensors}

    def _upload(self, new: dict[Hashable, Slot]) -> None:
        sizes = list(map(weight_bytes, new.values()))
        if max(sizes) > (limit := self._binding_bytes):
            raise UnsupportedError(
                f"a weight needs {max(sizes):,} bytes; the device binds at most {limit:,}"
            )
        places = dict(zip(new, side_by_side(sizes, _WEIGHT_BLOCK), strict=True))
        totals = block_sizes(places.values())
        self._blocks.append(staging := self._allocate(max(totals), "staging"))
        for at, total in enumerate(totals):
            self._blocks.append(block := self._allocate(total, "device"))
            mine = {key: place for key, place in places.items() if place.block == at}
            write_weights([(staging.bytes[p.offset :], new[key]) for key, p in mine.items()])
            self._copy([(staging, 0, block, 0, total)])
            self._ranges |= {
                key: ((block, p.offset, p.size), new[key].array) for key, p in mine.items()
            }

    def trim(self, plans: Iterable[FlatPlan]) -> None:
        """A block goes when none of these plans has a constant in it."""
        used = {self._ranges[weight_key(t)][0][0] for plan in plans for t in plan.constants}
        self._ranges = {key: kept for key, kept in self._ranges.items() if kept[0][0] in used}
        self._drop_unused()

    def _drop_unused(self) -> None:
        """Frees the staging buffer, and any block that was never filled."""
        workers.settle()
        used = {block for (block, _, _), _ in self._ranges.values()}
        for block in set(self._blocks) - used:
            self._blocks.remove(block)
            block.free()

    def free(self) -> None:
        self._ranges.clear()
        while self._blocks:
            self._blocks.pop().free()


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
                self._spare.pop(0).free()


class Lease(Generic[Buffer]):
    _pool: Pool[Buffer] | None = None

    def __init__(self, pool: Pool[Buffer], buffer: Buffer) -> None:
        self.buffer, self._pool = buffer, pool
        pool.lent.add(buffer)
        pool.leased += buffer.size

    def __del__(self) -> None:
        if self._pool and not forks.inherited:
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
