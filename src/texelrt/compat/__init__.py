"""Gives programs that were written for onnxruntime sessions of texelrt's.

import texelrt.compat
texelrt.compat.install()  # before the program imports onnxruntime
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from texelrt import backends, flags
from texelrt.compat import library, options, reuse, settings
from texelrt.compat.binding import IOBinding
from texelrt.compat.describe import ModelMetadata as ModelMetadata
from texelrt.compat.options import ExecutionMode as ExecutionMode
from texelrt.compat.options import ExecutionOrder as ExecutionOrder
from texelrt.compat.options import GraphOptimizationLevel as GraphOptimizationLevel
from texelrt.compat.options import RunOptions as RunOptions
from texelrt.compat.options import SessionOptions as SessionOptions
from texelrt.compat.route import Route
from texelrt.compat.session import InferenceSession as InferenceSession
from texelrt.compat.stand_in import StandIn
from texelrt.compat.values import OrtValue, copy_tensors
from texelrt.errors import OptionError
from texelrt.runtime.session import is_half

__all__ = ["install", "uninstall"]

_changes = ExitStack()  # closing it undoes them


def _get_device() -> str:
    device = backends.choose_device(settings.current.backend, settings.current.device)
    return "CPU" if device is backends.HOST else "GPU"


_INTERFACE: dict[str, object] = {
    **{each.__name__: each for each in (InferenceSession, IOBinding, OrtValue, copy_tensors)},
    "get_available_providers": library.available_providers,
    "get_device": _get_device,
}


def install(
    backend: str = "auto",
    device: int | str | None = None,
    precision: str = "f32",
    strict: bool = False,
    *,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    **flag_values: object,
) -> None:
    """From now on `onnxruntime.InferenceSession` is texelrt's, opened with these options.

    If onnxruntime is installed, it runs the models that texelrt cannot, unless `strict`, and those
    whose paths the patterns `only` and `skip` leave out. If not, a stand-in takes its name.
    """
    flags.resolve(**flag_values)
    is_half(precision)
    chosen = settings.patterns("only", only), settings.patterns("skip", skip)
    theirs = library.real()
    if any(chosen) and not theirs:
        raise OptionError("only and skip leave models to onnxruntime, which is not installed")
    uninstall()
    settings.current = settings.Settings(backend, device, precision, strict, flag_values, *chosen)
    if theirs:
        _take_over(theirs)
    else:
        _add_stand_in()


def uninstall() -> None:
    """Undoes `install`. Sessions that are open, and names already imported, stay texelrt's."""
    settings.current = settings.Settings()
    _changes.close()
    reuse.forget()


def _take_over(theirs: Any) -> None:
    def compiled_binding(session: Any) -> Any:
        if isinstance(session, Route):
            session = session.moved("SessionIOBinding")._sess
        return theirs.compiled.SessionIOBinding(session)

    for name, value in _INTERFACE.items():
        if hasattr(theirs, name):
            _replace(sys.modules["onnxruntime"], name, value)
    collection = sys.modules["onnxruntime.capi.onnxruntime_inference_collection"]
    _replace(collection, "InferenceSession", InferenceSession)
    _replace(sys.modules["onnxruntime.capi._pybind_state"], "SessionIOBinding", compiled_binding)
    for kind, methods in options.RECORDED.items():
        owner = getattr(theirs, kind)
        for name in methods:
            _replace(owner, name, options.recording(name, getattr(owner, name)))
    early = [
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in ("onnxruntime", "__main__")
        and getattr(module, "__dict__", {}).get("InferenceSession") is theirs.InferenceSession
    ]
    if early:
        warnings.warn(
            f"{', '.join(early[:3])} imported onnxruntime's InferenceSession before install(), "
            "and will go on using it; call install() first",
            stacklevel=3,
        )


def _replace(owner: object, name: str, value: object) -> None:
    _changes.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _add_stand_in() -> None:
    finder: Any = StandIn(_INTERFACE)
    _changes.callback(sys.modules.update, _drop_modules())
    _changes.callback(_drop_modules)
    sys.meta_path.insert(0, finder)
    _changes.callback(sys.meta_path.remove, finder)
    for name in finder.core:
        import_module(name)


def _drop_modules() -> dict[str, Any]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "onnxruntime"]
    return {name: sys.modules.pop(name) for name in names}
