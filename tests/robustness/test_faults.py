"""Running out of memory, a lost device, Ctrl-C, fork, exit, threads and close."""

import gc
import os
import platform
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_tools import CONFIGS, assert_close, floats, model_of, open_session
from onnx.helper import make_node

import texelrt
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


def test_a_lost_webgpu_device():
    from texelrt.backends.webgpu.gpu import lib, open_gpu

    with open_session(centring(), backend="webgpu") as old:
        works(old)
        lib.wgpuDeviceDestroy(open_gpu(old.device.index).handle)
        for rows in (3, 900, 1, 3):
            with pytest.raises(texelrt.DeviceError, match=r"^the device was lost; open a new"):
                works(old, rows)
    with open_session(centring(), backend="webgpu") as new:
        works(new)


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


def python(backend, code):
    """Runs `code` in a new interpreter that has an open, warm `session`."""
    start = f"""
import os, threading, time, texelrt
from robustness.test_faults import centring, floats, open_session, works
session = open_session(centring(), backend={backend!r})
works(session)
kept = session.run(None, {{"x": floats(3, 64)}}, on_device=True)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "ignore", "-c", start + code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("backend", BACKENDS)
def test_fork_and_then_exit_in_the_middle_of_a_run(backend):
    ended = python(
        backend,
        """
def forever():
    while True:
        works(session)
threading.Thread(target=forever, daemon=True).start()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    works(session)
else:
    again = lambda: open_session(centring(), backend=session.device.backend)
    for use in (lambda: works(session), again, kept[0].numpy):
        try:
            use()
        except texelrt.DeviceError as error:
            print("spawn" in str(error))
    session.close()
    del kept
""",
    )
    assert (ended.returncode, ended.stdout.split(), ended.stderr) == (0, ["True"] * 3, "")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs on_exit")
def test_a_child_ends_without_running_the_exit_handlers_of_a_driver():
    code = """
import ctypes, sys
libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)  # as harmful in a child as NVIDIA's
if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print("buffered")
sys.exit(3)
"""
    ended = python("vulkan", code)
    assert (ended.returncode, ended.stdout) == (3, "buffered\n")


@pytest.mark.parametrize("backend", BACKENDS)
def test_threads_share_a_session_and_open_their_own(backend):
    def job(seed):
        with open_session(centring(), backend=backend) as own:
            for rows in range(2, 22):
                works(shared, rows + seed, seed)
                works(own, rows, seed)

    with open_session(centring(), backend=backend) as shared, ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4)))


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
