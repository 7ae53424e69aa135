"""The real onnxruntime, where it is installed, and errors that both libraries' names catch."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from texelrt.errors import InputError, ModelError, TexelError, UnsupportedError

PROVIDER, CPU = "TexelrtExecutionProvider", "CPUExecutionProvider"
# The stand-in's errors. Like onnxruntime's, none of them is a kind of another.
ERRORS: dict[str, type[Exception]] = {
    name: type(name, (Exception,), {"__module__": "onnxruntime.capi.onnxruntime_pybind11_state"})
    for name in (
        *("EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf"),
        *("ModelLoaded", "NoModel", "NoSuchFile", "NotFound", "NotImplemented", "RuntimeException"),
    )
}
_NAMES = {
    InputError: "InvalidArgument",
    ModelError: "InvalidGraph",
    UnsupportedError: "NotImplemented",
}


def real() -> Any:
    """Its names as they were before `install` replaced any, or None."""
    try:
        compiled = import_module("onnxruntime.capi._pybind_state")
    except ImportError:
        return None
    return _as_first_seen() if hasattr(compiled, "get_all_opkernel_def") else None  # or a stand-in


@cache
def _as_first_seen() -> SimpleNamespace:
    package, compiled = map(import_module, ("onnxruntime", "onnxruntime.capi._pybind_state"))
    return SimpleNamespace(**vars(package), compiled=SimpleNamespace(**vars(compiled)))


def available_providers() -> list[str]:
    """A program that insists on one of onnxruntime's own still finds it."""
    library = real()
    return [PROVIDER, *(library.get_available_providers() if library else [CPU])]


def translated(error: Exception, kind: str | type[Exception] | None = None) -> Exception:
    """Our error as onnxruntime's `kind` too: a class, or its name. By default, the nearest."""
    ours = next((each for each in _NAMES if isinstance(error, each)), type(error))
    if not issubclass(ours, TexelError):
        return error
    kind = kind or _NAMES.get(ours, "Fail")
    if isinstance(kind, str):
        library = real()
        kind = getattr(library.compiled, kind) if library else ERRORS[kind]
    assert isinstance(kind, type)
    return _error(ours, kind, str(error))


def _error(ours: Any, theirs: Any, message: str) -> Exception:
    return _both(ours, theirs)(message)


@cache
def _both(ours: type[Exception], theirs: type[Exception]) -> type[Exception]:
    if issubclass(ours, theirs):
        return ours

    def reduce(error: Exception) -> tuple[Any, ...]:  # pools of processes pickle errors
        return _error, (ours, theirs, str(error))

    members = {"__reduce__": reduce, "__module__": theirs.__module__}
    return type(theirs.__name__, (ours, theirs), members)
