"""Gives programs that were written for onnxruntime sessions of texelrt's.

import texelrt.compat
texelrt.compat.install()  # before the program imports onnxruntime
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, NoReturn

from texelrt import backends, flags, session
from texelrt.errors import InputError, ModelError, TexelError, UnsupportedError
from texelrt.runtime.session import is_half

__all__ = ["install", "uninstall"]

_PROVIDERS = ("TexelrtExecutionProvider", "CPUExecutionProvider")
_VERSION = "1.23.0"  # of the interface that is followed, for programs that test it
_ABSENT = object()

_options: dict[str, Any] = {}
_replaced: list[tuple[dict[str, Any], str, object]] = []  # a namespace, a name, what it held


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _ignore(*arguments: object, **keywords: object) -> None:
    """For settings of onnxruntime's threads, memory and logs, which change no result."""


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    raise UnsupportedError("texelrt takes weights only from the model, not from options")


class SessionOptions:
    """Any attribute may be set, and none has an effect."""

    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    inter_op_num_threads = intra_op_num_threads = log_verbosity_level = 0
    log_severity_level = -1
    logid = optimized_model_filepath = profile_file_prefix = ""
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL

    add_free_dimension_override_by_name = add_free_dimension_override_by_denotation = _ignore
    register_custom_ops_library = _ignore  # an op that needs it is refused, by name, at load
    add_initializer = add_external_initializers = _refuse

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


class RunOptions:
    """Any attribute may be set, and none has an effect."""

    terminate = only_execute_path_to_fetches = False
    log_severity_level, log_verbosity_level, logid = -1, 0, ""
    add_run_config_entry = _ignore
    add_active_adapter = _refuse


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession(session.InferenceSession):
    """Whatever the providers, it opens with the options that `install` was given."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(path_or_bytes, **_options)
        self._session_options = sess_options

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        **keywords: Any,
    ) -> list[Any]:
        return super().run(output_names, input_feed, **keywords)

    def get_providers(self) -> list[str]:
        return list(_PROVIDERS)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in _PROVIDERS}

    def get_session_options(self) -> SessionOptions:
        return getattr(self, "_session_options", None) or SessionOptions()

    def get_overridable_initializers(self) -> list[session.NodeArg]:
        return list(map(session.node_arg, self._graph.optional_inputs))

    def get_modelmeta(self) -> ModelMetadata:
        header = self._model.header
        return ModelMetadata(
            header.producer_name,
            header.graph.name,
            header.domain,
            header.doc_string,
            header.graph.doc_string,
            header.model_version,
            {entry.key: entry.value for entry in header.metadata_props},
        )

    set_providers = enable_fallback = disable_fallback = _ignore


def _get_device() -> str:
    device = backends.choose_device(_options.get("backend", "auto"), _options.get("device"))
    return "CPU" if device is backends.HOST else "GPU"


_TYPES = (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    InferenceSession,
    ModelMetadata,
    RunOptions,
    SessionOptions,
    session.NodeArg,
)
_INTERFACE: dict[str, object] = {
    **{each.__name__: each for each in _TYPES},
    "get_available_providers": lambda: list(_PROVIDERS),
    "get_device": _get_device,
}
# What only the stand-in needs: a real onnxruntime has its own.
_EXTRAS: dict[str, object] = {
    "__version__": _VERSION,
    "get_all_providers": _INTERFACE["get_available_providers"],
    "disable_telemetry_events": _ignore,
    "enable_telemetry_events": _ignore,
    "preload_dlls": _ignore,
    "set_default_logger_severity": _ignore,
    "set_default_logger_verbosity": _ignore,
}
_ERRORS: dict[str, object] = {
    "Fail": TexelError,
    "RuntimeException": TexelError,
    "InvalidArgument": InputError,
    "InvalidGraph": ModelError,
    "InvalidProtobuf": ModelError,
    "NoSuchFile": ModelError,
    "NotImplemented": UnsupportedError,
}
_MODULES: dict[str, dict[str, object]] = {
    "onnxruntime": _INTERFACE,
    "onnxruntime.capi": {},
    "onnxruntime.capi.onnxruntime_inference_collection": {"InferenceSession": InferenceSession},
    "onnxruntime.capi.onnxruntime_pybind11_state": _ERRORS,
}


def install(
    backend: str = "auto",
    device: int | str | None = None,
    precision: str = "f32",
    strict: bool = False,
    **flag_values: object,
) -> None:
    """From now on `onnxruntime.InferenceSession` is texelrt's, opened with these options.

    If onnxruntime is installed, its other parts stay. If not, a stand-in takes its name.
    """
    flags.resolve(**flag_values)
    is_half(precision)
    uninstall()
    _options.update(flag_values, backend=backend, device=device, precision=precision, strict=strict)
    try:
        for name in _MODULES:
            import_module(name)
    except ImportError:
        _add_stand_in()
    for name, members in _MODULES.items():
        for member, value in members.items():
            _replace(vars(sys.modules[name]), member, value)


def uninstall() -> None:
    """Undoes `install`. Sessions that are open, and names already imported, stay texelrt's."""
    _options.clear()
    while _replaced:
        namespace, name, value = _replaced.pop()
        if value is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _add_stand_in() -> None:
    for name in _MODULES:
        module = module_from_spec(ModuleSpec(name, None, is_package=True))
        _replace(sys.modules, name, module)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    vars(sys.modules["onnxruntime"]).update(_EXTRAS)


def _replace(namespace: dict[str, Any], name: str, value: object) -> None:
    _replaced.append((namespace, name, namespace.get(name, _ABSENT)))
    namespace[name] = value
