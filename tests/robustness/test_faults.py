"""Running out of memory, a lost device, Ctrl-C, exit, threads and close."""

import gc
import os
import pickle
import random
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from support.gpu_tools import CONFIGS, assert_close, floats, model_of, open_session

import texelrt
from texelrt import functional
from texelrt.backends import pace
from texelrt.plan import work

BACKENDS = sorted({options["backend"] for options in CONFIGS.values()})
BUFFERS = ["vulkan", "webgpu"]
WEIGHTS = floats(64)


def centring(weights=WEIGHTS):
    nodes = [
        make_node("ReduceMean", ["x", "axes"], ["mean"]),
        make_node("Sub", ["x", "mean"], ["centred"]),
        make_node("Mul", ["centred", "w"], ["y"]),
    ]
    constants, shapes = {"w": weights, "axes": np.array([0])}, {"x": ["n", len(weights)]}
    return model_of(nodes, {"x": floats(1, 1)}, ["mean", "y"], constants, shapes=shapes)


def works(session, rows=3, seed=0):
    x = floats(rows, 64, seed=seed)
    assert_close(session.run(None, {"x": x})[1], (x - x.mean(axis=0)) * WEIGHTS, atol=1e-4)


class Failing:
    """A driver's library, with one function replaced."""

    def __init__(self, lib, name, function):
        self._lib = lib
        setattr(self, name, function)

    def __getattr__(self, name):
        return getattr(self._lib, name)


def ration(monkeypatch, backend, most):
    """The driver itself fails any allocation of more than `most` bytes."""
    if backend == "vulkan":
        from texelrt.backends.vulkan import api as module

        def allocate(device, info, *rest):
            return -2 if info.allocationSize > most else lib.vkAllocateMemory(device, info, *rest)

        name = "vkAllocateMemory"
    else:
        from texelrt.backends.webgpu import gpu as module

        def allocate(device, descriptor):
            descriptor.size = 2**60 if descriptor.size > most else descriptor.size
            return lib.wgpuDeviceCreateBuffer(device, descriptor)

        name = "wgpuDeviceCreateBuffer"
    lib = module.lib
    monkeypatch.setattr(module, "lib", Failing(lib, name, allocate))


@pytest.mark.parametrize("backend", BUFFERS)
def test_a_run_that_needs_too_much_memory(monkeypatch, backend):
    with open_session(centring(), backend=backend) as session:
        works(session, 2000)
        held = session.stats.device_bytes
        ration(monkeypatch, backend, 2**20)
        with pytest.raises(texelrt.DeviceError, match=r"this run needs [\d,]{9,} bytes"):
            works(session, 9000)
        assert session.stats.device_bytes < held
        works(session, 2000)


@pytest.mark.parametrize("backend", BUFFERS)
def test_weights_that_need_too_much_memory(monkeypatch, backend):
    with open_session(centring(floats(2**19)), backend=backend) as session:
        ration(monkeypatch, backend, 2**20)
        with pytest.raises(texelrt.DeviceError, match="the weights need 2,097,152 bytes"):
            session.run(None, {"x": floats(2, 2**19)})
        assert session.stats.device_bytes == 0
        monkeypatch.undo()
        session.run(None, {"x": floats(2, 2**19)})


def test_a_lost_device(monkeypatch):
    from texelrt.backends.vulkan import gpu

    def wait(*args):
        lib.vkWaitForFences(*args)
        return -4

    lib = gpu.lib
    with open_session(centring()) as old:
        kept = old.run(["y"], {"x": floats(3, 64)}, on_device=True)[0]
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "lib", Failing(lib, "vkWaitForFences", wait))
            with pytest.raises(texelrt.DeviceError, match="lost; open a new session"):
                works(old)
        with pytest.raises(texelrt.DeviceError, match="lost; open a new session"):
            works(old)
    with open_session(centring()) as new:
        works(new)
        with pytest.raises(texelrt.DeviceError, match="lost"):
            new.run(None, {"x": kept})
        works(new)


@pytest.mark.parametrize("runs", [1, 20])  # after many, the next run's commands are ready
def test_a_lost_webgpu_device(runs):
    from texelrt.backends.webgpu.gpu import lib, open_gpu

    with open_session(centring(), backend="webgpu") as old:
        kept = old.run(["y"], {"x": floats(3, 64)}, on_device=True)[0]
        for _ in range(runs):
            works(old)
        lib.wgpuDeviceDestroy(open_gpu(old.device.index).handle)
        for rows in (3, 900, 1, 3):
            with pytest.raises(texelrt.DeviceError, match=r"^the device was lost; open a new"):
                works(old, rows)
    with open_session(centring(), backend="webgpu") as new:
        works(new)
        for use in (kept.numpy, lambda: new.run(None, {"x": kept})):
            with pytest.raises(texelrt.DeviceError, match="lost"):
                use()
        works(new)


def lose(backend, index):
    if backend == "vulkan":
        from texelrt.backends.vulkan.gpu import open_gpu

        open_gpu(index).lost = True
    elif backend == "webgpu":
        from texelrt.backends.webgpu.gpu import lib, open_gpu

        lib.wgpuDeviceDestroy(open_gpu(index).handle)
    else:
        from texelrt.backends.gl.gpu import gpus

        gpus()[index].was_reset = lambda: True


@pytest.mark.parametrize("backend", BACKENDS)
def test_op_calls_open_a_lost_device_afresh(backend):
    x = floats(300)
    with functional.using(backend, strict=True):
        functional.release()
        lose(backend, functional.neg(x).device.index)
        with pytest.raises(texelrt.DeviceError, match="lost"):
            functional.neg(x)
        assert_close(functional.neg(x).numpy(), -x)
    functional.release()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_session_works_after_ctrl_c_at_any_moment(backend):
    rng, x = random.Random(0), floats(500, 64, seed=1)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with open_session(centring(), backend=backend) as session:
            for seed in range(25):
                works(session, 500, seed)
                with pytest.raises(KeyboardInterrupt):
                    # It repeats, since Python drops one that lands in a finalizer.
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 3e-3), 2)
                    while True:
                        session.run(None, {"x": x})
                signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, before)


def python(backend, code, warm=True):
    """Runs `code` in a new interpreter, which may have an open, warm `session`."""
    start = """
import os, threading, time, texelrt
from robustness.test_faults import centring, floats, open_session, works
"""
    start += (
        warm
        * f"""
session = open_session(centring(), backend={backend!r})
works(session)
kept = session.run(None, {{"x": floats(3, 64)}}, on_device=True)
"""
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "ignore", "-c", start + code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("backend", BACKENDS)
def test_threads_share_a_session_and_open_their_own(backend):
    def job(seed):
        with open_session(centring(), backend=backend) as own:
            for rows in range(2, 22):
                works(shared, rows + seed, seed)
                works(own, rows, seed)

    with open_session(centring(), backend=backend) as shared, ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4)))


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_threads_open_the_first_sessions_of_a_process(backend):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
model, together = centring(), threading.Barrier(4)
def job(seed):
    together.wait()
    session = open_session(model, backend={backend!r})
    works(session, 3, seed)
    return session.device
with ThreadPoolExecutor(4) as pool:
    print(len(set(map(id, pool.map(job, range(4))))))
"""
    ended = python(backend, code, warm=False)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "1\n", "")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_worker_outlives_the_main_thread_and_so_does_an_exit_handler(backend):
    code = """
import atexit
def serve():
    works(session, 2**14)  # so large that threads copy it
    works(open_session(centring(), backend=session.device.backend))
    print((-kept[1]).shape)
threading.Thread(target=lambda: (threading.main_thread().join(), serve())).start()
atexit.register(serve)
"""
    ended = python(backend, code)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "(3, 64)\n" * 2, "")


@pytest.mark.parametrize("backend", BACKENDS)
def test_closing_while_other_threads_run(backend):
    def job(seed):
        with pytest.raises(texelrt.TexelError, match="closed"):
            for count in range(10**6):
                works(session, 3 + seed, count)
                if (seed, count) == (0, 5):
                    session.close()

    session = open_session(centring(), backend=backend)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))
    assert session.stats.device_bytes == 0


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("backend", [*BACKENDS, "host"])
def test_closing_frees_the_weights_on_the_host(no_collections, backend):
    session = open_session(centring(floats(2**22)), backend=backend, strict=False)
    weights = weakref.ref(session._graph.constants["w"])
    session.run(None, {"x": floats(1, 2**22)})
    session.close()
    assert weights() is None
    assert [port.name for port in session.get_outputs()] == ["mean", "y"]
    with pytest.raises(texelrt.TexelError, match="closed"):
        pickle.dumps(session)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("backend", [*BACKENDS, "host"])
def test_closing_lets_go_of_the_file_of_external_data(no_collections, tmp_path, backend):
    """Windows lets nobody remove or replace a file that is mapped."""

    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    path = tmp_path / "model.onnx"
    onnx.save(centring(), path, save_as_external_data=True, size_threshold=0)
    with open_session(path, backend=backend, strict=False) as session:
        works(session)
        if backend != "host":
            session.check({"x": floats(3, 64)})
        kept = session.run(None, {"x": floats(3, 64)}, on_device=True)
        assert is_mapped()
    assert not is_mapped() and kept[1].numpy().shape == (3, 64)


@pytest.mark.parametrize("backend", BACKENDS)
def test_closing_or_dropping_gives_the_memory_back(backend):
    closed, dropped = (open_session(centring(), backend=backend) for _ in range(2))
    counts = [session._context.stats for session in (closed, dropped)]
    works(closed)
    works(dropped)
    assert all(stats.device_bytes for stats in counts)
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    assert [stats.device_bytes for stats in counts] == [0, 0]
    with pytest.raises(texelrt.TexelError, match="closed"):
        works(closed)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_run_is_cut_into_submits_until_it_proves_quick(monkeypatch, backend):
    def submits():
        before = session.stats.submits
        works(session, 500, seed=before)
        return session.stats.submits - before

    monkeypatch.setattr(work, "dispatch_budget", lambda capabilities: 1_100_000)
    monkeypatch.setattr(pace, "SUBMIT_SECONDS", 0)
    with open_session(centring(), backend=backend) as session:
        submits()
        assert submits() == session.stats.dispatches == 2
        monkeypatch.setattr(pace, "SUBMIT_SECONDS", 1000)
        submits()
        assert submits() == 1
