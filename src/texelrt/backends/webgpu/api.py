"""WebGPU's C interface, as the wgpu package loads it.

The package's Python classes cost several microseconds a call and wait on another thread, and they
cannot turn off a shader's run-time checks.
"""

from __future__ import annotations

from typing import Any

from texelrt.errors import DeviceError

try:
    from wgpu.backends.wgpu_native import ffi as _ffi
    from wgpu.backends.wgpu_native import lib as _lib
except ImportError:
    raise DeviceError('wgpu is not installed; run `pip install "texelrt[webgpu]"`') from None

ffi: Any = _ffi
lib: Any = _lib
NULL = ffi.NULL


def new(name: str, **members: Any) -> Any:
    """A struct. The caller keeps alive whatever its members point to."""
    return ffi.new(f"WGPU{name}*", members)


def text(view: Any) -> str:
    return str(ffi.unpack(view.data, view.length).decode(errors="replace")) if view.data else ""
