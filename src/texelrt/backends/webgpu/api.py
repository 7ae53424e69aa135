"""WebGPU's C interface, as the wgpu package loads it.

The package's Python classes cost several microseconds a call and wait on another thread, and they
cannot turn off a shader's run-time checks.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from texelrt.backends import forks
from texelrt.errors import DeviceError

_VERSION = "0.33"  # the layout of its structs changes from one to the next
_INSTALL = "run `pip install wgpu~=0.33.0`"


def _native() -> Any:
    try:
        import wgpu
    except ModuleNotFoundError as error:
        raise DeviceError(f"{error.name} is not installed; {_INSTALL}") from None
    if not wgpu.__version__.startswith(f"{_VERSION}."):
        raise DeviceError(f"wgpu is {wgpu.__version__}, but must be {_VERSION}; {_INSTALL}")
    return import_module("wgpu.backends.wgpu_native")


ffi: Any = _native().ffi
lib: Any = _native().lib
NULL = ffi.NULL


def new(name: str, **members: Any) -> Any:
    """A struct. The caller keeps alive whatever its members point to."""
    return ffi.new(f"WGPU{name}*", members)


def owned(kind: str, handle: Any) -> Any:
    """The handle, which is now released when it is dropped."""
    return ffi.gc(handle, forks.not_in_a_child(getattr(lib, f"wgpu{kind}Release")))


def text(view: Any) -> str:
    return str(ffi.unpack(view.data, view.length).decode(errors="replace")) if view.data else ""
