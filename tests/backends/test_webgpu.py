import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import (
    assert_close,
    check,
    expected,
    floats,
    model_of,
    open_session,
    relative_error,
)

import texelrt
from texelrt.backends import pace
from texelrt.backends.base import Stats
from texelrt.backends.vulkan.physical import physical_devices
from texelrt.backends.webgpu import gpu as gpus
from texelrt.backends.webgpu.adapters import Adapter, adapters
from texelrt.backends.webgpu.api import lib
from texelrt.backends.webgpu.pipelines import bind_group, compile_pipeline
from texelrt.plan import work
from texelrt.shader.builder import Builder

node = helper.make_node


def layer():
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["y"])]
    constants = {"w": floats(8, 96)}
    return model_of(nodes, {"x": floats(3, 8)}, constants=constants, shapes={"x": ["n", 8]})


def use_adapter(monkeypatch, subgroup=0, **limits):
    """Opens the first adapter again with these limits, which wgpu then enforces."""
    adapter = Adapter(adapters()[0].handle, 0)
    adapter.subgroup = subgroup
    for name, value in limits.items():
        setattr(adapter.limits, name, value)
    monkeypatch.setitem(gpus._opened, 0, gpus.Gpu(adapter))


def run_shader(b, words):
    """Runs one workgroup, whose only binding starts as `words`, and gives what it leaves there."""
    gpu = gpus.open_gpu(0)
    pipeline = compile_pipeline(gpu, b.finish("test", 0))
    sizes, data = (gpus.Buffer(gpu, 256, kind, Stats()) for kind in ("uniform", "device"))
    group = bind_group(gpu, pipeline, [(sizes, 0, 256), (data, 0, 256)])

    def record(encoder):
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, gpus.NULL)
        lib.wgpuComputePassEncoderSetPipeline(compute, pipeline.handle)
        lib.wgpuComputePassEncoderSetBindGroup(compute, 0, group, 0, gpus.NULL)
        lib.wgpuComputePassEncoderDispatchWorkgroups(compute, 1, 1, 1)
        lib.wgpuComputePassEncoderEnd(compute)
        lib.wgpuComputePassEncoderRelease(compute)

    gpu.write(data, words)
    gpu.run([gpu.encode(record)], [])
    return data.read(0, words.nbytes).view(words.dtype)


def test_one_binding_takes_accesses_of_every_width():
    b = Builder(1)
    memory = b.buffer(writable=True)
    four, two, one = (b.load(memory, b.value(at), n) for at, n in ((0, 4), (2, 2), (6, 1)))
    b.store(memory, b.value(0), one)
    b.store(memory, b.value(1), two)
    b.store(memory, b.value(1), four)
    assert run_shader(b, np.arange(8, dtype=np.uint32)).tolist() == [6, 1, 4, 5, 0, 1, 2, 3]


def test_constants_that_wgsl_would_refuse_compile():
    b = Builder(1)
    memory, zero, huge = b.buffer(writable=True), b.const(0, "f32"), b.const(3e38, "f32")
    word = b.load(memory, b.value(0))
    values = [b.const(x, "f32") for x in (-np.inf, np.nan, np.finfo("f").max)]
    values += [b.const(-(2**31), "i32"), word << 33]
    # WGSL leaves these values open, but they must not stop the rest.
    values += [huge * huge, zero / zero, b.apply("log", zero), word / 0, word % 0, huge.cast("i32")]
    for at, value in enumerate(values):
        b.store(memory, b.value(at), value.bitcast("u32"))
    got = run_shader(b, np.full(len(values), 5, np.uint32))
    assert got[:5].tolist() == [0xFF800000, 0x7FC00000, 0x7F7FFFFF, 2**31, 10]


def test_a_warm_run_is_one_submit_and_sees_its_own_inputs():
    model = layer()
    with open_session(model, backend="webgpu") as session:
        for seed, rows in enumerate([5, 5, 5, 5, 3, 3, 3, 5]):
            feeds = {"x": floats(rows, 8, seed=seed)}
            assert_close(session.run(None, feeds)[0], expected(model, feeds)[0])
            if seed == 0:
                first = session.stats
        last = session.stats
    assert last.submits - first.submits == 7
    assert (last.recordings, last.allocations) == (first.recordings, first.allocations)
    assert session.stats.device_bytes == 0


def test_a_long_run_starts_before_it_is_all_encoded(monkeypatch):
    nodes = [node("MatMul", [f"x{at}", "w"], [f"x{at + 1}"]) for at in range(12)]
    w = floats(32, 32) / 6
    model = model_of(nodes, {"x0": floats(32, 32)}, ["x12"], constants={"w": w})
    monkeypatch.setattr(work, "dispatch_budget", lambda capabilities: 200_000)
    monkeypatch.setattr(pace, "SUBMIT_SECONDS", 1000)
    with open_session(model, backend="webgpu") as session:
        counts = []
        for seed in range(20):
            x, before = floats(32, 32, seed=seed), session.stats.submits
            want = x @ np.linalg.matrix_power(w.astype(np.float64), 12)
            assert relative_error(session.run(None, {"x0": x})[0], want) < 1e-5
            counts.append(session.stats.submits - before)
    assert (counts[1], counts[-1]) == (2, 1)


def test_commands_made_ahead_are_dropped_when_another_plan_moves_the_memory():
    nodes = [node("Relu", ["x"], ["y"]), node("Concat", ["x"] * 3, ["z"], axis=0)]
    x = floats(200)
    with open_session(model_of(nodes, {"x": x}, ("y", "z")), backend="webgpu") as session:
        for names in (["y"], ["y"], ["y"], ["z"], ["y"]):
            want = np.maximum(x, 0) if names == ["y"] else np.tile(x, 3)
            assert_close(session.run(names, {"x": x})[0], want)


def test_arrays_stay_on_the_device_and_outlive_the_session():
    x = floats(5)
    model = model_of([node("Add", ["x", "x"], ["y"])], {"x": x})
    with open_session(model, backend="webgpu") as session:
        value = x
        for _ in range(3):
            session.run(None, {"x": x})
            (value,) = session.run(None, {"x": value}, on_device=True)
    assert value.device.backend == "webgpu"
    assert_close(value.numpy(), x * 8)


def test_a_failed_check_is_reported_once():
    good, bad, table = {"i": np.array([1, 2])}, {"i": np.array([1, 9])}, floats(4)
    model = model_of([node("Gather", ["t", "i"], ["y"])], good, constants={"t": table})
    for _ in range(2):  # the first session closes with a write still queued
        with open_session(model, backend="webgpu") as session:
            for _ in range(2):
                assert_close(session.run(None, good)[0], table[1:3])
                with pytest.raises(texelrt.TexelError, match="out of range"):
                    session.run(None, bad)


def test_profile_times_every_dispatch():
    with open_session(layer(), backend="webgpu") as session:
        kernels = session.profile({"x": floats(3, 8)}).kernels
    assert [kernel.key.split("_")[0] for kernel in kernels] == ["matmul", "softmax"]
    assert all(0 < kernel.seconds < 60 for kernel in kernels)


def test_sessions_share_the_device_between_threads():
    def work(seed):
        x = floats(50, seed=seed)
        model = model_of([node("Add", ["x", "x"], ["y"])], {"x": x})
        with open_session(model, backend="webgpu") as session:
            for step in range(20):
                assert_close(session.run(None, {"x": x + step})[0], 2 * (x + step))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_half_precision_needs_no_feature():
    model, feeds = layer(), {"x": floats(3, 8)}
    with open_session(model, backend="webgpu", precision="f16") as session:
        assert 1e-6 < relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < 1e-2


def test_webgpus_default_limits_are_enough(monkeypatch):
    use_adapter(
        monkeypatch,
        maxStorageBuffersPerShaderStage=8,
        maxStorageBufferBindingSize=2**27,
        maxBufferSize=2**28,
        maxComputeWorkgroupStorageSize=16384,
        maxComputeInvocationsPerWorkgroup=256,
        maxComputeWorkgroupSizeX=256,
        minStorageBufferOffsetAlignment=256,
        minUniformBufferOffsetAlignment=256,
    )
    feeds = {f"x{at}": floats(16, 64, seed=at) for at in range(12)}
    nodes = [node("Concat", list(feeds), ["x"], axis=0), node("MatMul", ["x", "w"], ["y"])]
    check(model_of(nodes, feeds, constants={"w": floats(64, 128) / 8}), feeds, backend="webgpu")


def test_rows_reduce_through_subgroups(monkeypatch, capsys):
    """wgpu does not tell a software driver's size of subgroup, but Vulkan does."""
    size = adapters()[0].subgroup or physical_devices()[0].capabilities.subgroup
    if not size:
        pytest.skip("this driver's subgroups have no certain size")
    use_adapter(monkeypatch, size)
    check(layer(), {"x": floats(3, 8)}, backend="webgpu", print_shader="softmax")
    assert "subgroupShuffleXor" in capsys.readouterr().out


def test_a_refused_allocation_is_an_error_and_not_an_abort():
    with pytest.raises(texelrt.TexelError, match="allocating"):
        gpus.Buffer(gpus.open_gpu(0), 2**50, "device", Stats())


def test_a_missing_extra_names_its_install_command():
    code = "import sys; sys.modules['wgpu'] = None; sys.path[:0] = sys.argv[1:]\n"
    code += "from texelrt.backends import survey; print(survey()['webgpu'])"
    done = subprocess.run([sys.executable, "-c", code, *sys.path], capture_output=True, text=True)
    assert "pip install wgpu~=0.33.0" in done.stdout


def test_every_command_buffer_is_submitted(monkeypatch):
    """wgpu leaks the rest. Streaks end with a shape, a failed run, a kept output and `close`."""
    waiting, encode, run = [], gpus.Gpu.encode, gpus.Gpu.run

    def encoded(*arguments):
        waiting.append(encode(*arguments))
        return waiting[-1]

    def noted(commands):
        waiting.remove(commands)
        return commands

    def submitted(device, submits, mapped):
        run(device, map(noted, submits), mapped)

    def streak(at):
        for _ in range(20):
            assert_close(session.run(None, {"at": np.array(at)})[0], table[at])
        assert len(waiting) == 1

    monkeypatch.setattr(gpus.Gpu, "encode", encoded)
    monkeypatch.setattr(gpus.Gpu, "run", submitted)
    table, gather = floats(5, 4), node("Gather", ["table", "at"], ["y"])
    feeds, shapes = {"at": np.array([1, 2])}, {"at": ["n"]}
    model = model_of([gather], feeds, constants={"table": table}, shapes=shapes)
    with open_session(model, backend="webgpu") as session:
        streak([1, 2])
        streak([4, 0, 1] * 99)
        streak([3])
        with pytest.raises(texelrt.InputError, match="out of range"):
            session.run(None, {"at": np.array([5])})
        streak([2])
        assert_close(session.run(None, {"at": np.array([0])}, on_device=True)[0].numpy(), table[:1])
        streak([1])
    assert not waiting
