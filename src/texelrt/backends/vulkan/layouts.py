"""Asks a driver how it lays out its matrices."""

from __future__ import annotations

from contextlib import ExitStack

from texelrt.backends.base import Stats
from texelrt.backends.vulkan.api import NULL, lib, vk
from texelrt.backends.vulkan.gpu import COMPUTE, HOST, Buffer, Gpu, Queue
from texelrt.backends.vulkan.pipelines import Compiler, DescriptorSets
from texelrt.kernels import quads
from texelrt.kernels.kernel import Quads

_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE


def quads_of(gpu: Gpu, compiler: Compiler) -> Quads | None:
    shader = quads.probe()
    with ExitStack() as stack:
        pipeline = compiler.restore(shader) or compiler.compile(shader)
        stack.callback(pipeline.destroy, gpu)
        stack.callback((out := Buffer(gpu, quads.PROBE_BYTES, "readback", Stats())).free)
        stack.callback((sets := DescriptorSets(gpu, [pipeline])).destroy)
        stack.callback((queue := Queue(gpu, Stats())).close)
        sets.write([[(out, 0, out.size)] * 2])  # the first is for uniforms, of which it has none
        queue.begin(commands := queue.allocate())
        lib.vkCmdBindPipeline(commands, _BIND_POINT, pipeline.handle)
        lib.vkCmdBindDescriptorSets(
            commands, _BIND_POINT, pipeline.layout, 0, 1, sets.sets, 0, NULL
        )
        lib.vkCmdDispatch(commands, 1, 1, 1)
        queue.barrier(commands, (COMPUTE,), (HOST,))
        queue.end(commands)
        queue.run([commands])
        out.fetch(out.size)
        return quads.from_probe(out.bytes)
