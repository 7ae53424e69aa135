"""`InferenceSession`, as onnxruntime's programs use it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from texelrt import session
from texelrt.compat import library
from texelrt.compat.binding import IOBinding
from texelrt.compat.describe import ModelMetadata
from texelrt.compat.options import ignore
from texelrt.compat.route import Route, default_options
from texelrt.compat.values import OrtValue, holding
from texelrt.errors import InputError


class _Derived:
    """An attribute that is computed, unless the program sets its own of that name."""

    def __init__(self, get: Callable[[Route], Any]) -> None:
        self._get = get

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self._get(instance._sess)


def _ours(name: str) -> Any:
    """Something of texelrt's own session."""

    def get(route: Route) -> Any:
        if route.opened is None:
            raise AttributeError(f"there is no {name!r}: the session is not open on texelrt")
        return getattr(route.opened.session, name)

    return _Derived(get)


class InferenceSession(session.InferenceSession):
    """Whatever the providers, it opens with the options that `install` was given.

    Its state has only onnxruntime's names, which programs read and their subclasses avoid.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: object,
    ) -> None:
        source = _source(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._enable_fallback, self._fallback_providers = True, [library.CPU]
        wanted = _providers(providers, provider_options)
        self._sess = Route(source, sess_options or default_options(), wanted, kwargs)

    _sess_options = _sess_options_initial = _Derived(lambda route: route.session_options)
    _inputs_meta = _Derived(lambda route: list(route.inputs_meta))
    _outputs_meta = _Derived(lambda route: list(route.outputs_meta))
    _overridable_initializers = _Derived(lambda route: list(route.overridable_initializers))
    _model_meta = _Derived(lambda route: route.model_meta)
    _providers = _Derived(Route.get_providers)
    _provider_options = _Derived(Route.get_provider_options)
    _profiling_start_time_ns = _Derived(lambda route: route.get_profiling_start_time_ns)

    device, stats = _ours("device"), _ours("stats")
    warmup, profile, check, tune = map(_ours, ("warmup", "profile", "check", "tune"))
    _context, _graph = _ours("_context"), _ours("_graph")

    def get_inputs(self) -> list[session.NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[session.NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[session.NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._sess.model_meta

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return dict(self._provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """They count only if the model goes to onnxruntime."""
        self._sess.set_providers(_providers(providers, provider_options))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        on_device: Any = False,
    ) -> list[Any]:
        self._validate_input(input_feed)
        return self._sess.run(output_names, input_feed, run_options, on_device)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[OrtValue]:
        self._validate_input(input_dict_ort_values)
        return list(
            map(holding, self._sess.run(output_names, input_dict_ort_values, run_options, True))
        )

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Calls `callback(results, user_data, error)` on another thread. The error is text."""
        self._validate_input(input_feed)
        route, feeds = self._sess, dict(input_feed)

        def work() -> None:
            try:
                results, problem = route.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, name="texelrt-run").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        self._sess.run_with_iobinding(iobinding._iobinding, run_options)

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)

    def end_profiling(self) -> str:
        return self._sess.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.get_profiling_start_time_ns

    def get_tuning_results(self) -> list[Any]:
        return []

    enable_fallback = disable_fallback = set_tuning_results = ignore
    set_ep_dynamic_options = release_captured_graph = ignore

    def _validate_input(self, feed_input_names: Any) -> None:
        inputs = self._sess.inputs_meta
        missing = [x.name for x in inputs if x.name not in feed_input_names and x.type[:3] != "opt"]
        if missing:
            fed = list(feed_input_names)
            problem = f"Required inputs ({missing}) are missing from input feed ({fed})."
            raise library.translated(InputError(problem), ValueError)

    def __getattr__(self, name: str) -> Any:
        """A method that only onnxruntime has moves the model there, when it is called."""
        theirs = library.real()
        if name.startswith("_") or not (theirs and hasattr(theirs.InferenceSession, name)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lambda *given, **keywords: getattr(self._sess.moved(name), name)(*given, **keywords)

    def close(self) -> None:
        self._sess.close()

    def __getstate__(self) -> Any:
        return vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


def _source(given: Any) -> str | bytes:
    if isinstance(given, str | os.PathLike):
        return os.fsdecode(given)
    if isinstance(given, onnx.ModelProto):
        return bytes(given.SerializeToString())
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    raise TypeError(f"Unable to load from type '{type(given)}'")


def _providers(providers: Any, provider_options: Any) -> dict[str, Any]:
    """Each provider's name, with its options."""
    found: dict[str, Any] = dict((x, {}) if isinstance(x, str) else x for x in providers or ())
    return found | {name: x or {} for name, x in zip(found, provider_options or (), strict=False)}
