"""A plan as a list of draws. A new shape rewrites only their uniforms and viewports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from texelrt.backends.base import Data, Stats
from texelrt.backends.buffers import Parameters
from texelrt.backends.faults import TENSOR_LOST, explained
from texelrt.backends.gl import packing
from texelrt.backends.gl.api import ffi
from texelrt.backends.gl.gpu import Gpu
from texelrt.backends.gl.programs import Linked
from texelrt.backends.gl.textures import TEXTURE_2D, GlArray, Grid, Pool, Texture, roomy, smallest
from texelrt.backends.pace import Pace
from texelrt.errors import DeviceError
from texelrt.plan.flat import FlatPlan, Reported, Slot

_ANY_SAMPLES_PASSED, _TIME_ELAPSED, _QUERY_RESULT = 0x8C2F, 0x88BF, 0x8866
_TEXTURE0, _TRIANGLES = 0x84C0, 0x4
_FLUSH_EVERY = 8  # draws, so that the device starts early
_MOST_WASTE = 16  # how many times its need a tensor's room may be, as shapes come and go


@dataclass
class Resources:
    """What all of a session's plans share, since only one runs at a time."""

    gpu: Gpu
    stats: Stats
    pool: Pool
    longest: int
    working: Counter[Texture] = field(default_factory=Counter)  # with how many plans use each

    def drop_unused(self) -> None:
        for texture in [texture for texture, users in self.working.items() if not users]:
            del self.working[texture]
            texture.free()


class _Draw(NamedTuple):
    program: Linked
    target: Slot
    sources: list[Slot]
    uniforms: int  # how many vectors


class Passes:
    def __init__(
        self,
        plan: FlatPlan,
        programs: Sequence[Linked],
        weights: Mapping[Slot, Texture],
        shared: Resources,
        pace: Pace,
    ) -> None:
        self._plan, self._weights, self._shared, self._pace = plan, weights, shared, pace
        self._gpu, steps = shared.gpu, plan.steps
        used = [(t, at) for at, step in enumerate(steps) for t in step.slots]
        self._last_use = {t: at for t, at in used if t.array is None}
        self._last_use |= dict.fromkeys(plan.outputs, len(steps))
        self._parameters = Parameters(plan, list(self._last_use), 2**31 - 1)
        self._evaluate_grids = plan.sizes.function(
            [edge for tensor in self._last_use for edge in tensor.edges]
        )
        self._draws = [
            _Draw(program, step.slots[0], step.slots[1:], -(-len(step.uniforms) // 4))
            for program, step in zip(programs, steps, strict=True)
        ]
        self._checks = [at for at, step in enumerate(steps) if step.errors]
        self._symbols: Sequence[int] | None = None
        self._room: dict[Slot, Grid] = {}
        self._textures: dict[Slot, Texture] = {}

    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        return self._gpu.call(self._run, symbols, feeds, resident)

    def profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        if not self._gpu.has_timers:
            raise DeviceError("this device has no timer queries, so it cannot time its kernels")
        return self._gpu.call(self._profile, symbols, feeds)

    def close(self) -> None:
        self._gpu.post(self._close)

    # The rest runs on the device's thread.

    def _run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        textures, outputs = self._upload(symbols, feeds), self._plan.outputs
        self._shared.pool.spare = max(self._shared.pool.spare, sum(resident))
        kept = {
            tensor: GlArray(self._shared.pool, shape, tensor.dtype, tensor.storage)
            for tensor, shape, stays in zip(outputs, self._shapes, resident, strict=True)
            if stays
        }
        textures |= {tensor: array.texture for tensor, array in kept.items()}
        drawn = self._draw(textures, _ANY_SAMPLES_PASSED, self._checks)
        self._shared.stats.dispatches += len(self._draws)
        self._shared.stats.bytes_moved += self._stored
        if any(drawn):
            raise Reported(dict(zip(self._checks, drawn, strict=True)))
        return [
            kept.get(t)
            or packing.unpack(textures[t].read(self._grids[t]), t.storage, shape, t.dtype)
            for t, shape in zip(outputs, self._shapes, strict=True)
        ]

    def _profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        every = range(len(self._draws))
        runs = [self._draw(self._upload(symbols, feeds), _TIME_ELAPSED, every) for _ in range(3)]
        return [float(nanoseconds) * 1e-9 for nanoseconds in np.median(runs, axis=0)]

    def _upload(self, symbols: Sequence[int], feeds: Sequence[Data]) -> dict[Slot, Texture]:
        """Gives every tensor's texture for this run."""
        if symbols != self._symbols:
            self._resize(symbols)
        textures = {**self._weights, **self._textures}
        for tensor, feed in zip(self._plan.inputs, feeds, strict=True):
            if isinstance(feed, np.ndarray):
                textures[tensor].write(packing.pack(feed, tensor.storage))
                self._shared.stats.bytes_moved += feed.nbytes
            elif isinstance(feed, GlArray) and feed.texture.gpu is self._gpu:
                textures[tensor] = feed.texture
            else:
                raise DeviceError(TENSOR_LOST)
        return textures

    def _draw(
        self, textures: Mapping[Slot, Texture], question: int, asked: Sequence[int]
    ) -> list[int]:
        """Draws every pass, and gives the device's answer to a query about some of them."""
        gl, queries = self._gpu.gl, ffi.new("uint[]", len(asked))
        gl.glGenQueries(len(asked), queries)
        query_of = dict(zip(asked, queries, strict=True))
        for part in self._pace.parts() if self._pace.is_long else [range(len(self._draws))]:
            for at in part:
                self._bind(at, textures)
                if at in query_of:
                    gl.glBeginQuery(question, query_of[at])
                gl.glDrawArrays(_TRIANGLES, 0, 3)
                if at in query_of:
                    gl.glEndQuery(question)
                if at % _FLUSH_EVERY == _FLUSH_EVERY - 1:
                    gl.glFlush()
            self._shared.stats.submits += 1
            if self._pace.is_long:
                gl.glFinish()
        answers = ffi.new("uint[]", len(asked))
        for at, query in enumerate(queries):
            gl.glGetQueryObjectuiv(query, _QUERY_RESULT, answers + at)
        gl.glDeleteQueries(len(asked), queries)
        self._gpu.check("running the model")
        return list(answers)

    def _bind(self, at: int, textures: Mapping[Slot, Texture]) -> None:
        gl, (program, target, sources, uniforms) = self._gpu.gl, self._draws[at]
        textures[target].bind_as_target()
        gl.glViewport(0, 0, *self._grids[target])
        gl.glUseProgram(program.name)
        if uniforms:
            sizes = self._uniforms + self._parameters.uniforms[at] // 4
            gl.glUniform4iv(program.sizes, uniforms, sizes)
        for unit, source in enumerate(sources, _TEXTURE0):
            gl.glActiveTexture(unit)
            gl.glBindTexture(TEXTURE_2D, textures[source].name)

    def _resize(self, symbols: Sequence[int]) -> None:
        self._symbols = None
        numbers, edges = self._parameters.evaluate(symbols), self._evaluate_grids(symbols)
        self._grids: dict[Slot, Grid] = {
            tensor: (edges[2 * at], edges[2 * at + 1]) for at, tensor in enumerate(self._last_use)
        }
        # The last vector may run past the last size.
        self._uniforms = ffi.from_buffer("int[]", np.pad(numbers.parameters, (0, 3)))
        if len(self._textures) < len(self._grids) or not all(
            texture.holds(texture.texel_bytes, self._grids[tensor])
            for tensor, texture in self._textures.items()
        ):
            self._release()
            try:
                self._assign()
            except DeviceError as error:
                placed = sum(texture.bytes for texture in set(self._textures.values()))
                self._release()
                self._room.clear()
                raise explained(
                    error,
                    f"this run needs {max(placed, *numbers.sizes):,} bytes or more "
                    "beside the weights; try smaller inputs",
                ) from None
            finally:
                self._shared.drop_unused()
        self._pace.resize(symbols)
        self._symbols, self._shapes, self._stored = symbols, numbers.shapes, numbers.stored

    def _assign(self) -> None:
        """Gives each tensor the smallest texture that nothing alive is in."""
        shared, plan = self._shared, self._plan
        free = dict.fromkeys(shared.working)
        for at, tensors in enumerate([plan.inputs, *(step.slots for step in plan.steps)], -1):
            working = [tensor for tensor in tensors if tensor in self._last_use]
            for tensor in working:
                if tensor not in self._textures:
                    texel_bytes, room = tensor.storage.texel_bytes, self._grow(tensor)
                    texture = smallest(free, texel_bytes, room)
                    texture = texture or Texture(self._gpu, texel_bytes, room, shared.stats)
                    free.pop(texture, None)
                    self._textures[tensor] = texture
                    shared.working[texture] += 1
            free |= {self._textures[t]: None for t in working if self._last_use[t] == at}

    def _grow(self, tensor: Slot) -> Grid:
        """The first shape gets just what it needs. Later ones get room to spare."""
        need = self._grids[tensor]
        old, spare = self._room.get(tensor, need), roomy(need, self._shared.longest)
        width, height = (o if n <= o else s for n, o, s in zip(need, old, spare, strict=True))
        wasteful = width * height > _MOST_WASTE * max(2**12, need[0] * need[1])
        self._room[tensor] = need if wasteful else (width, height)
        return self._room[tensor]

    def _release(self) -> None:
        self._shared.working.subtract(self._textures.values())
        self._textures = {}

    def _close(self) -> None:
        self._release()
        self._shared.drop_unused()
