"""A plan as a recorded command buffer. A new shape rewrites only its parameters and its copies."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from texelrt.backends.arrays import Bindings, Spots
from texelrt.backends.base import Data, Stats
from texelrt.backends.buffers import fixed_grid, is_small
from texelrt.backends.memory import Arena, BufferArray
from texelrt.backends.pace import Pace
from texelrt.backends.phases import Phase, Phases
from texelrt.backends.placing import Arenas, Placing
from texelrt.backends.status import StatusWords
from texelrt.backends.vulkan.api import NULL, Structs, check, create, ffi, lib, vk
from texelrt.backends.vulkan.gpu import COMPUTE, Buffer, Copy, Queue
from texelrt.backends.vulkan.images import Image, ImageMemory, Images
from texelrt.backends.vulkan.pipelines import DescriptorSets, Pipeline, Range
from texelrt.errors import DeviceError
from texelrt.plan import memory
from texelrt.plan.flat import FlatPlan, Slot
from texelrt.plan.memory import ALIGNMENT
from texelrt.primitives.types import Array, DType

_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_HOST = {np.ndarray}
_WARM_UP_SECONDS = 0.03
_MOST_PIECES = 32  # for each loop, and for each run of steps between
_SETTLED = 16  # runs in a row with the same grids, which then are worth recording


class Resources:
    """What all of a session's plans share, since only one runs at a time."""

    def __init__(
        self, queue: Queue, stats: Stats, arenas: Arenas[Buffer], images: Arena[ImageMemory]
    ) -> None:
        self.queue, self.stats, self.arenas, self.images = queue, stats, arenas, images

    @property
    def generation(self) -> int:
        return self.arenas.generation + self.images.generation

    def free(self) -> None:
        self.arenas.free()
        self.images.free()
        self.queue.close()


class _Recording:
    """The commands for one choice of buffers."""

    def __init__(self, queue: Queue, pipelines: list[Pipeline]) -> None:
        self.sets = DescriptorSets(queue.gpu, pipelines)
        # Literal grids save up to a microsecond in each dispatch.
        self.any_shape, self.one_shape = queue.allocate(), queue.allocate()
        self.grids = b""  # of that one shape
        self.streak = b"", 0  # the grids of the last runs, and how many those were
        self.phases: list[Phase] = []
        # Of loops or phases: commands by their first step, their number of turns and their grids.
        self.pieces: dict[tuple[int, int, bytes], Any] = {}

    def drop_pieces(self, queue: Queue) -> None:
        while self.pieces:
            queue.release([self.pieces.popitem()[1]])


class _Repeat(NamedTuple):
    """All that a short run needs, from host to host, if it is like the last one.

    Working this out again would add a tenth to a small model's time.
    """

    request: tuple[Sequence[int], Sequence[bool], int]  # symbols, what stays, and the generation
    inputs: list[Array]
    commands: list[Any]
    outputs: list[tuple[Array, DType]]
    moved: int


class Replay:
    """An exception may come between any two lines. So `_symbols`, `_generation`, `_route`,
    `_copies` and `_repeat` are made invalid before what they stand for changes, and valid only when
    that is complete."""

    def __init__(
        self,
        plan: FlatPlan,
        pipelines: list[Pipeline],
        weights: dict[Slot, Range],
        shared: Resources,
    ) -> None:
        self._plan, self._pipelines, self._shared = plan, pipelines, shared
        self._queue, self._gpu = shared.queue, shared.queue.gpu
        alive_with, capabilities = memory.alive_with(plan), self._gpu.physical.capabilities
        self._images = Images(self._gpu, plan, alive_with)
        alive_with = {t: c for t, c in alive_with.items() if t not in self._images.alive_with}
        self._placing = Placing(
            plan, alive_with, weights, shared.arenas, capabilities.binding_bytes
        )
        self._parameters = self._placing.parameters
        self._pace, self._phases = Pace(plan, capabilities), Phases(plan)
        self._grids = [fixed_grid(plan, step) for step in plan.steps]
        self._symbols: Sequence[int] | None = None
        self._generation = -1
        self._route: tuple[Spots, Sequence[bool]] | None = None
        self._copies: list[list[Copy] | None] = [None, None]  # that `_transfers` hold
        self._status = StatusWords(plan, self._gpu.physical.limits.minStorageBufferOffsetAlignment)
        self._buffers: dict[Literal["parameters", "status"], Buffer] = {}
        self._part, *self._transfers = (self._queue.allocate() for _ in range(3))
        self._bindings: Bindings[_Recording] = Bindings(len(plan.steps))
        self._recordings: list[_Recording] = []
        self._repeat: _Repeat | None = None

    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        self._queue.settle()
        repeat, request = self._repeat, (symbols, resident, self._shared.generation)
        if not (repeat and repeat.request == request and _HOST.issuperset(map(type, feeds))):
            return self._run_afresh(symbols, feeds, resident)
        for into, feed in zip(repeat.inputs, feeds, strict=True):
            into[...] = feed
        self._before(repeat.moved)
        self._queue.run(repeat.commands)
        self._after()
        return [view.astype(dtype) for view, dtype in repeat.outputs]

    def _run_afresh(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        placing, self._repeat = self._placing, None
        again = symbols == self._symbols
        if not again:
            self._resize(symbols)
        kept = placing.keep(resident, self._bindings.least)
        route = self._bindings.spots(feeds, kept), resident
        if route != self._route or self._generation != self._shared.generation:
            self._reroute(route, [*feeds, *kept])
        is_settled = self._follow_grids()
        commands = self._commands(feeds, kept)
        if again and is_settled and True not in resident and not self._pace.is_long:
            self._repeat = self._as_repeat((symbols, resident, self._generation), feeds, commands)
        self._before(placing.moved())
        submit = self._run_in_parts if self._pace.is_long else self._run_whole
        submit(commands, feeds)
        self._after()
        return [array or placing.result(at) for at, array in enumerate(kept)]

    def _follow_grids(self) -> bool:
        """Makes those that keep coming the literal ones. Whether nothing is left to gain so."""
        recording, grids = self._recording, self._placing.numbers.grids
        if grids == recording.grids or self._pace.order.loops:
            recording.streak = grids, 0
            return True
        count = 1 + recording.streak[1] * (recording.streak[0] == grids)
        recording.streak = grids, count
        if count >= _SETTLED:
            self._record_one_shape()
            self._shared.stats.recordings += 1
        return count >= _SETTLED

    def _record_one_shape(self) -> None:
        recording = self._recording
        recording.grids = b""
        recording.drop_pieces(self._queue)
        self._record(recording.one_shape, literal=True)
        recording.grids = self._placing.numbers.grids

    def _as_repeat(
        self,
        request: tuple[Sequence[int], Sequence[bool], int],
        feeds: Sequence[Data],
        commands: list[Any],
    ) -> _Repeat | None:
        placing = self._placing
        small = [feed for feed in feeds if isinstance(feed, np.ndarray) and is_small(feed)]
        if len(small) < len(feeds) or self._phases.are_worthwhile(feeds, self._placing.copied):
            return None
        outputs = [(placing.read_back(at), x.dtype) for at, x in enumerate(self._plan.outputs)]
        if not all(is_small(view) for view, _ in outputs):
            return None
        inputs = [placing.staged(at, feed) for at, feed in enumerate(small)]
        return _Repeat(request, inputs, commands, outputs, placing.moved())

    def _before(self, moved: int) -> None:
        if self._status.clear:
            self._words[:] = self._status.clear
            if self._incoherent:
                self._buffers["status"].publish()
        self._shared.stats.bytes_moved += moved

    def _after(self) -> None:
        self._shared.stats.dispatches += len(self._pace.order.steps)
        for buffer, size in self._incoherent:
            buffer.fetch(size)
        if self._status.clear:
            self._status.check(self._words)

    def _commands(
        self, feeds: Sequence[Data], kept: Sequence[BufferArray[Buffer] | None]
    ) -> list[Any]:
        recording, copies = self._recording, self._placing.copies(feeds, kept)
        literal = recording.grids == self._placing.numbers.grids
        if self._pace.order.loops:
            self._main = self._pieces()
        else:
            self._main = [recording.one_shape if literal else recording.any_shape]
        # A download's barriers also bring the status words to the host, even if it copies nothing.
        needed = bool(copies[0]), bool(copies[1] or self._status.clear)
        for at, wanted in enumerate(copies):
            if needed[at] and wanted != self._copies[at]:
                self._copies[at] = None
                self._queue.record_copies(self._transfers[at], wanted)
                self._copies[at] = wanted
        upload, download = self._transfers
        return [upload] * needed[0] + self._main + [download] * needed[1]

    def _pieces(self) -> list[Any]:
        """A loop's turns go in powers of two, so that a new length seldom records anything."""
        recording, spans, commands = self._recording, self._pace.order.spans, []
        if len(recording.pieces) > _MOST_PIECES * len(spans):
            recording.drop_pieces(self._queue)
        had, numbers = len(recording.pieces), self._placing.numbers.parameters
        for steps, turns in spans:
            literal = self._plan.steps[steps.start].turns is not None
            places = [self._parameters.grids[at] // 4 + n for at in steps for n in (0, 1)]
            grids = numbers[places].tobytes() if literal else b""
            for times in (1 << bit for bit in range(turns.bit_length()) if turns >> bit & 1):
                if (key := (steps.start, times, grids)) not in recording.pieces:
                    piece = self._queue.allocate()
                    self._record(piece, part=list(steps) * times, literal=literal)
                    recording.pieces[key] = piece
                commands.append(recording.pieces[key])
        self._shared.stats.recordings += 0 < had < len(recording.pieces)
        return commands

    def _run_whole(self, commands: Sequence[Any], feeds: Sequence[Data]) -> None:
        """Where shaders read what the host writes, they start before it has written it all."""
        overlaps = self._gpu.maps_device_memory and not self._pace.order.loops
        if not (overlaps and self._phases.are_worthwhile(feeds, self._placing.copied)):
            self._placing.stage(feeds)
            self._queue.run(commands)
            return
        phases = self._recording.phases = self._recording.phases or self._phases.cut(feeds)
        at, submits = commands.index(self._main[0]), [[self._phase(x.steps)] for x in phases]
        submits[0][:0] = commands[:at]

        def earlier() -> Iterator[list[Any]]:
            for phase, submit in zip(phases, submits, strict=True):
                self._placing.stage(feeds, phase.inputs)
                if phase is not phases[-1]:
                    yield submit

        self._queue.run([*submits[-1], *commands[at + 1 :]], earlier())

    def _phase(self, steps: range) -> Any:
        pieces, literal = self._recording.pieces, self._main[0] is self._recording.one_shape
        if (key := (steps.start, 1, bytes([literal]))) not in pieces:
            piece = self._queue.allocate()
            self._record(piece, part=steps, literal=literal)
            pieces[key] = piece
        return pieces[key]

    def _run_in_parts(self, commands: Sequence[Any], feeds: Sequence[Data]) -> None:
        """Parts are recorded as they go, which costs little beside so much work."""
        steps, at = self._pace.order.steps, commands.index(self._main[0])
        for part in self._pace.parts():
            if len(part) == len(steps):
                self._run_whole(commands, feeds)
                continue
            if part.start == 0:
                self._placing.stage(feeds)
            self._record(self._part, part=steps[part.start : part.stop])
            before = commands[:at] if part.start == 0 else []
            after = commands[at + len(self._main) :] if part.stop == len(steps) else []
            self._queue.run([*before, self._part, *after])

    def _resize(self, symbols: Sequence[int]) -> None:
        self._symbols = None
        generation, self._generation = self._generation, -1
        fits = self._placing.resize(symbols) & (not self._images.grow(symbols))
        self._generation = generation if fits else -1
        self._allocate()
        parameters = self._placing.numbers.parameters
        self._buffers["parameters"].bytes[: parameters.nbytes] = parameters.view(np.uint8)
        self._pace.resize(symbols)
        self._symbols = symbols

    def _allocate(self) -> None:
        stats = self._shared.stats
        if not self._buffers:
            size = self._parameters.bytes + ALIGNMENT
            self._buffers["parameters"] = Buffer(self._gpu, size, "direct", stats)
        if size := len(self._status.clear):
            if "status" not in self._buffers:
                self._buffers["status"] = Buffer(self._gpu, size, "readback", stats)
            self._words = self._buffers["status"].bytes.data

    def _reroute(self, route: tuple[Spots, Sequence[bool]], arrays: Sequence[Data | None]) -> None:
        self._route = None
        generation, self._generation = self._generation, -1
        if not self._placing.route(route[0], arrays) or generation != self._shared.generation:
            self._arrange()
        self._generation = self._shared.generation
        if found := self._bindings.find(route[0]):
            self._recording = found
        else:
            self._record_for(route[0])
        self._route = route

    def _arrange(self) -> None:
        self._bindings.clear()
        block = self._gpu.physical.block_bytes
        try:
            self._placing.arrange(block, block)
            places = self._placing.working | self._images.arrange(self._shared.images)
        except DeviceError:
            self._symbols = None
            self._placing.forget()
            self._images.destroy()
            self._images = Images(self._gpu, self._plan, self._images.alive_with)
            raise
        self._waits = memory.barriers(self._plan, places)
        self._incoherent = self._to_fetch()

    def _to_fetch(self) -> list[tuple[Buffer, int]]:
        """What a run writes for the host to memory that is not coherent: a buffer, and how much."""
        sizes = memory.block_sizes(self._placing.outputs.values())
        written = zip(self._shared.arenas.readback.blocks, sizes, strict=False)
        status = [(words, words.size)] if (words := self._buffers.get("status")) else []
        return [pair for pair in (*written, *status) if not pair[0].coherent]

    def _record_for(self, spots: Spots) -> None:
        ranges, used = self._placing.bound(spots, self._gpu), self._bindings.make_room()
        if len(used) == len(self._recordings):
            self._recordings.append(_Recording(self._queue, self._pipelines))
        recording = self._recording = next(x for x in self._recordings if x not in used)
        recording.sets.write([self._bound(at, ranges) for at in range(len(self._pipelines))])
        recording.drop_pieces(self._queue)
        recording.phases = []
        if not self._pace.order.loops:
            self._record_one_shape()
            if not all(self._grids):
                self._record(recording.any_shape)
        self._shared.stats.recordings += 1
        self._bindings.add(spots, recording)

    def _bound(self, at: int, ranges: dict[Slot, Range]) -> list[Range | Image]:
        step = self._plan.steps[at]
        size = memory.aligned(4 * len(step.uniforms) or 4)
        uniforms: list[Range | Image] = [
            (self._buffers["parameters"], self._parameters.uniforms[at], size)
        ]
        return uniforms + [
            (self._images.made.get(tensor) or ranges[tensor])
            if tensor
            else (self._buffers["status"], *self._status.place(at))
            for tensor in step.bound
        ]

    def _record(
        self,
        commands: Any,
        timestamps: Any = None,
        part: Sequence[int] | None = None,
        literal: bool = False,
    ) -> None:
        queue, waits, sets = self._queue, self._waits, self._recording.sets.sets
        numbers = self._placing.numbers.parameters.tolist()
        queue.begin(commands)
        queue.barrier(commands, (COMPUTE,), (COMPUTE,))
        if timestamps:
            lib.vkCmdResetQueryPool(commands, timestamps, 0, len(waits) + 1)
            lib.vkCmdWriteTimestamp(
                commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, 0
            )
        for at in part or range(len(waits)):
            pipeline, offset = self._pipelines[at], self._parameters.grids[at]
            if waits[at] or timestamps:
                queue.barrier(commands, (COMPUTE,), (COMPUTE,))
            self._images.take_over(commands, self._plan.steps[at])
            lib.vkCmdBindPipeline(commands, _BIND_POINT, pipeline.handle)
            lib.vkCmdBindDescriptorSets(
                commands, _BIND_POINT, pipeline.layout, 0, 1, sets + at, 0, NULL
            )
            if grid := numbers[offset // 4 : offset // 4 + 2] if literal else self._grids[at]:
                lib.vkCmdDispatch(commands, *grid, 1)
            else:
                lib.vkCmdDispatchIndirect(commands, self._buffers["parameters"].handle, offset)
            if timestamps:
                lib.vkCmdWriteTimestamp(
                    commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, at + 1
                )
        queue.end(commands)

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
        self._repeat = None
        self._queue.release([self._part, *self._transfers])
        while self._recordings:
            recording = self._recordings.pop()
            self._queue.release([recording.any_shape, recording.one_shape])
            recording.drop_pieces(self._queue)
            recording.sets.destroy()
        self._images.destroy()
        for buffer in self._buffers.values():
            buffer.free()
