"""A plan as one compute pass.

A command buffer cannot be submitted twice. So while the device works on one of a streak of like
runs, the host encodes the commands for one more. wgpu never frees commands that were not submitted,
so when the streak ends they run once for nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from texelrt.backends.arrays import Bindings, Spots
from texelrt.backends.base import Data, Stats
from texelrt.backends.faults import TENSOR_LOST
from texelrt.backends.memory import Arena, BufferArray, Pool
from texelrt.backends.pace import Pace
from texelrt.backends.placing import STATUS, Arenas, Placing
from texelrt.backends.status import StatusWords
from texelrt.backends.webgpu.api import NULL, lib, new, owned
from texelrt.backends.webgpu.gpu import Buffer, Gpu, Purpose, record_copies
from texelrt.backends.webgpu.pipelines import Pipeline, Range, bind_group
from texelrt.errors import DeviceError
from texelrt.plan import memory
from texelrt.plan.flat import FlatPlan, Slot
from texelrt.plan.memory import ALIGNMENT
from texelrt.primitives.types import Array

_TIMED_STEPS = 2048  # a query set holds at most 4096 timestamps
_STREAK = 16  # like runs before commands are encoded ahead, which bounds the share that is wasted
_HEAD = 12  # a long run's first steps, one in so many, work while the others are encoded
# A pipeline, a bind group and a grid.
Dispatch = tuple[Pipeline, Any, list[int]]


class Resources:
    """What all of a session's plans share, since only one runs at a time."""

    def __init__(self, gpu: Gpu, stats: Stats) -> None:
        self.gpu, self.stats = gpu, stats
        purposes: list[Purpose] = ["device", "device", "staging", "readback"]
        block_bytes = gpu.adapter.block_bytes
        arenas = (Arena(partial(self.allocate, purpose=each), block_bytes) for each in purposes)
        self.arenas = Arenas(Pool(self.allocate, block_bytes), *arenas)
        self.last: Passes | None = None  # the plan whose streak it is

    def allocate(self, size: int, purpose: Purpose = "device") -> Buffer:
        return Buffer(self.gpu, size, purpose, self.stats)

    @property
    def generation(self) -> int:
        return self.arenas.generation


class Passes:
    """An exception may come between any two lines. So `_symbols`, `_generation` and `_route` are
    made invalid before what they stand for changes, and valid only when that is complete."""

    def __init__(
        self,
        plan: FlatPlan,
        pipelines: list[Pipeline],
        weights: dict[Slot, Range],
        shared: Resources,
    ) -> None:
        self._plan, self._pipelines, self._shared, self._gpu = plan, pipelines, shared, shared.gpu
        alive_with, capabilities = memory.alive_with(plan), self._gpu.adapter.capabilities
        self._placing = Placing(
            plan, alive_with, weights, shared.arenas, capabilities.binding_bytes
        )
        self._parameters = self._placing.parameters
        self._pace = Pace(plan, capabilities)
        self._symbols: Sequence[int] | None = None
        self._generation = -1
        self._route: tuple[Spots, Sequence[bool]] | None = None
        self._status = StatusWords(plan, self._gpu.adapter.limits.minStorageBufferOffsetAlignment)
        self._uniforms = shared.allocate(self._parameters.bytes + ALIGNMENT, "uniform")
        self._words = shared.allocate(max(1, len(self._status.clear)))
        self._bindings: Bindings[list[Any]] = Bindings(len(plan.steps))
        self._groups: list[Any] = []
        self._streak = 0  # of runs with this shape, from the host to the host
        self._next: Any = None  # commands for one more of them

    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        shared, placing = self._shared, self._placing
        repeated = symbols == self._symbols and self._generation == shared.generation
        plain = True not in resident and all(isinstance(feed, np.ndarray) for feed in feeds)
        if shared.last and not (shared.last is self and repeated and plain):
            shared.last._end_streak()
        shared.last, self._streak = self, self._streak + 1 if plain else 0
        if symbols != self._symbols:
            self._resize(symbols)
        kept = placing.keep(resident, self._bindings.least)
        route = self._bindings.spots(feeds, kept), resident
        if route != self._route or self._generation != shared.generation:
            self._reroute(route, [*feeds, *kept])
        self._gpu.settle(self._mapped)
        placing.stage(feeds)
        shared.stats.bytes_moved += placing.moved()
        # Commands that are ready are for a whole run, which the pace has already allowed.
        for part in self._pace.parts() if self._pace.is_long and not self._next else [self._all]:
            self._gpu.run(self._submits(feeds, kept, part), self._mapped)
        shared.stats.dispatches += len(self._all)
        if self._status.clear:
            block, offset, _ = shared.arenas.readback.range(placing.outputs[STATUS])
            self._status.check(block.bytes.data[offset : offset + len(self._status.clear)])
        return [array or placing.result(at) for at, array in enumerate(kept)]

    def _end_streak(self) -> None:
        """The last run's inputs and uniforms must still be in place."""
        commands, self._next, self._streak, self._shared.last = self._next, None, 0, None
        if commands and not self._gpu.lost:
            self._gpu.run([commands], self._mapped)
            self._shared.stats.submits += 1

    def _resize(self, symbols: Sequence[int]) -> None:
        self._symbols = None
        if not self._placing.resize(symbols):
            self._generation = -1
        self._pace.resize(symbols)
        self._all = range(len(self._pace.order.steps))
        self._gpu.write(self._uniforms, self._placing.numbers.parameters)
        values = self._placing.numbers.parameters.tolist()
        self._grids = [values[at // 4 : at // 4 + 2] for at in self._parameters.grids]
        self._symbols = symbols

    def _reroute(self, route: tuple[Spots, Sequence[bool]], arrays: Sequence[Data | None]) -> None:
        self._route = None
        generation, self._generation = self._generation, -1
        if not self._placing.route(route[0], arrays) or generation != self._shared.generation:
            self._arrange()
        self._generation = self._shared.generation
        groups = self._bindings.find(route[0])
        if groups is None:
            ranges = self._placing.bound(route[0], self._gpu)
            groups = [
                bind_group(self._gpu, pipeline, self._bound(at, ranges))
                for at, pipeline in enumerate(self._pipelines)
            ]
            self._shared.stats.recordings += 1
            self._bindings.add(route[0], groups)
        self._groups, self._route = groups, route

    def _arrange(self) -> None:
        self._bindings.clear()
        try:
            # A dispatch may not read and write one buffer, so tensors alive together share none.
            self._placing.arrange(self._gpu.adapter.block_bytes, 0, len(self._status.clear))
        except DeviceError:
            self._placing.forget()
            raise
        self._mapped = self._shared.arenas.staging.blocks + self._shared.arenas.readback.blocks

    def _bound(self, at: int, ranges: dict[Slot, Range]) -> list[Range]:
        step = self._plan.steps[at]
        size = memory.aligned(4 * len(step.uniforms) or 4)
        return [(self._uniforms, self._parameters.uniforms[at], size)] + [
            ranges[tensor] if tensor else (self._words, *self._status.place(at))
            for tensor in step.bound
        ]

    def _dispatches(self, steps: Sequence[int]) -> list[Dispatch]:
        each = list(zip(self._pipelines, self._groups, self._grids, strict=True))
        return list(map(each.__getitem__, steps))

    def _submits(
        self, feeds: Sequence[Data], kept: Sequence[BufferArray[Buffer] | None], part: range
    ) -> Iterator[Any]:
        ready, self._next = self._next, None
        head = len(part) // _HEAD if self._pace.is_long and not ready else 0
        for steps in [part[:head], part[head:]] if head else [part]:
            yield ready or self._encode(feeds, kept, steps)
            self._shared.stats.submits += 1
        if self._streak >= _STREAK and part == self._all:
            self._next = self._encode(feeds, kept, part)

    def _encode(
        self, feeds: Sequence[Data], kept: Sequence[BufferArray[Buffer] | None], part: range
    ) -> Any:
        uploads, downloads = self._placing.copies(feeds, kept)
        if any(copy[0].gpu is not self._gpu for copy in uploads):
            raise DeviceError(TENSOR_LOST)
        if self._status.clear:
            place = self._placing.outputs[STATUS]
            downloads.append((self._words, 0, *self._shared.arenas.readback.range(place)))

        def record(encoder: Any) -> None:
            if part.start == 0:
                record_copies(encoder, uploads)
                if self._status.clear:
                    lib.wgpuCommandEncoderClearBuffer(
                        encoder, self._words.handle, 0, self._words.size
                    )
            _record_pass(encoder, self._dispatches(self._pace.order.steps[part.start : part.stop]))
            if part.stop == self._all.stop:
                record_copies(encoder, downloads)

        return self._gpu.encode(record)

    def profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        gpu, steps = self._gpu, range(len(self._pipelines))
        parts = [steps[at : at + _TIMED_STEPS] for at in steps[::_TIMED_STEPS]]
        if not gpu.adapter.has_timestamps:
            raise DeviceError("this device has no timestamps")
        self.run(symbols, feeds, [False] * len(self._plan.outputs))
        runs = [
            np.concatenate([_time(gpu, self._dispatches(part)) for part in parts])
            for _ in range(1 if gpu.adapter.device.kind == "software" else 7)
        ]
        return list(np.median(runs, axis=0).tolist())

    def close(self) -> None:
        if self._shared.last is self:
            self._end_streak()
        self._groups = []
        self._bindings.clear()
        self._uniforms.free()
        self._words.free()


def _record_pass(encoder: Any, dispatches: Sequence[Dispatch], descriptor: Any = NULL) -> None:
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    for pipeline, group, (x, y) in dispatches:
        set_pipeline(compute, pipeline.handle)
        set_group(compute, 0, group, 0, NULL)
        dispatch(compute, x, y, 1)
    lib.wgpuComputePassEncoderEnd(compute)
    lib.wgpuComputePassEncoderRelease(compute)


def _time(gpu: Gpu, dispatches: Sequence[Dispatch]) -> Array:
    """The seconds that each takes. WebGPU has timestamps only at the ends of a pass."""
    count = 2 * len(dispatches)
    descriptor = new("QuerySetDescriptor", type=lib.WGPUQueryType_Timestamp, count=count)
    queries = owned("QuerySet", lib.wgpuDeviceCreateQuerySet(gpu.handle, descriptor))
    results = Buffer(gpu, 8 * count, "queries", Stats())

    def record(encoder: Any) -> None:
        stamps = new("PassTimestampWrites", querySet=queries)
        for at, dispatch in enumerate(dispatches):
            stamps.beginningOfPassWriteIndex, stamps.endOfPassWriteIndex = 2 * at, 2 * at + 1
            _record_pass(encoder, [dispatch], new("ComputePassDescriptor", timestampWrites=stamps))
        lib.wgpuCommandEncoderResolveQuerySet(encoder, queries, 0, count, results.handle, 0)

    try:
        gpu.run([gpu.encode(record)], [])
        ticks = results.read(0, 8 * count).view(np.int64)
    finally:
        results.free()
    period: float = lib.wgpuQueueGetTimestampPeriod(gpu.queue)
    return np.asarray(np.maximum(ticks[1::2] - ticks[::2], 0) * (period * 1e-9))
