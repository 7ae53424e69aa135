"""Poisons a real device's memory before a run, and finds what was written outside the tensors."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from texelrt.backends.buffers import Parameters
from texelrt.backends.gl.passes import Passes as GlPasses
from texelrt.backends.vulkan.replay import Replay
from texelrt.backends.webgpu.passes import Passes as WebGpuPasses
from texelrt.plan import memory

GUARD_BYTES = 1024
_POISON = 0xFF  # NaN as a float of any width


@contextmanager
def guarded(apart):
    """A run that needs no new memory, such as a repeat, finds it all poisoned.

    With `apart`, tensors in buffers share no memory, and a guard follows each. It is inside the
    binding, where no driver would stop a write. A fragment cannot write outside its texture.
    """
    with ExitStack() as stack:
        if apart:
            stack.enter_context(patch.object(memory, "alive_with", _all_alive(memory.alive_with)))
            stack.enter_context(patch.object(Parameters, "grown", _with_guards))
        for kind in (Replay, WebGpuPasses):
            stack.enter_context(patch.object(kind, "run", _on_poisoned_buffers(kind.run, apart)))
        stack.enter_context(patch.object(GlPasses, "_upload", _poisoning(GlPasses._upload)))
        yield


def _all_alive(alive_with):
    def everything(plan):
        tensors = list(alive_with(plan))
        return {tensor: [other for other in tensors if other is not tensor] for tensor in tensors}

    return everything


def _with_guards(parameters, room, numbers):
    return [max(old, new + GUARD_BYTES) for old, new in zip(room, numbers.sizes, strict=True)]


def _on_poisoned_buffers(run, apart):
    def poisoned(executable, *arguments):
        shared, generation = executable._shared, executable._shared.generation
        for block in shared.arenas.working.blocks + shared.arenas.inputs.blocks:
            _poison(shared, block)
        results = run(executable, *arguments)
        if apart and shared.generation == generation:
            _check_guards(executable)
        return results

    return poisoned


def _poison(shared, block):
    staging = type(block)(block.gpu, block.size, "staging", shared.stats)
    staging.bytes[:] = _POISON
    getattr(shared, "queue", block.gpu).copy([(staging, 0, block, 0, block.size)])
    staging.free()


def _check_guards(executable):
    placing = executable._placing
    for tensor in placing.parameters.size_of.keys() & placing.ranges.keys():
        size = placing.numbers.sizes[placing.parameters.size_of[tensor]]
        block, offset, room = placing.ranges[tensor]
        if room > size:
            guard = block.read(offset + size, room - size)
            assert (guard == _POISON).all(), f"a write past the end of {tensor}"


def _poisoning(upload):
    def poisoned(passes, *arguments):
        upload(passes, *arguments)
        for texture in passes._shared.working:
            width, height = texture.size
            texture.write(np.full((height, width * texture.texel_bytes), _POISON, np.uint8))
        return upload(passes, *arguments)

    return poisoned
