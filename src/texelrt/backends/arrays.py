"""Arrays that stay on the device, and how they reach a plan's shaders."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np

from texelrt.backends.base import Data, Stats
from texelrt.backends.buffers import write_array
from texelrt.backends.memory import Buffer, BufferArray, Pool
from texelrt.errors import UnsupportedError
from texelrt.kernels.kernel import Capabilities
from texelrt.kernels.storage import Linear
from texelrt.plan.memory import aligned, block_sizes, side_by_side
from texelrt.primitives import types
from texelrt.primitives.types import Array, DType

Recording = TypeVar("Recording")
# For each input and then each output: the part of a buffer that is bound, or None for a copy.
Spots: TypeAlias = tuple[tuple[Any, int, int] | None, ...]

_STAGED_BYTES, _FILL_BYTES = 2**26, 2**18
_MOST_RECORDINGS = 4
# An array is bound if it has this many bytes for each step of the plan. Other buffers need another
# recording, so the second bound takes over when they come run after run.
_WORTH_BINDING, _WORTH_RECORDING, _PATIENCE = 2**12, 2**18, 16


def stored_type(dtype: DType, capabilities: Capabilities) -> DType:
    """The type in which kernels write a tensor of this one."""
    if dtype == types.FLOAT16 and capabilities.half_storage:
        return dtype
    type = types.compute_type(dtype)
    return types.NUMPY["u32" if type == "bool" else type]


@lru_cache(maxsize=16)  # a type is slow to print, and layers repeat
def _signature(shape: tuple[int, ...], dtype: DType, storage: Linear) -> str:
    return sys.intern(f"{shape} {dtype} {storage}")


class BufferArrays(Generic[Buffer]):
    """Makes the arrays that are written in place.

    Those that are made together share buffers of up to `shared_bytes`. The next such group then
    gets the same ones from the pool, and a recording serves again. WebGPU can have none, since it
    lets no dispatch read one part of a buffer and write another.
    """

    def __init__(
        self,
        pool: Pool[Buffer],
        allocate: Callable[[int, Literal["staging"]], Buffer],
        copy: Callable[[Sequence[tuple[Buffer, int, Buffer, int, int]]], None],
        capabilities: Capabilities,
        stats: Stats,
        shared_bytes: int = 0,
    ) -> None:
        self._pool, self._allocate, self._copy = pool, allocate, copy
        self._capabilities, self._stats, self._shared_bytes = capabilities, stats, shared_bytes

    def _new(self, shape: tuple[int, ...], dtype: DType, storage: Linear) -> BufferArray[Buffer]:
        return self._together([(shape, dtype, storage)])[0]

    def _together(
        self, kinds: Sequence[tuple[tuple[int, ...], DType, Linear]]
    ) -> list[BufferArray[Buffer]]:
        places = side_by_side([self._bytes(x[0], x[2]) for x in kinds], self._shared_bytes)
        leases = [self._pool.lease(size, exact=True) for size in block_sizes(places)]
        arrays = []
        for place, kind in zip(places, kinds, strict=True):
            arrays.append(array := BufferArray(leases[place.block], place.offset, *kind))
            array.worth, array.signature = math.inf, _signature(*kind)
            array.binding = *array.spot, place.size
        return arrays

    def _bytes(self, shape: tuple[int, ...], storage: Linear) -> int:
        size, most = math.prod(shape) * storage.dtype.itemsize, self._capabilities.binding_bytes
        if size > most:
            raise UnsupportedError(
                f"a state of the shape {list(shape)} needs {size:,} bytes; the device binds at "
                f"most {most:,}, so use several"
            )
        return size

    def owns(self, data: Data) -> bool:
        return isinstance(data, BufferArray) and data.worth == math.inf

    def own(self, data: Data) -> BufferArray[Buffer]:
        if not isinstance(data, BufferArray):
            assert isinstance(data, np.ndarray)
            return self._uploaded(data) if any(data.strides) else self._filled(data)
        array = self._new(data.shape, data.dtype, data.storage)
        self._copy([(*data.spot, *array.spot, data.bytes)])
        self._stats.bytes_moved += data.bytes
        return array

    def _uploaded(self, data: Array) -> BufferArray[Buffer]:
        stored = stored_type(data.dtype, self._capabilities)
        array = self._new(data.shape, data.dtype, Linear(stored))
        flat, step = data.reshape(-1), _STAGED_BYTES // stored.itemsize
        staging = self._allocate(aligned(min(array.bytes, _STAGED_BYTES)), "staging")
        try:
            for at in range(0, flat.size, step):
                part, offset = flat[at : at + step], at * stored.itemsize
                write_array(staging.bytes, part, stored)
                self._copy([(staging, 0, array.lease.buffer, offset, part.size * stored.itemsize)])
        finally:
            staging.free()
        self._stats.bytes_moved += array.bytes
        return array

    def _filled(self, data: Array) -> BufferArray[Buffer]:
        """`data` has one value, so a little of it is staged, and copied many times."""
        stored = stored_type(data.dtype, self._capabilities)
        array = self._new(data.shape, data.dtype, Linear(stored))
        step = min(array.bytes, _FILL_BYTES)
        staging = self._allocate(aligned(step), "staging")
        try:
            write_array(staging.bytes, data.reshape(-1)[: step // stored.itemsize], stored)
            parts = ((at, min(step, array.bytes - at)) for at in range(0, array.bytes, step))
            self._copy([(staging, 0, array.lease.buffer, *part) for part in parts])
        finally:
            staging.free()
        self._stats.bytes_moved += array.bytes
        return array

    def resized(self, wanted: Sequence[tuple[Any, int, int]]) -> list[BufferArray[Buffer]]:
        kinds = [
            ((*old.shape[:axis], length, *old.shape[axis + 1 :]), old.dtype, old.storage)
            for old, axis, length in wanted
        ]
        arrays, copies = self._together(kinds), []
        for (old, axis, _), new in zip(wanted, arrays, strict=True):
            runs = math.prod(old.shape[:axis])
            before, after = old.bytes // runs, new.bytes // runs
            source, target, size = old.lease.buffer, new.lease.buffer, min(before, after)
            copies += [
                (source, old.offset + at * before, target, new.offset + at * after, size)
                for at in range(runs)
            ]
            self._stats.bytes_moved += runs * size
        self._copy(copies)
        return arrays


class Bindings(Generic[Recording]):
    """Chooses which arrays a plan uses where they lie, and keeps a recording for each choice."""

    def __init__(self, steps: int) -> None:
        self._steps, self.least, self._misses = steps, _WORTH_BINDING * steps, 0
        self._recordings: list[tuple[Spots, Recording]] = []  # the newest is first

    def spots(self, feeds: Sequence[Data], kept: Sequence[BufferArray[Any] | None]) -> Spots:
        least = self.least
        return tuple(
            [
                array.binding if type(array) is BufferArray and array.worth >= least else None
                for array in (*feeds, *kept)
            ]
        )

    def find(self, spots: Spots) -> Recording | None:
        recordings = self._recordings
        for at, entry in enumerate(recordings):
            if entry[0] == spots:
                recordings[: at + 1], self._misses = (entry, *recordings[:at]), 0
                return entry[1]
        self._misses += 1
        if self._misses > _PATIENCE:
            self.least = _WORTH_RECORDING * self._steps
        return None

    def add(self, spots: Spots, recording: Recording) -> None:
        self._recordings = [(spots, recording), *self._recordings[: _MOST_RECORDINGS - 1]]

    def make_room(self) -> list[Recording]:
        """Drops the oldest if there are enough, and gives those that are left."""
        del self._recordings[_MOST_RECORDINGS - 1 :]
        return [recording for _, recording in self._recordings]

    def clear(self) -> None:
        self._recordings = []
