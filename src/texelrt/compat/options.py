"""onnxruntime's options. Most change no result; the calls that do are recorded."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

# Its own classes give no way to read these back, so `install` wraps them with `recording`.
RECORDED = {
    "SessionOptions": (
        "add_external_initializers",
        "add_free_dimension_override_by_denotation",
        "add_free_dimension_override_by_name",
        "add_initializer",
    ),
    "RunOptions": ("add_active_adapter",),
}

_calls: WeakKeyDictionary[Any, list[tuple[str, tuple[Any, ...]]]] = WeakKeyDictionary()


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


def ignore(*arguments: object, **keywords: object) -> None:
    """For settings of onnxruntime's threads, memory and logs, which change no result."""


def recording(name: str, method: Callable[..., Any] = ignore) -> Callable[..., Any]:
    def record(options: Any, *arguments: Any) -> Any:
        result = method(options, *arguments)
        _calls.setdefault(options, []).append((name, arguments))
        return result

    return record


def calls(options: Any, name: str) -> list[tuple[Any, ...]]:
    """The arguments of each call of a recorded method."""
    made = () if options is None else _calls.get(options, ())
    return [arguments for called, arguments in made if called == name]


def given_weights(options: Any) -> dict[str, Any]:
    """The values that take the place of a model's initializers."""
    weights: dict[str, Any] = {}
    for names, values in calls(options, "add_external_initializers"):
        weights.update(zip(names, values, strict=True))
    return weights | dict(calls(options, "add_initializer"))


def _entry(options: Any, key: str, method: str) -> str:
    entries = dict(calls(options, method))
    if key not in entries:
        raise RuntimeError(f"{type(options).__name__} does not have configuration with key: {key}")
    return str(entries[key])


class SessionOptions:
    """Stands in for onnxruntime's. Any attribute may be set."""

    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    inter_op_num_threads = intra_op_num_threads = log_verbosity_level = 0
    log_severity_level = -1
    logid = optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL

    add_initializer = recording("add_initializer")
    add_external_initializers = recording("add_external_initializers")
    add_free_dimension_override_by_name = recording("add_free_dimension_override_by_name")
    add_free_dimension_override_by_denotation = recording(
        "add_free_dimension_override_by_denotation"
    )
    add_session_config_entry = recording("add_session_config_entry")
    register_custom_ops_library = recording("register_custom_ops_library")
    add_provider = add_provider_for_devices = set_provider_selection_policy = ignore

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self, key, "add_session_config_entry")

    def has_providers(self) -> bool:
        return False


class RunOptions:
    """Stands in for onnxruntime's. Any attribute may be set."""

    terminate = only_execute_path_to_fetches = False
    log_severity_level, log_verbosity_level, logid = -1, 0, ""
    add_run_config_entry = recording("add_run_config_entry")
    add_active_adapter = recording("add_active_adapter")

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self, key, "add_run_config_entry")


def for_library(options: Any, library: Any) -> Any:
    """The same options in onnxruntime's own class."""
    if not isinstance(options, SessionOptions | RunOptions):
        return options
    theirs = library.RunOptions() if isinstance(options, RunOptions) else library.SessionOptions()
    for name, value in vars(options).items():
        if hasattr(theirs, name):
            setattr(theirs, name, type(getattr(theirs, name))(value))
    for name, arguments in _calls.get(options, ()):
        getattr(theirs, name)(*arguments)
    return theirs
