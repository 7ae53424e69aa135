"""A plan as one compute pass.

A command buffer cannot be submitted twice. So while the device works on one of a streak of like
runs, the host encodes the commands for one more. wgpu never frees commands that were not submitted,
so when the streak ends they run once for nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from texelrt.backends.base import Data, Stats
from texelrt.backends.buffers import Parameters, write_array
from texelrt.backends.faults import TENSOR_LOST
from texelrt.backends.memory import Arena, BufferArray, Pool, reserve_all
from texelrt.backends.pace import Pace
from texelrt.backends.status import StatusWords
from texelrt.backends.webgpu.api import NULL, ffi, lib, new
from texelrt.backends.webgpu.gpu import Buffer, Copy, Gpu, Purpose, record_copies
from texelrt.backends.webgpu.pipelines import Pipeline, Range, bind_group
from texelrt.errors import DeviceError
from texelrt.plan import memory
from texelrt.plan.memory import ALIGNMENT, Place
from texelrt.plan.plan import Plan
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import Array

_TIMED_STEPS = 2048  # a query set holds at most 4096 timestamps
_STREAK = 16  # like runs before commands are encoded ahead, which bounds the share that is wasted
# A pipeline, a bind group and a grid.
Dispatch = tuple[Any, Any, int, int]


class Resources:
    """What all of a session's plans share, since only one runs at a time."""

    def __init__(self, gpu: Gpu, stats: Stats) -> None:
        self.gpu, self.stats = gpu, stats
        self.pool = Pool(self.allocate, gpu.adapter.block_bytes)
        purposes: list[Purpose] = ["device", "device", "staging", "readback"]
        self._arenas = [
            Arena(partial(self.allocate, purpose=purpose), gpu.adapter.block_bytes)
            for purpose in purposes
        ]
        self.working, self.inputs, self.staging, self.readback = self._arenas
        self.last: Passes | None = None  # the plan whose streak it is

    def allocate(self, size: int, purpose: Purpose = "device") -> Buffer:
        return Buffer(self.gpu, size, purpose, self.stats)

    @property
    def generation(self) -> int:
        return sum([arena.generation for arena in self._arenas])

    def free(self) -> None:
        self.pool.free()
        for arena in self._arenas:
            arena.free()


class Passes:
    """An exception may come between any two lines. So `_symbols` and `_generation` are made invalid
    before what they stand for changes, and valid only when that is complete."""

    def __init__(
        self, plan: Plan, pipelines: list[Pipeline], weights: dict[Tensor, Range], shared: Resources
    ) -> None:
        self._plan, self._pipelines, self._shared, self._gpu = plan, pipelines, shared, shared.gpu
        self._alive_with = memory.alive_with(plan)
        tensors = [*plan.inputs, *self._alive_with]
        self._parameters = Parameters(plan, tensors, self._gpu.adapter.capabilities.binding_bytes)
        self._room = [0] * len(tensors)
        self._pace = Pace(plan, self._gpu.adapter.capabilities)
        self._ranges = dict(weights)
        self._symbols: Sequence[int] | None = None
        self._generation = -1
        self._status = StatusWords(plan, self._gpu.adapter.limits.minStorageBufferOffsetAlignment)
        self._uniforms = shared.allocate(self._parameters.bytes + ALIGNMENT, "uniform")
        self._words = shared.allocate(max(1, len(self._status.clear)))
        self._all = range(len(pipelines))
        self._groups: list[Any] = []
        self._dispatches: list[Dispatch] = []
        self._streak = 0  # of runs with this shape, from the host to the host
        self._next: Any = None  # commands for one more of them

    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        shared, outputs = self._shared, self._plan.outputs
        repeated = symbols == self._symbols and self._generation == shared.generation
        plain = True not in resident and all(isinstance(feed, np.ndarray) for feed in feeds)
        if shared.last and not (shared.last is self and repeated and plain):
            shared.last._end_streak()
        shared.last, self._streak = self, self._streak + 1 if plain else 0
        if not repeated:
            self._resize(symbols)
        shapes, kept = self._numbers.shapes, {}
        if True in resident:
            wanted = {at: (outputs[at], shapes[at]) for at, stays in enumerate(resident) if stays}
            kept = shared.pool.arrays(wanted)
        self._gpu.settle(self._mapped)
        self._write(feeds)
        # Commands that are ready are for a whole run, which the pace has already allowed.
        for part in self._pace.parts() if self._pace.is_long and not self._next else [self._all]:
            commands, self._next = self._next or self._encode(feeds, kept, part), None
            again = self._streak >= _STREAK and part == self._all
            self._gpu.run(commands, self._mapped, partial(self._prepare, feeds) if again else None)
            shared.stats.submits += 1
        shared.stats.dispatches += len(self._pipelines)
        if self._status.clear:
            block, offset, _ = _range(shared.readback, self._outputs[-1])
            self._status.check(block.bytes.data[offset : offset + len(self._status.clear)])
        return [kept[at] if at in kept else self._result(at) for at in range(len(outputs))]

    def _end_streak(self) -> None:
        """The last run's inputs and uniforms must still be in place."""
        commands, self._next, self._streak, self._shared.last = self._next, None, 0, None
        if commands and not self._gpu.lost:
            self._gpu.run(commands, self._mapped)
            self._shared.stats.submits += 1

    def _write(self, feeds: Sequence[Data]) -> None:
        """Stages the inputs that are on the host."""
        blocks = self._shared.staging.blocks
        for place, feed in zip(self._inputs, feeds, strict=True):
            if isinstance(feed, np.ndarray):
                write_array(blocks[place.block].bytes[place.offset :], feed, feed.dtype)

    def _result(self, at: int) -> Array:
        tensor, place = self._plan.outputs[at], self._outputs[at]
        data = self._shared.readback.blocks[place.block].bytes
        view = np.ndarray(self._numbers.shapes[at], tensor.storage.dtype, data, place.offset)
        return view.astype(tensor.dtype)

    def _resize(self, symbols: Sequence[int]) -> None:
        self._symbols = None
        numbers = self._numbers = self._parameters.evaluate(symbols)
        outgrown = any(map(int.__gt__, numbers.sizes, self._room))
        if outgrown or self._generation != self._shared.generation:
            self._generation = -1
            room = self._parameters.grown(self._room, numbers)
            self._room = [0] * len(room)  # for a smaller shape, if the memory runs out
            self._arrange(dict(zip(self._parameters.tensors, room, strict=True)))
            self._room = room
            self._shared.stats.recordings += 1
            self._generation = self._shared.generation
        self._pace.resize(symbols)
        self._gpu.write(self._uniforms, numbers.parameters)
        values = numbers.parameters.tolist()
        self._dispatches = [
            (pipeline.handle, group, values[at // 4], values[at // 4 + 1])
            for pipeline, group, at in zip(
                self._pipelines, self._groups, self._parameters.grids, strict=True
            )
        ]
        self._symbols = symbols

    def _arrange(self, room: dict[Tensor, int]) -> None:
        plan, shared, block = self._plan, self._shared, self._gpu.adapter.block_bytes
        # A dispatch may not read and write one buffer, so tensors alive together share none.
        working = memory.arrange(room, self._alive_with, block_bytes=0)
        self._inputs = memory.side_by_side((room[tensor] for tensor in plan.inputs), block)
        sizes = [room[tensor] for tensor in plan.outputs] + [len(self._status.clear)]
        self._outputs = memory.side_by_side(sizes, block)
        inputs = dict.fromkeys([shared.inputs, shared.staging], self._inputs)
        reserve_all({shared.working: working.values(), shared.readback: self._outputs, **inputs})
        self._mapped = shared.staging.blocks + shared.readback.blocks
        self._ranges |= {t: _range(shared.working, place) for t, place in working.items()}
        self._ranges |= {
            t: _range(shared.inputs, p) for t, p in zip(plan.inputs, self._inputs, strict=True)
        }
        self._groups = [
            bind_group(self._gpu, pipeline, self._bindings(at))
            for at, pipeline in enumerate(self._pipelines)
        ]

    def _bindings(self, at: int) -> list[Range]:
        step = self._plan.steps[at]
        size = memory.aligned(4 * len(step.program.uniforms) or 4)
        return [(self._uniforms, self._parameters.uniforms[at], size)] + [
            self._ranges[tensor] if tensor else (self._words, *self._status.place(at))
            for tensor in step.program.tensors
        ]

    def _prepare(self, feeds: Sequence[Data]) -> None:
        self._next = self._encode(feeds, {}, self._all)

    def _encode(
        self, feeds: Sequence[Data], kept: dict[int, BufferArray[Buffer]], part: range
    ) -> Any:
        def record(encoder: Any) -> None:
            if part.start == 0:
                record_copies(encoder, self._uploads(feeds))
                if self._status.clear:
                    lib.wgpuCommandEncoderClearBuffer(
                        encoder, self._words.handle, 0, self._words.size
                    )
            _record_pass(encoder, self._dispatches[part.start : part.stop])
            if part.stop == self._all.stop:
                record_copies(encoder, self._downloads(kept))

        return self._gpu.encode(record)

    def _uploads(self, feeds: Sequence[Data]) -> list[Copy]:
        shared, copies = self._shared, []
        for feed, place, size in zip(feeds, self._inputs, self._numbers.sizes, strict=False):
            source = shared.staging.blocks[place.block], place.offset
            if isinstance(feed, BufferArray):
                source = feed.lease.buffer, feed.offset
                if source[0].gpu is not self._gpu:
                    raise DeviceError(TENSOR_LOST)
            copies.append((*source, shared.inputs.blocks[place.block], place.offset, size))
        return copies

    def _downloads(self, kept: dict[int, BufferArray[Buffer]]) -> list[Copy]:
        readback, copies = self._shared.readback, []
        sizes = dict(zip(self._parameters.tensors, self._numbers.sizes, strict=True))
        for at, (tensor, place) in enumerate(zip(self._plan.outputs, self._outputs, strict=False)):
            target = _range(readback, place)[:2]
            if at in kept:
                target = kept[at].lease.buffer, kept[at].offset
            copies.append((*self._ranges[tensor][:2], *target, sizes[tensor]))
        if self._status.clear:
            copies.append((self._words, 0, *_range(readback, self._outputs[-1])))
        return copies

    def profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        gpu, steps = self._gpu, range(0, len(self._pipelines), _TIMED_STEPS)
        if not gpu.adapter.has_timestamps:
            raise DeviceError("this device has no timestamps")
        self.run(symbols, feeds, [False] * len(self._plan.outputs))
        runs = [
            np.concatenate([_time(gpu, self._dispatches[at : at + _TIMED_STEPS]) for at in steps])
            for _ in range(1 if gpu.adapter.device.kind == "software" else 7)
        ]
        return list(np.median(runs, axis=0).tolist())

    def close(self) -> None:
        if self._shared.last is self:
            self._end_streak()
        self._groups, self._dispatches = [], []
        self._uniforms.free()
        self._words.free()


def _range(arena: Arena[Buffer], place: Place) -> Range:
    return arena.blocks[place.block], place.offset, place.size


def _record_pass(encoder: Any, dispatches: Sequence[Dispatch], descriptor: Any = NULL) -> None:
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    for pipeline, group, x, y in dispatches:
        set_pipeline(compute, pipeline)
        set_group(compute, 0, group, 0, NULL)
        dispatch(compute, x, y, 1)
    lib.wgpuComputePassEncoderEnd(compute)
    lib.wgpuComputePassEncoderRelease(compute)


def _time(gpu: Gpu, dispatches: Sequence[Dispatch]) -> Array:
    """The seconds that each takes. WebGPU has timestamps only at the ends of a pass."""
    count = 2 * len(dispatches)
    descriptor = new("QuerySetDescriptor", type=lib.WGPUQueryType_Timestamp, count=count)
    queries = ffi.gc(lib.wgpuDeviceCreateQuerySet(gpu.handle, descriptor), lib.wgpuQuerySetRelease)
    results = Buffer(gpu, 8 * count, "queries", Stats())

    def record(encoder: Any) -> None:
        stamps = new("PassTimestampWrites", querySet=queries)
        for at, dispatch in enumerate(dispatches):
            stamps.beginningOfPassWriteIndex, stamps.endOfPassWriteIndex = 2 * at, 2 * at + 1
            _record_pass(encoder, [dispatch], new("ComputePassDescriptor", timestampWrites=stamps))
        lib.wgpuCommandEncoderResolveQuerySet(encoder, queries, 0, count, results.handle, 0)

    try:
        gpu.run(gpu.encode(record), [])
        ticks = results.read(0, 8 * count).view(np.int64)
    finally:
        results.free()
    period: float = lib.wgpuQueueGetTimestampPeriod(gpu.queue)
    return np.asarray(np.maximum(ticks[1::2] - ticks[::2], 0) * (period * 1e-9))
