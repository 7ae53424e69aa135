"""A GL device. A context belongs to one thread, so each device has a thread that does all its work.

That lets any thread use a session, and leaves alone any context that the application has.
"""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar, cast

from texelrt.backends import forks, locks
from texelrt.backends.base import Device
from texelrt.backends.faults import LostDevice
from texelrt.backends.gl.api import Api, cure, ffi, generate
from texelrt.backends.gl.renderers import kind_of
from texelrt.errors import DeviceError

Result = TypeVar("Result")

_MAX_TEXTURE_SIZE, _MAX_VIEWPORT_DIMS = 0x0D33, 0x0D3A
_RENDERER, _VERSION, _EXTENSIONS, _NUM_EXTENSIONS = 0x1F01, 0x1F02, 0x1F03, 0x821D
_NUM_PROGRAM_BINARY_FORMATS, _UNPACK_ALIGNMENT = 0x87FE, 0x0CF5
_OUT_OF_MEMORY, _CONTEXT_LOST = 0x0505, 0x0507
_TIMERS = {b"GL_EXT_disjoint_timer_query", b"GL_ARB_timer_query"}
_RESET_QUERIES = {
    b"GL_EXT_robustness": "glGetGraphicsResetStatusEXT",
    b"GL_ARB_robustness": "glGetGraphicsResetStatusARB",
}

_gpus: list[Gpu] = []


def gpus() -> list[Gpu]:
    """A device that was lost gets a new context."""
    return locks.holding(locks.drivers, _found)


def _found() -> list[Gpu]:
    for index, old in enumerate(_gpus):
        if old.lost:
            _gpus[index] = _opened(old.display, index) or old
    found = list(_gpus)
    for display in [] if found else Api().displays():
        if gpu := _opened(display, len(found)):
            found.append(gpu)
    if not found:
        raise DeviceError(f"no EGL driver offers OpenGL ES 3.0 or OpenGL 3.3; {cure()}")
    _gpus[:] = found
    return found


def _opened(display: Any, index: int) -> Gpu | None:
    gpu = Gpu(display)
    return gpu if gpu.call(gpu.open, index) else None


class _Job(NamedTuple):
    work: Callable[[], Any]
    # Queues, and not futures, because Ctrl-C cannot leave one locked.
    reply: SimpleQueue[tuple[Any, BaseException | None]]
    from_main: bool


class Gpu:
    def __init__(self, display: Any) -> None:
        self.gl, self.display = Api(), display
        self.lost = self._exiting = False
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="texelrt-gl", daemon=True)
        self._thread.start()
        atexit.register(self._exit)

    def _serve(self) -> None:
        while True:
            self._do(self._jobs.get())

    def _do(self, job: _Job) -> None:
        if job.from_main or not self._exiting:
            try:
                job.reply.put((job.work(), None))
            except BaseException as error:
                job.reply.put((None, error))

    def _exit(self) -> None:
        """No daemon thread's work may be in the driver while the process takes it down."""
        self._exiting = True
        self.wait()

    def post(self, function: Callable[..., object], *args: Any) -> _Job:
        """Queues work for the device's thread. It is safe in a finalizer."""
        from_main = threading.get_ident() == threading.main_thread().ident
        job = _Job(partial(function, *args), SimpleQueue(), from_main)
        self._jobs.put(job)
        return job

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        forks.before_using_a_driver()
        result, error = self.post(function, *args).reply.get()
        if error:
            raise error
        return cast(Result, result)

    def wait(self) -> None:
        """Waits for what is queued, unless a garbage collection on the device's thread asks."""
        if not forks.inherited and threading.current_thread() is not self._thread:
            self.call(lambda: None)

    # The rest runs on the device's thread.

    def open(self, index: int) -> bool:
        gl = self.gl
        if not gl.make_current(self.display):
            return False
        gl.glBindVertexArray(generate(gl.glGenVertexArrays))
        gl.glPixelStorei(_UNPACK_ALIGNMENT, 1)
        name, version = (
            ffi.string(gl.glGetString(what)).decode() for what in (_RENDERER, _VERSION)
        )
        count = self._integers(_NUM_EXTENSIONS)[0]
        extensions = {ffi.string(gl.glGetStringi(_EXTENSIONS, at)) for at in range(count)}
        self.es: bool = version.startswith("OpenGL ES")
        self.longest = min(
            self._integers(_MAX_TEXTURE_SIZE)[0], *self._integers(_MAX_VIEWPORT_DIMS)
        )
        asks = [getattr(gl, _RESET_QUERIES[name]) for name in _RESET_QUERIES.keys() & extensions]
        self.was_reset: Callable[[], bool] = lambda: any(ask() for ask in asks)
        self.has_timers = not _TIMERS.isdisjoint(extensions)
        self.has_halves = self.es or b"GL_ARB_shading_language_packing" in extensions
        self.has_binaries = self.es and self._integers(_NUM_PROGRAM_BINARY_FORMATS)[0] > 0
        self.device = Device("gl", index, name, kind_of(name), version, ("f16",) * self.has_halves)
        return True

    def _integers(self, name: int) -> list[int]:
        values = ffi.new("int[2]")
        self.gl.glGetIntegerv(name, values)
        return list(values)

    def check(self, doing: str) -> None:
        code = self.gl.glGetError()
        # The older extensions report a reset only when asked, and return garbage meanwhile.
        if not self.lost and (code == _CONTEXT_LOST or self.was_reset()):
            self.lost = True
            self.gl.destroy_context()  # the specs want it gone before a new one is made
        if self.lost:
            raise LostDevice
        if code:
            fault = "the device is out of memory" if code == _OUT_OF_MEMORY else f"error {code:#x}"
            raise DeviceError(f"{doing} failed: {fault}")
