"""Where a plan's tensors lie in a session's buffers, on the back ends that have buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic

import numpy as np

from texelrt.backends.arrays import Spots
from texelrt.backends.base import Data
from texelrt.backends.buffers import Numbers, Parameters, read_array, write_array
from texelrt.backends.faults import TENSOR_LOST
from texelrt.backends.memory import Arena, Buffer, BufferArray, Pool, reserve_all
from texelrt.errors import DeviceError
from texelrt.plan import memory
from texelrt.plan.flat import FlatPlan, Slot
from texelrt.plan.memory import Place
from texelrt.primitives.types import Array

STATUS = -1  # the key in `Placing.outputs` of the status words


class Arenas(Generic[Buffer]):
    """What all of a session's plans share, since only one runs at a time."""

    def __init__(
        self,
        pool: Pool[Buffer],
        working: Arena[Buffer],
        inputs: Arena[Buffer],
        staging: Arena[Buffer],
        readback: Arena[Buffer],
    ) -> None:
        """`staging` is `inputs` if the host can write those."""
        self.pool, self.working, self.inputs = pool, working, inputs
        self.staging, self.readback = staging, readback

    @property
    def generation(self) -> int:
        return (
            self.working.generation
            + self.inputs.generation
            + self.staging.generation
            + self.readback.generation
        )

    def free(self) -> None:
        for part in (self.pool, self.working, self.inputs, self.staging, self.readback):
            part.free()


class Placing(Generic[Buffer]):
    """An input or an output takes room in the arenas only once a run has had to copy it."""

    def __init__(
        self,
        plan: FlatPlan,
        alive_with: Mapping[Slot, Sequence[Slot]],
        weights: Mapping[Slot, tuple[Buffer, int, int]],
        arenas: Arenas[Buffer],
        binding_bytes: int,
    ) -> None:
        self._plan, self._alive_with, self._arenas = plan, alive_with, arenas
        self.parameters = Parameters(plan, [*plan.inputs, *alive_with], binding_bytes)
        self._ports = [*plan.inputs, *plan.outputs]
        self._size_of = [self.parameters.size_of[tensor] for tensor in self._ports]
        self._binding_bytes, self.ranges = binding_bytes, dict(weights)
        self.forget()

    def forget(self) -> None:
        """After the memory ran out, a smaller shape must not ask for as much again."""
        self._room = [0] * len(set(self.parameters.size_of.values()))
        self._placed = list(range(len(self._room)))  # the sizes of what lies in the arenas
        self._copied: set[int] = set()  # positions among the inputs and then the outputs
        self._on_host: set[int] = set()

    def resize(self, symbols: Sequence[int]) -> bool:
        """Whether the tensors still fit."""
        self.numbers: Numbers = self.parameters.evaluate(symbols)
        sizes, room = self.numbers.sizes, self._room
        return all(sizes[at] <= room[at] for at in self._placed)

    def keep(self, resident: Sequence[bool], alone: int) -> list[BufferArray[Buffer] | None]:
        """An array for each output that stays. One of `alone` bytes shares no buffer."""
        if True not in resident:
            return [None] * len(resident)
        outputs, shapes = self._plan.outputs, self.numbers.shapes
        wanted = {
            at: (shapes[at], outputs[at].dtype, outputs[at].storage)
            for at, stays in enumerate(resident)
            if stays
        }
        return list(map(self._arenas.pool.arrays(wanted, alone).get, range(len(resident))))

    def route(self, spots: Spots, arrays: Sequence[Data | None]) -> bool:
        """Notes how a run's inputs and outputs travel. Whether the arenas have room for that."""
        self.copied = [at for at, spot in enumerate(spots) if spot is None]
        on_host = {at for at in self.copied if not isinstance(arrays[at], BufferArray)}
        has_room = self._copied.issuperset(self.copied) and self._on_host >= on_host
        self._copied.update(self.copied)
        self._on_host |= on_host
        return has_room

    def arrange(self, block_bytes: int, working_block_bytes: int, status_bytes: int = 0) -> None:
        """Places all the tensors anew, and the status words if they are given bytes."""
        plan, arenas, count = self._plan, self._arenas, len(self._plan.inputs)
        self._room = self.parameters.grown(self._room, self.numbers)
        placed = [*self._alive_with, *(self._ports[at] for at in self._copied)]
        self._placed = list({self.parameters.size_of[tensor] for tensor in placed})
        room = {tensor: self._room[at] for tensor, at in self.parameters.size_of.items()}

        def side_by_side(chosen: set[int], span: range, *more: int) -> dict[int, Place]:
            mine = [at for at in span if at in chosen]
            sizes = [room[self._ports[at]] for at in mine]
            places = memory.side_by_side([*sizes, *more], block_bytes)
            return dict(zip([*mine, STATUS], places, strict=False))

        self.working = memory.arrange(room, self._alive_with, working_block_bytes)
        self._inputs = side_by_side(self._copied, range(count))
        self._staged = side_by_side(self._on_host, range(count))
        if arenas.staging is arenas.inputs:
            self._staged = self._inputs
        more = [status_bytes] * bool(status_bytes)
        self.outputs = side_by_side(self._on_host, range(count, len(self._ports)), *more)
        wanted = {
            arenas.working: self.working.values(),
            arenas.readback: self.outputs.values(),
            arenas.staging: self._staged.values(),
            arenas.inputs: self._inputs.values(),
        }
        reserve_all(wanted)
        self.ranges |= {t: arenas.working.range(place) for t, place in self.working.items()}
        self.ranges |= {plan.inputs[at]: arenas.inputs.range(p) for at, p in self._inputs.items()}

    def bound(self, spots: Spots, gpu: object) -> dict[Slot, tuple[Buffer, int, int]]:
        ranges = dict(self.ranges)
        for tensor, spot in zip(self._ports, spots, strict=True):
            if spot:
                buffer, offset, size = spot
                if buffer.gpu is not gpu:
                    raise DeviceError(TENSOR_LOST)
                ranges[tensor] = buffer, offset, min(size, self._binding_bytes)
        return ranges

    def moved(self) -> int:
        """The bytes that a run writes or copies."""
        sizes, size_of = self.numbers.sizes, self._size_of
        return self.numbers.stored + sum([sizes[size_of[at]] for at in self.copied])

    def stage(self, feeds: Sequence[Data], chosen: Sequence[int] | None = None) -> None:
        """Writes the inputs that are on the host, or only those at the `chosen` positions."""
        blocks = self._arenas.staging.blocks
        for at in self.copied if chosen is None else chosen:
            if at < len(feeds) and isinstance(feed := feeds[at], np.ndarray):
                place = self._staged[at]
                write_array(blocks[place.block].bytes[place.offset :], feed, feed.dtype)

    def copies(
        self, feeds: Sequence[Data], kept: Sequence[BufferArray[Buffer] | None]
    ) -> tuple[list[tuple[Buffer, int, Buffer, int, int]], ...]:
        """Those before a run, and those after it."""
        arenas, count, uploads, downloads = self._arenas, len(feeds), [], []
        for at in self.copied:
            size = self.numbers.sizes[self._size_of[at]]
            mine = self.ranges[self._ports[at]][:2]
            if at >= count:
                array = kept[at - count]
                target = array.spot if array else arenas.readback.range(self.outputs[at])[:2]
                downloads.append((*mine, *target, size))
            elif isinstance(feed := feeds[at], BufferArray):
                uploads.append((*feed.spot, *mine, size))
            elif arenas.staging is not arenas.inputs:
                uploads.append((*arenas.staging.range(self._staged[at])[:2], *mine, size))
        return uploads, downloads

    def result(self, at: int) -> Array:
        """A copy of an output that was read back."""
        return read_array(self.read_back(at), self._plan.outputs[at].dtype)

    def read_back(self, at: int) -> Array:
        """An output, in the memory that it is read back to."""
        tensor, place = self._plan.outputs[at], self.outputs[len(self._plan.inputs) + at]
        data = self._arenas.readback.blocks[place.block].bytes
        return np.ndarray(self.numbers.shapes[at], tensor.storage.dtype, data, place.offset)

    def staged(self, at: int, feed: Array) -> Array:
        """An input, in the memory that the host writes it to."""
        place = self._staged[at]
        data = self._arenas.staging.blocks[place.block].bytes
        return np.ndarray(feed.shape, feed.dtype, data, place.offset)
