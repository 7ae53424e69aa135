"""A forked child leaves the drivers alone, and waits for no thread that it lacks."""

import os
import platform
import sys
from importlib import import_module

import pytest
from robustness.test_faults import BACKENDS, BUFFERS, python
from support import language_files

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.mark.parametrize("backend", BACKENDS)
def test_fork_and_then_exit_in_the_middle_of_a_run(backend):
    ended = python(
        backend,
        """
-kept[1]
def forever():
    while True:
        works(session)
        -kept[1]
threading.Thread(target=forever, daemon=True).start()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    works(session)
else:
    again = lambda: open_session(centring(), backend=session.device.backend)
    for use in (lambda: works(session), again, kept[0].numpy, lambda: -kept[1]):
        try:
            use()
        except texelrt.DeviceError as error:
            print("spawn" in str(error))
    session.close()
    del kept
""",
    )
    assert (ended.returncode, ended.stdout.split(), ended.stderr) == (0, ["True"] * 4, "")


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


class Witness:
    """A driver's library that prints the name of each function that a child calls."""

    def __init__(self, lib):
        self._lib, self._parent = lib, os.getpid()

    def __getattr__(self, name):
        member, parent, pid, write = getattr(self._lib, name), self._parent, os.getpid, os.write

        def call(*args):  # with no globals, which are gone when the last finalizers run
            return member(*args) if pid() == parent else write(1, f"{name} ".encode())

        return call if callable(member) else member


def witness(backend):
    package = f"texelrt.backends.{backend}"
    import_module(f"{package}.engine")
    for name, module in list(sys.modules.items()):
        if name.startswith(package) and hasattr(module, "lib"):
            module.lib = Witness(module.lib)


@pytest.mark.parametrize("backend", BUFFERS)
def test_a_child_calls_no_driver_for_what_it_drops(backend):
    """Such a call hangs only if another thread was in the driver, so the calls are watched."""
    code = f"""
from robustness.test_forks import witness
witness({backend!r})
def things():
    session = open_session(centring(), backend={backend!r})
    for _ in range(5):
        works(session)
    kept = session.run(None, {{"x": floats(3, 64)}}, on_device=True)
    double = texelrt.jit(lambda x: x + x)
    return session, kept, -kept[1], double, double(kept[1])
dropped, left, local, ready = things(), things(), threading.local(), threading.Event()
def hold():
    local.things = things()  # a child drops these before it calls any handler of forks
    ready.set()
    time.sleep(100)
threading.Thread(target=hold, daemon=True).start()
ready.wait()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    works(dropped[0])
else:
    del dropped
"""
    ended = python(backend, code, warm=False)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")


def stalled_and_forked(setup):
    """Forks while a thread is in `use(stall)`. The child prints how `use(go_on)` ends."""
    code = f"""
import signal
inside = threading.Event()
def stall(*args):
    inside.set()
    time.sleep(100)
def go_on(*args):
    pass
{setup}
threading.Thread(target=use, args=(stall,), daemon=True).start()
inside.wait()
if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(30)
try:
    print(use(go_on))
except texelrt.DeviceError as error:
    print("refused" if "spawn" in str(error) else error)
"""
    ended = python("vulkan", code, warm=False)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.strip()


@pytest.mark.parametrize(("backend", "answer"), [("vulkan", "refused"), ("host", "[2. 4.]")])
def test_a_child_does_not_wait_for_a_jitted_call(backend, answer):
    setup = f"""
import numpy as np
double = texelrt.jit(lambda x, pause: pause() or x + x, backend={backend!r})
use = lambda pause: double.numpy(np.float32([1, 2]), pause)
use(go_on)
"""
    assert stalled_and_forked(setup) == answer


def test_a_child_does_not_wait_for_a_run_on_the_host():
    setup = """
session = open_session(centring(), backend="host", strict=False)
def use(pause):
    session._runner.in_turn(pause)
    works(session)
    return "ran"
"""
    assert stalled_and_forked(setup) == "ran"


def test_a_child_does_not_wait_for_a_language_model(tmp_path):
    network = language_files.network(num_hidden_layers=1)
    path = language_files.save_gguf(network, tmp_path / "tiny.gguf", language_files.tokenizer())
    setup = f"""
model = texelrt.LanguageModel({str(path)!r}, backend="vulkan", context=16)
model.logits([1, 2])
def use(pause):
    with model._lock, model._decoder._lock:
        pause()
    return model.logits(model.tokenize("the weather"))
"""
    assert stalled_and_forked(setup) == "refused"
