"""A GL device. A context belongs to one thread, so each device has a thread that does all its work.

That lets any thread use a session, and leaves alone any context that the application has.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from texelrt.backends.base import Device
from texelrt.backends.gl.api import Api, ffi, generate
from texelrt.errors import DeviceError

Result = TypeVar("Result")

_MAX_TEXTURE_SIZE, _MAX_VIEWPORT_DIMS = 0x0D33, 0x0D3A
_RENDERER, _VERSION, _EXTENSIONS, _NUM_EXTENSIONS = 0x1F01, 0x1F02, 0x1F03, 0x821D
_NUM_PROGRAM_BINARY_FORMATS, _UNPACK_ALIGNMENT = 0x87FE, 0x0CF5
_ERRORS = {0x0505: "the device is out of memory", 0x0507: "the device was lost"}
_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader", "software")
_TIMERS = {b"GL_EXT_disjoint_timer_query", b"GL_ARB_timer_query"}

_lock = threading.Lock()
_gpus: list[Gpu] = []


def gpus() -> list[Gpu]:
    with _lock:
        if not _gpus:
            for display in Api().displays():
                gpu = Gpu()
                if gpu.call(gpu.open, display, len(_gpus)):
                    _gpus.append(gpu)
                    atexit.register(gpu.wait)
        if not _gpus:
            raise DeviceError(
                "no EGL driver offers OpenGL ES 3.0 or OpenGL 3.3; "
                "install your GPU's driver, or Mesa's (libegl-mesa0)"
            )
        return _gpus


class Gpu:
    def __init__(self) -> None:
        self.gl = Api()
        self._process = os.getpid()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]]
        self._jobs = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="texelrt-gl", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while True:
            _work(*self._jobs.get())

    def post(self, function: Callable[..., Result], *args: Any) -> Future[Result]:
        """Queues work for the device's thread. It is safe in a finalizer."""
        future: Future[Result] = Future()
        self._jobs.put((future, function, args))
        return future

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        if os.getpid() != self._process:
            raise DeviceError("a GL device does not survive a fork; use the 'spawn' start method")
        return self.post(function, *args).result()

    def wait(self) -> None:
        """Waits for what is queued, unless a garbage collection on the device's thread asks."""
        if os.getpid() == self._process and threading.current_thread() is not self._thread:
            self.call(int)

    # The rest runs on the device's thread.

    def open(self, display: Any, index: int) -> bool:
        gl = self.gl
        if not gl.make_current(display):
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
        self.has_timers = not _TIMERS.isdisjoint(extensions)
        self.has_halves = self.es or b"GL_ARB_shading_language_packing" in extensions
        self.has_binaries = self.es and self._integers(_NUM_PROGRAM_BINARY_FORMATS)[0] > 0
        # GL does not say whether a GPU is discrete.
        kind = "software" if any(word in name.lower() for word in _SOFTWARE) else "other"
        self.device = Device("gl", index, name, kind, version, ("f16",) * self.has_halves)
        return True

    def _integers(self, name: int) -> list[int]:
        values = ffi.new("int[2]")
        self.gl.glGetIntegerv(name, values)
        return list(values)

    def check(self, doing: str) -> None:
        if code := self.gl.glGetError():
            raise DeviceError(f"{_ERRORS.get(code, f'GL error {code:#x}')}, while {doing}")


def _work(future: Future[Any], function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*args))
    except BaseException as error:
        future.set_exception(error)
