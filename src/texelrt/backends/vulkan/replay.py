"""A plan as a recorded command buffer. A new shape rewrites only its parameters and its copies."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from texelrt.backends.base import Data, Stats
from texelrt.backends.buffers import Numbers, Parameters, fixed_grid, write_array
from texelrt.backends.memory import Arena, BufferArray, Pool, reserve_all
from texelrt.backends.pace import Pace
from texelrt.backends.status import StatusWords
from texelrt.backends.vulkan.api import NULL, Structs, check, create, ffi, lib, vk
from texelrt.backends.vulkan.gpu import COMPUTE, HOST, Buffer, Copy, Queue
from texelrt.backends.vulkan.images import Image, ImageMemory, Images
from texelrt.backends.vulkan.pipelines import DescriptorSets, Pipeline, Range
from texelrt.errors import DeviceError
from texelrt.plan import memory
from texelrt.plan.memory import ALIGNMENT, Place
from texelrt.plan.plan import Plan
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import Array

_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_WARM_UP_SECONDS = 0.03


@dataclass
class Resources:
    """What all of a session's plans share, since only one runs at a time."""

    queue: Queue
    stats: Stats
    pool: Pool[Buffer]
    working: Arena[Buffer]
    inputs: Arena[Buffer]
    staging: Arena[Buffer]
    readback: Arena[Buffer]
    images: Arena[ImageMemory]

    @property
    def generation(self) -> int:
        return (
            self.working.generation
            + self.inputs.generation
            + self.staging.generation
            + self.readback.generation
            + self.images.generation
        )

    def free(self) -> None:
        for part in (self.pool, self.working, self.inputs, self.staging, self.readback):
            part.free()
        self.images.free()
        self.queue.close()


class Replay:
    """An exception may come between any two lines. So `_symbols`, `_generation` and `_transfers`
    are made invalid before what they stand for changes, and valid only when that is complete."""

    def __init__(
        self, plan: Plan, pipelines: list[Pipeline], weights: dict[Tensor, Range], shared: Resources
    ) -> None:
        self._plan, self._pipelines, self._shared = plan, pipelines, shared
        self._queue, self._gpu = shared.queue, shared.queue.gpu
        alive_with = memory.alive_with(plan)
        self._images = Images(self._gpu, plan, alive_with)
        self._alive_with = {t: c for t, c in alive_with.items() if t not in self._images.alive_with}
        tensors = [*plan.inputs, *self._alive_with]
        self._parameters = Parameters(plan, tensors, self._gpu.physical.capabilities.binding_bytes)
        self._room = [0] * len(tensors)
        self._pace = Pace(plan, self._gpu.physical.capabilities)
        self._ranges = dict(weights)
        self._symbols: Sequence[int] | None = None
        self._generation = -1
        self._transfers: list[Any] | None = None  # the command buffers, while their copies hold
        self._status = StatusWords(plan, self._gpu.physical.limits.minStorageBufferOffsetAlignment)
        self._buffers: list[Buffer] = []
        self._commands = [self._queue.allocate() for _ in range(5)]
        self._any_shape, self._one_shape, self._part, self._upload, self._download = self._commands
        self._main = self._any_shape
        self._recorded_for: Sequence[int] | None = None
        self._sets = DescriptorSets(self._gpu, pipelines)

    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        self._queue.settle()
        if symbols != self._symbols or self._generation != self._shared.generation:
            self._resize(symbols)
        kept = self._keep(resident) if True in resident else {}
        if status := self._status.clear:
            self._words[:] = status
            self._buffers[1].publish()
        submit = self._run_in_parts if self._pace.is_long else self._queue.run
        submit(self._transfer(feeds, kept))
        self._shared.stats.dispatches += len(self._pipelines)
        for buffer, size in self._incoherent:
            buffer.fetch(size)
        if status:
            self._status.check(self._words)
        return [
            kept[at] if at in kept else view.astype(dtype)
            for at, (view, dtype) in enumerate(self._results)
        ]

    def _run_in_parts(self, commands: Sequence[Any]) -> None:
        """Parts are recorded as they go, which costs little beside so much work."""
        count, at = len(self._pipelines), commands.index(self._main)
        for part in self._pace.parts():
            if len(part) == count:
                self._queue.run(commands)
                continue
            self._record(self._part, part=part)
            before = commands[:at] if part.start == 0 else []
            after = commands[at + 1 :] if part.stop == count else []
            self._queue.run([*before, self._part, *after])

    def _resize(self, symbols: Sequence[int]) -> None:
        self._symbols = self._transfers = None
        numbers = self._numbers = self._parameters.evaluate(symbols)
        self._allocate()
        generation, self._generation = self._generation, -1
        outgrown = self._images.grow(symbols) | any(map(int.__gt__, numbers.sizes, self._room))
        if outgrown or generation != self._shared.generation:
            self._room = self._parameters.grown(self._room, numbers)
            try:
                self._arrange()
            except DeviceError:
                self._forget_room()
                raise
            self._record(self._any_shape)
            # Literal grids save a little in each dispatch, and most sessions see one shape.
            self._record(self._one_shape, literal=True)
            self._recorded_for = symbols
            self._shared.stats.recordings += 1
        self._generation = self._shared.generation
        self._buffers[0].bytes[: numbers.parameters.nbytes] = numbers.parameters.view(np.uint8)
        self._main = self._one_shape if symbols == self._recorded_for else self._any_shape
        self._results = self._result_views(numbers)
        self._incoherent = self._to_fetch()
        self._pace.resize(symbols)
        self._symbols = symbols

    def _forget_room(self) -> None:
        """After the memory ran out, a smaller shape must not ask for as much again."""
        self._room = [0] * len(self._room)
        self._images.destroy()
        self._images = Images(self._gpu, self._plan, self._images.alive_with)

    def _allocate(self) -> None:
        stats = self._shared.stats
        if not self._buffers:
            size = self._parameters.bytes + ALIGNMENT
            self._buffers.append(Buffer(self._gpu, size, "direct", stats))
        if size := len(self._status.clear):
            if len(self._buffers) == 1:
                self._buffers.append(Buffer(self._gpu, size, "readback", stats))
            self._words = self._buffers[1].bytes.data

    def _to_fetch(self) -> list[tuple[Buffer, int]]:
        """What a run writes for the host to memory that is not coherent: a buffer, and how much."""
        written = zip(self._shared.readback.blocks, memory.block_sizes(self._outputs), strict=False)
        status = [(buffer, buffer.size) for buffer in self._buffers[1:]]
        return [pair for pair in (*written, *status) if not pair[0].coherent]

    def _arrange(self) -> None:
        plan, shared, block = self._plan, self._shared, self._gpu.physical.block_bytes
        room = dict(zip(self._parameters.tensors, self._room, strict=True))
        self._working = memory.arrange(room, self._alive_with, block)
        self._inputs = memory.side_by_side((room[tensor] for tensor in plan.inputs), block)
        self._outputs = memory.side_by_side((room[tensor] for tensor in plan.outputs), block)
        writable = shared.inputs if self._gpu.maps_device_memory else shared.staging
        inputs = dict.fromkeys([shared.inputs, writable], self._inputs)
        reserve_all(
            {shared.working: self._working.values(), shared.readback: self._outputs, **inputs}
        )
        self._feeds = [writable.blocks[p.block].bytes[p.offset :] for p in self._inputs]
        self._ranges |= {t: _range(shared.working, place) for t, place in self._working.items()}
        self._ranges |= {
            t: _range(shared.inputs, p) for t, p in zip(plan.inputs, self._inputs, strict=True)
        }
        self._working |= self._images.arrange(shared.images)
        self._sets.write([self._bindings(at) for at in range(len(plan.steps))])

    def _bindings(self, at: int) -> list[Range | Image]:
        step = self._plan.steps[at]
        size = memory.aligned(4 * len(step.program.uniforms) or 4)
        uniforms: list[Range | Image] = [(self._buffers[0], self._parameters.uniforms[at], size)]
        return uniforms + [
            (self._images.made.get(tensor) or self._ranges[tensor])
            if tensor
            else (self._buffers[1], *self._status.place(at))
            for tensor in step.program.tensors
        ]

    def _record(
        self,
        commands: Any,
        timestamps: Any = None,
        part: range | None = None,
        literal: bool = False,
    ) -> None:
        queue, waits = self._queue, memory.barriers(self._plan, self._working)
        queue.begin(commands)
        queue.barrier(commands, (COMPUTE,), (COMPUTE,))
        if timestamps:
            lib.vkCmdResetQueryPool(commands, timestamps, 0, len(waits) + 1)
            lib.vkCmdWriteTimestamp(
                commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, 0
            )
        for at in part or range(len(waits)):
            step, pipeline = self._plan.steps[at], self._pipelines[at]
            if waits[at] or timestamps:
                queue.barrier(commands, (COMPUTE,), (COMPUTE,))
            self._images.take_over(commands, step)
            lib.vkCmdBindPipeline(commands, _BIND_POINT, pipeline.handle)
            lib.vkCmdBindDescriptorSets(
                commands, _BIND_POINT, pipeline.layout, 0, 1, self._sets.sets + at, 0, NULL
            )
            start = self._parameters.grids[at] // 4
            if (
                grid := self._numbers.parameters[start : start + 2].tolist()
                if literal
                else fixed_grid(step)
            ):
                lib.vkCmdDispatch(commands, *grid, 1)
            else:
                lib.vkCmdDispatchIndirect(
                    commands, self._buffers[0].handle, self._parameters.grids[at]
                )
            if timestamps:
                lib.vkCmdWriteTimestamp(
                    commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, at + 1
                )
        if self._status.clear:
            queue.barrier(commands, (COMPUTE,), (HOST,))
        queue.end(commands)

    def _result_views(self, numbers: Numbers) -> list[tuple[Array, Any]]:
        blocks = self._shared.readback.blocks
        return [
            (
                np.ndarray(shape, tensor.storage.dtype, blocks[place.block].bytes, place.offset),
                tensor.dtype,
            )
            for tensor, shape, place in zip(
                self._plan.outputs, numbers.shapes, self._outputs, strict=True
            )
        ]

    def _keep(self, resident: Sequence[bool]) -> dict[int, BufferArray[Buffer]]:
        outputs, shapes = self._plan.outputs, self._numbers.shapes
        return self._shared.pool.arrays(
            {at: (outputs[at], shapes[at]) for at, stays in enumerate(resident) if stays}
        )

    def _transfer(self, feeds: Sequence[Data], kept: dict[int, BufferArray[Buffer]]) -> list[Any]:
        """Writes the inputs, and gives the command buffers of a run."""
        on_device = bool(kept)
        for into, feed in zip(self._feeds, feeds, strict=True):
            if isinstance(feed, np.ndarray):
                write_array(into, feed, feed.dtype)
            else:
                on_device = True
        if on_device or self._transfers is None:
            self._transfers = None
            uploads = self._uploads(feeds)
            if uploads:
                self._queue.record_copies(self._upload, uploads)
            self._queue.record_copies(self._download, self._downloads(kept))
            commands = [self._upload] * bool(uploads) + [self._main, self._download]
            self._transfers = None if on_device else commands
            return commands
        return self._transfers

    def _uploads(self, feeds: Sequence[Data]) -> list[Copy]:
        copies: list[Copy] = []
        for feed, place, size in zip(feeds, self._inputs, self._numbers.sizes, strict=False):
            target = self._shared.inputs.blocks[place.block], place.offset
            if isinstance(feed, BufferArray):
                copies.append((feed.lease.buffer, feed.offset, *target, size))
            elif not self._gpu.maps_device_memory:
                copies.append(
                    (self._shared.staging.blocks[place.block], place.offset, *target, size)
                )
        return copies

    def _downloads(self, kept: dict[int, BufferArray[Buffer]]) -> list[Copy]:
        copies: list[Copy] = []
        for at, (tensor, place) in enumerate(zip(self._plan.outputs, self._outputs, strict=True)):
            source, size = self._ranges[tensor][:2], self._results[at][0].nbytes
            if at in kept:
                copies.append((*source, kept[at].lease.buffer, kept[at].offset, size))
            else:
                copies.append(
                    (*source, self._shared.readback.blocks[place.block], place.offset, size)
                )
        return copies

    def profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        gpu, count = self._gpu, len(self._pipelines) + 1
        if not gpu.timestamp_bits:
            raise DeviceError("this device has no timestamps")
        self.run(symbols, feeds, [False] * len(self._plan.outputs))
        new, ticks = Structs(), ffi.new("uint64_t[]", count)
        info = new("VkQueryPoolCreateInfo", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        pool, commands = create("QueryPool", gpu.handle, info), self._queue.allocate()
        flags, runs = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT, []
        try:
            self._record(commands, pool)
            # An idle GPU takes a while to raise its clock.
            until = time.perf_counter() + _WARM_UP_SECONDS
            while time.perf_counter() < until and gpu.physical.kind != "software":
                self._queue.run([commands])
            for _ in range(1 if gpu.physical.kind == "software" else 7):
                self._queue.run([commands])
                check(
                    lib.vkGetQueryPoolResults(
                        gpu.handle, pool, 0, count, 8 * count, ticks, 8, flags
                    )
                )
                runs.append(
                    [(ticks[i + 1] - ticks[i]) % 2**gpu.timestamp_bits for i in range(count - 1)]
                )
        finally:
            self._queue.release([commands])
            lib.vkDestroyQueryPool(gpu.handle, pool, NULL)
        return list((np.median(runs, axis=0) * gpu.physical.limits.timestampPeriod * 1e-9).tolist())

    def close(self) -> None:
        self._queue.release(self._commands)
        self._sets.destroy()
        self._images.destroy()
        for buffer in self._buffers:
            buffer.free()


def _range(arena: Arena[Buffer], place: Place) -> Range:
    return arena.blocks[place.block], place.offset, place.size
