"""Vulkan's rules for memory."""

import numpy as np
import pytest
from robustness.test_faults import Failing
from support.gpu_tools import assert_close, floats, open_session
from support.graph_tools import parse

import texelrt
from texelrt.backends.vulkan import blocks
from texelrt.backends.vulkan import gpu as gpus

LOOKUP = parse("g (int64[n] at) => (float[n, 8] y) { y = Gather (t, at) }", t=floats(16, 8))


def test_5000_tensors_share_a_few_allocations_and_give_them_back(monkeypatch):
    freed, lib = [], blocks.lib

    def free(*arguments):
        freed.append(arguments)
        lib.vkFreeMemory(*arguments)

    monkeypatch.setattr(blocks, "lib", Failing(lib, "vkFreeMemory", free))
    with open_session(LOOKUP) as session:
        places = np.random.default_rng(0).integers(0, 16, (5000, 5))
        kept = [session.run(None, {"at": at}, on_device=True)[0] for at in places]
        assert session.stats.allocations < 20
        for at in range(0, 5000, 97):
            assert_close(kept[at].numpy(), floats(16, 8)[places[at]])
    del kept
    assert len(freed) >= session.stats.allocations - 2  # other tests' buffers may be in those


def test_read_back_prefers_cached_memory_to_coherent(monkeypatch):
    gpu, memory = gpus.open_gpu(0), gpus.ffi.new("VkPhysicalDeviceMemoryProperties*")
    memory.memoryTypeCount = 3
    for at, flags in enumerate([gpus._LOCAL, gpus._MAPPED, gpus._VISIBLE | gpus._CACHED]):
        memory.memoryTypes[at].propertyFlags = flags
    monkeypatch.setattr(gpu, "_memory", memory)
    assert (gpu.memory_type("readback", ~0), gpu.memory_type("staging", ~0)) == (2, 1)
    assert (gpu.is_coherent(1), gpu.is_coherent(2)) == (True, False)


def test_memory_that_is_not_coherent_is_fetched_and_published(monkeypatch):
    """The host sees a copy of each read-back buffer, which only those two calls bring in step."""
    create, real = gpus.Buffer.__init__, {}

    def cached(buffer, gpu, size, purpose, stats):
        create(buffer, gpu, size, purpose, stats)
        if purpose == "readback":
            real[buffer], buffer.coherent = buffer.bytes, False
            buffer.bytes = np.full(size, 0xFF, np.uint8)

    def synchronize(buffer, function, size):
        call(buffer, function, size)
        if buffer in real:
            host, device = buffer.bytes[:size], real[buffer][:size]
            np.copyto(*((device, host) if "Flush" in function else (host, device)))

    call = gpus.Buffer._synchronize
    monkeypatch.setattr(gpus.Buffer, "__init__", cached)
    monkeypatch.setattr(gpus.Buffer, "_synchronize", synchronize)
    with open_session(LOOKUP) as session:
        for at in ([1, 2], [3] * 200, [4]):
            with pytest.raises(texelrt.InputError, match="out of range"):
                session.run(None, {"at": np.array(at) + 16})
            for on_device in (False, True):
                (y,) = session.run(None, {"at": np.array(at)}, on_device=on_device)
                assert_close(np.asarray(y), floats(16, 8)[at])
