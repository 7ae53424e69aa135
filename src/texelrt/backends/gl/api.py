"""EGL and GL through cffi. The GL calls are common to OpenGL ES 3.0 and OpenGL 3.3."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from cffi import FFI

from texelrt.errors import DeviceError

ffi = FFI()
ffi.cdef("""
typedef unsigned uint;
void *eglGetProcAddress(const char *);
void *eglGetDisplay(void *);
uint eglInitialize(void *, int *, int *);
const char *eglQueryString(void *, int);
uint eglBindAPI(uint);
uint eglChooseConfig(void *, const int *, void **, int, int *);
void *eglCreateContext(void *, void *, void *, const int *);
void *eglCreatePbufferSurface(void *, void *, const int *);
uint eglMakeCurrent(void *, void *, void *, void *);
uint eglDestroyContext(void *, void *);
uint eglDestroySurface(void *, void *);
""")
# Functions whose addresses the driver gives.
_SIGNATURES = {
    "eglGetPlatformDisplayEXT": "void *(*)(uint, void *, const int *)",
    "eglQueryDevicesEXT": "uint(*)(int, void **, int *)",
    "glActiveTexture": "void(*)(uint)",
    "glAttachShader": "void(*)(uint, uint)",
    "glBeginQuery": "void(*)(uint, uint)",
    "glBindFramebuffer": "void(*)(uint, uint)",
    "glBindTexture": "void(*)(uint, uint)",
    "glBindVertexArray": "void(*)(uint)",
    "glCompileShader": "void(*)(uint)",
    "glCreateProgram": "uint(*)(void)",
    "glCreateShader": "uint(*)(uint)",
    "glDeleteFramebuffers": "void(*)(int, const uint *)",
    "glDeleteProgram": "void(*)(uint)",
    "glDeleteQueries": "void(*)(int, const uint *)",
    "glDeleteShader": "void(*)(uint)",
    "glDeleteTextures": "void(*)(int, const uint *)",
    "glDrawArrays": "void(*)(uint, int, int)",
    "glEndQuery": "void(*)(uint)",
    "glFinish": "void(*)(void)",
    "glFlush": "void(*)(void)",
    "glFramebufferTexture2D": "void(*)(uint, uint, uint, uint, int)",
    "glGenFramebuffers": "void(*)(int, uint *)",
    "glGenQueries": "void(*)(int, uint *)",
    "glGenTextures": "void(*)(int, uint *)",
    "glGenVertexArrays": "void(*)(int, uint *)",
    "glGetError": "uint(*)(void)",
    "glGetGraphicsResetStatusARB": "uint(*)(void)",
    "glGetGraphicsResetStatusEXT": "uint(*)(void)",
    "glGetIntegerv": "void(*)(uint, int *)",
    "glGetProgramBinary": "void(*)(uint, int, int *, uint *, void *)",
    "glGetProgramInfoLog": "void(*)(uint, int, int *, char *)",
    "glGetProgramiv": "void(*)(uint, uint, int *)",
    "glGetQueryObjectuiv": "void(*)(uint, uint, uint *)",
    "glGetShaderInfoLog": "void(*)(uint, int, int *, char *)",
    "glGetString": "const char *(*)(uint)",
    "glGetStringi": "const char *(*)(uint, uint)",
    "glGetUniformLocation": "int(*)(uint, const char *)",
    "glLinkProgram": "void(*)(uint)",
    "glPixelStorei": "void(*)(uint, int)",
    "glProgramBinary": "void(*)(uint, uint, const void *, int)",
    "glProgramParameteri": "void(*)(uint, uint, int)",
    "glReadPixels": "void(*)(int, int, int, int, uint, uint, void *)",
    "glShaderSource": "void(*)(uint, int, const char **, const int *)",
    "glTexImage2D": "void(*)(uint, int, int, int, int, int, uint, uint, const void *)",
    "glTexParameteri": "void(*)(uint, uint, int)",
    "glTexSubImage2D": "void(*)(uint, int, int, int, int, int, uint, uint, const void *)",
    "glUniform1i": "void(*)(int, int)",
    "glUniform4iv": "void(*)(int, int, const int *)",
    "glUseProgram": "void(*)(uint)",
    "glViewport": "void(*)(int, int, int, int)",
}

_NONE, _EXTENSIONS, _PLATFORM_DEVICE = 0x3038, 0x3055, 0x313F
_SURFACE_TYPE, _PBUFFER_BIT, _RENDERABLE_TYPE = 0x3033, 0x1, 0x3040
_WIDTH, _HEIGHT, _MAJOR, _MINOR = 0x3057, 0x3056, 0x3098, 0x30FB
_LOSE_CONTEXT_ON_RESET = 0x31BF
_LISTS_DEVICES = (b"EGL_EXT_device_enumeration", b"EGL_EXT_device_base")
# OpenGL ES, then OpenGL: the API, its bit in a config, the version, and how it names the choice
# of what a reset does.
_APIS = ((0x30A0, 0x40, 3, 0, 0x3138), (0x30A2, 0x8, 3, 3, 0x31BD))


def cure() -> str:
    if sys.platform == "win32":
        return "Windows has no EGL of its own, so use the vulkan or the webgpu back end"
    if sys.platform == "darwin":
        return "macOS has no EGL, so use the webgpu back end"
    return "install your GPU's driver (on Debian or Ubuntu, libegl1 and libegl-mesa0)"


def _bind_triton() -> None:
    """Mesa's EGL makes its LLVM's symbols global. Triton, which PyTorch imports, would later take
    them for those of its own LLVM, and crash. Loaded first, it keeps its own."""
    spec = PathFinder.find_spec("triton")
    for folder in (spec and spec.submodule_search_locations) or ():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(Path(folder, "_C", "libtriton.so")))


class Api:
    """Attributes are the functions in `_SIGNATURES`."""

    def __init__(self) -> None:
        _bind_triton()
        try:
            self._egl: Any = ffi.dlopen("libEGL.dll" if sys.platform == "win32" else "libEGL.so.1")
        except OSError:
            raise DeviceError(f"the EGL library could not be opened; {cure()}") from None

    def __getattr__(self, name: str) -> Any:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        address = self._egl.eglGetProcAddress(name.encode())
        if not address:
            raise DeviceError(f"the GL driver has no {name}")
        setattr(self, name, ffi.cast(_SIGNATURES[name], address))
        return getattr(self, name)

    def displays(self) -> list[Any]:
        """One for each device. The default display would be the software one on a server."""
        names = self._egl.eglQueryString(ffi.NULL, _EXTENSIONS)
        offered = set(ffi.string(names).split() if names else ())
        if b"EGL_EXT_platform_device" not in offered or offered.isdisjoint(_LISTS_DEVICES):
            return [self._egl.eglGetDisplay(ffi.NULL)]
        devices, count = ffi.new("void *[32]"), ffi.new("int *")
        self.eglQueryDevicesEXT(len(devices), devices, count)
        return [
            self.eglGetPlatformDisplayEXT(_PLATFORM_DEVICE, devices[at], ffi.NULL)
            for at in range(count[0])
        ]

    def make_current(self, display: Any) -> bool:
        """Gives this thread a new context, if the display has a version that will do."""
        egl, config, count = self._egl, ffi.new("void **"), ffi.new("int *")
        if not egl.eglInitialize(display, ffi.NULL, ffi.NULL):
            return False
        for api, bit, major, minor, on_reset in _APIS:
            wishes = [_SURFACE_TYPE, _PBUFFER_BIT, _RENDERABLE_TYPE, bit, _NONE]
            found = egl.eglChooseConfig(display, wishes, config, 1, count) and count[0]
            if not (found and egl.eglBindAPI(api)):
                continue
            # Unless it is asked to say so, a driver goes on in silence after it resets the GPU.
            for extra in ([on_reset, _LOSE_CONTEXT_ON_RESET], []):
                wishes = [_MAJOR, major, _MINOR, minor, *extra, _NONE]
                if context := egl.eglCreateContext(display, config[0], ffi.NULL, wishes):
                    size = [_WIDTH, 1, _HEIGHT, 1, _NONE]
                    surface = egl.eglCreatePbufferSurface(display, config[0], size)
                    self._current = display, surface, context
                    return bool(egl.eglMakeCurrent(display, surface, surface, context))
        return False

    def destroy_context(self) -> None:
        """Later calls on this thread do nothing."""
        display, surface, context = self._current
        self._egl.eglMakeCurrent(display, ffi.NULL, ffi.NULL, ffi.NULL)
        self._egl.eglDestroySurface(display, surface)
        self._egl.eglDestroyContext(display, context)


def generate(function: Any) -> int:
    """The name of one new object, from one of the `glGen` functions."""
    name = ffi.new("uint *")
    function(1, name)
    return int(name[0])
