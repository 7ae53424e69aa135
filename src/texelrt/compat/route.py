"""Where a model runs: on texelrt for as long as that works, and else on onnxruntime."""

from __future__ import annotations

import hashlib
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx

from texelrt import backends, flags, ledger
from texelrt.compat import describe, library, options, reuse, settings
from texelrt.compat.values import OrtValue, content_of, copy_of
from texelrt.errors import (
    DeviceError,
    InputError,
    ModelError,
    OptionError,
    TexelError,
    UnsupportedError,
)
from texelrt.graph.convert import graph_proto, model_proto
from texelrt.graph.files import HUB, download
from texelrt.graph.load import load_model
from texelrt.graph.model import Model
from texelrt.runtime.support import host_only
from texelrt.session import InferenceSession
from texelrt.tensors.tensor import Tensor

Result = TypeVar("Result")

_NOT_CHOSEN = "not chosen"


class Route:
    """A session's `_sess`, so it has the names of onnxruntime's compiled session."""

    opened: reuse.Opened | None = None
    there: Any = None  # onnxruntime's session, once the model has moved
    _trace: describe.Trace | None = None

    def __init__(
        self, source: str | bytes, session_options: Any, providers: dict[str, Any], extra: Any
    ) -> None:
        is_file = isinstance(source, str) and not source.startswith(HUB)
        self._source = os.path.abspath(source) if is_file else source
        self.name = self._source if isinstance(self._source, str) else f"<{len(source):,} bytes>"
        self.session_options, self._providers, self._extra = session_options, providers, extra
        self._settings = settings.current
        self.read_on_host: set[str] = set()  # the outputs that the program read after the last run
        if not self._settings.chooses(self.name):
            self._move(self._open_there(), _NOT_CHOSEN)
            return
        if session_options.enable_profiling:
            self._trace = describe.Trace(session_options.profile_file_prefix)
        try:
            self._settle(self._open_here())
        except Exception as error:
            self._fall_back(error, lambda session: None, self._kind_of_refusal(error))
            return
        if session_options.optimized_model_filepath:
            self._write_optimized(session_options.optimized_model_filepath)
        if self._trace:
            self._trace.add("session_initialization", self._trace.start)

    # Opening

    def _open_here(self) -> reuse.Opened:
        given, source = self._settings, self._source
        if options.calls(self.session_options, "add_free_dimension_override_by_denotation"):
            if library.real() and not given.strict:
                raise UnsupportedError("sizes are fixed by their denotation")
        resolved = flags.resolve(**given.flags)
        if weights := options.given_weights(self.session_options):
            return self._load(resolved, {n: copy_of(content_of(x)) for n, x in weights.items()})
        model = source if isinstance(source, str) else hashlib.sha256(source).digest()
        key = model, given.backend, given.device, given.precision, given.strict, resolved
        return reuse.shared(key, partial(self._load, resolved, {}))

    def _load(self, resolved: flags.Flags, weights: Mapping[str, Any]) -> reuse.Opened:
        given, source = self._settings, self._source
        is_file = isinstance(source, str) and not source.startswith(HUB)
        stamps = [reuse.Stamp(str(source))] if is_file else []
        with backends.starting(given.backend, given.device):
            model = load_model(source, weights)
        if library.real() and not given.strict and given.backend != "host":
            if nodes := host_only(model.graph):
                raise UnsupportedError(f"all its work is in ops with no GPU form: {nodes}")
            if backends.choose_device(given.backend, given.device) is backends.HOST:
                raise DeviceError("there is no GPU; `texelrt devices` says why")
        # onnxruntime takes any shape for an input that is declared as a scalar.
        model.graph.inputs = [replace(x, shape=x.shape or None) for x in model.graph.inputs]
        arguments = given.backend, given.device, given.precision, given.strict
        session = InferenceSession(model, *arguments, **vars(resolved))  # type: ignore[arg-type]
        return reuse.Opened(session, stamps + list(map(reuse.Stamp, model.external_files)))

    def _settle(self, opened: reuse.Opened) -> None:
        self.opened = opened
        opened.users.add(self)
        graph = opened.model.graph
        sizes = dict(options.calls(self.session_options, "add_free_dimension_override_by_name"))
        self.inputs_meta = [describe.described(port, sizes) for port in graph.inputs]
        self.outputs_meta = [describe.Output(opened, at, sizes) for at in range(len(graph.outputs))]
        self.overridable_initializers = [describe.described(x, {}) for x in graph.optional_inputs]
        self.model_meta = describe.metadata(opened.model.header)
        self.input_names = {port.name for port in graph.inputs + graph.optional_inputs}
        self._absent = dict.fromkeys(x.name for x in graph.inputs if x.type.startswith("optional"))
        self._texts = [port.name for port in graph.inputs if port.type == "tensor(string)"]
        self._hosted: int | None = None
        self._note_run_here(0, 1)

    def _kind_of_refusal(self, error: Exception) -> str | None:
        if isinstance(self._source, str) and not os.path.exists(self._source):
            return "NoSuchFile"
        return "InvalidProtobuf" if "not an ONNX model" in str(error) else None

    def _write_optimized(self, path: str) -> None:
        """Tools open a session for this file. Without onnxruntime, it is the model as it is."""
        if library.real():
            self._open_there()
        elif isinstance(self._source, bytes):
            onnx.save(onnx.load_from_string(self._source), path)
        else:
            onnx.save(onnx.load(self._source), path)

    # Moving to onnxruntime

    def _open_there(self) -> Any:
        theirs, source = library.real(), self._source
        if self.opened and not self.opened.is_current():  # such as a temporary file
            source = _serialized(self.opened.model)
        elif isinstance(source, str) and source.startswith(HUB):
            source = str(download(source))
        given = options.for_library(self.session_options, theirs)
        return theirs.InferenceSession(source, given, *self._providers_there(), **self._extra)

    def _providers_there(self) -> tuple[list[str], list[Any]] | tuple[None, None]:
        wanted = {name: x for name, x in self._providers.items() if name != library.PROVIDER}
        return (list(wanted), list(wanted.values())) if wanted else (None, None)

    def _fall_back(
        self, error: Exception, work: Callable[[Any], Result], kind: str | None = None
    ) -> Result:
        """If onnxruntime can do what texelrt could not, the model moves there."""
        if isinstance(error, Warning | OptionError):
            raise error
        if self._settings.strict or not library.real():
            raise library.translated(error, kind) from error.__cause__
        try:
            session = self._open_there()
            result = work(session)
        except Exception as theirs:
            if not isinstance(error, InputError | ModelError):
                raise
            raise library.translated(type(error)(f"{theirs} ({error})"), type(theirs)) from None
        reason = str(error) if isinstance(error, TexelError) else f"texelrt failed with {error!r}"
        self._move(session, reason)
        warnings.warn(f"{self.name} runs on onnxruntime, not on texelrt: {reason}", stacklevel=4)
        return result

    def _move(self, session: Any, reason: str) -> None:
        self._entry = ledger.Entry(self.name, "onnxruntime", reason)
        self.inputs_meta, self.outputs_meta = session.get_inputs(), session.get_outputs()
        self.overridable_initializers = session.get_overridable_initializers()
        self.input_names = {x.name for x in (*self.inputs_meta, *self.overridable_initializers)}
        self.model_meta, self.session_options = session.get_modelmeta(), session._sess_options
        self.there, self.opened, self._trace = session, None, None

    def moved(self, reason: str) -> Any:
        """onnxruntime's session, for what only it can do."""
        if not self.there:
            self._fall_back(UnsupportedError(f"the program uses {reason}"), lambda session: None)
        return self.there

    def options_there(self, run_options: Any) -> Any:
        return options.for_library(run_options, library.real())

    # Running

    def attempt(
        self, here: Callable[[Any], Result], there: Callable[[Any], Result], run_options: Any
    ) -> Result:
        """Gives `here` texelrt's session, or `there` onnxruntime's."""
        opened = self.opened
        if opened is None:
            if self.there is None:
                raise TexelError("the session is closed")
            result = there(self.there)
        elif run_options is not None and run_options.terminate:
            raise library.translated(TexelError("Exiting due to terminate flag being set to true."))
        else:
            try:
                result = self._run_here(opened.session, here, run_options)
            except Exception as error:
                result = self._fall_back(error, there)
        self._entry.count_run()
        return result

    def _run_here(self, session: Any, work: Callable[[Any], Result], run_options: Any) -> Result:
        if options.calls(run_options, "add_active_adapter"):
            raise UnsupportedError("the run has an adapter")
        start = time.time_ns()
        try:
            result = work(session)
        except DeviceError:
            if not reuse.forget():  # which may make room
                raise
            result = work(session)
        if self._trace:
            self._trace.add("model_run", start)
        if ledger.folder:
            self._note_run_here(session.stats.host_nodes, session.stats.dispatches)
        return result

    def _note_run_here(self, hosted: int, dispatches: int) -> None:
        if hosted != self._hosted and self.opened:
            device, self._hosted = self.opened.session.device, hosted
            where = f"{device.name} ({device.backend})" if dispatches or not hosted else "host"
            remark = f"{hosted} node{'s' * (hosted > 1)} on the host" if hosted else ""
            self._entry = ledger.Entry(self.name, where, remark)

    def completed(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """Optional values may be left out, and strings may come as bytes."""
        for name in self._texts:
            if name in feeds and (array := np.asarray(feeds[name])).dtype.kind in "SV":
                feeds[name] = np.char.decode(array.view(f"S{array.itemsize}"))
        return self._absent | feeds if self._absent else feeds

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        on_device: Any = False,
    ) -> list[Any]:
        def here(session: InferenceSession) -> Any:
            feeds = {
                n: x if type(x) is np.ndarray else content_of(x) for n, x in input_feed.items()
            }
            feeds = self.completed(feeds)
            try:
                return session.run(output_names or None, feeds, on_device=on_device)
            except InputError as error:
                if self._breaks_declaration(output_names, feeds):
                    return error
                raise

        def there(session: Any) -> Any:
            feeds = {name: _for_library(value) for name, value in input_feed.items()}
            return session.run(output_names, feeds, self.options_there(run_options))

        results = self.attempt(here, there, run_options)
        if isinstance(results, InputError):
            raise library.translated(results)
        return list(results)

    def _breaks_declaration(self, output_names: Any, feeds: Mapping[str, Any]) -> bool:
        """Whether onnxruntime would refuse the run too, so that it need not be opened to ask."""
        outputs = [port.name for port in self.outputs_meta]
        if feeds.keys() - self.input_names or any(x not in outputs for x in output_names or ()):
            return True
        for port in self.inputs_meta:
            shape = getattr(feeds.get(port.name), "shape", None)
            if port.shape and shape is not None:
                pairs = zip(port.shape, shape, strict=False)
                if len(shape) != len(port.shape) or any(
                    type(a) is int and a != b for a, b in pairs
                ):
                    return True
        return False

    def run_with_iobinding(self, binding: Any, run_options: Any = None) -> None:
        if getattr(binding, "_route", None) is self:
            binding._run(run_options)
        elif hasattr(binding, "_route") or not self.there:
            raise ValueError("IOBinding must be used with the session that created it.")
        else:
            self.there._sess.run_with_iobinding(binding, self.options_there(run_options))

    # The rest of onnxruntime's compiled session

    def set_providers(self, providers: dict[str, Any]) -> None:
        self._providers = providers
        if self.there:
            self.there.set_providers(*self._providers_there())

    def get_providers(self) -> list[str]:
        return list(self.there.get_providers() if self.there else self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self.there:
            return dict(self.there.get_provider_options())
        others = set(library.available_providers()) - {library.PROVIDER, library.CPU}
        asked = {
            name: {"device_id": "0"} | {key: str(value) for key, value in given.items()}
            for name, given in self._providers.items()
            if name in others
        }
        return {library.PROVIDER: {}, **asked, library.CPU: {}}

    @property
    def get_profiling_start_time_ns(self) -> int:
        if self.there:
            return int(self.there.get_profiling_start_time_ns())
        return self._trace.start if self._trace else 0

    def end_profiling(self) -> str:
        trace, self._trace = self._trace, None
        return str(self.there.end_profiling() if self.there else trace.write() if trace else "")

    def __getattr__(self, name: str) -> Any:
        theirs = library.real()
        if name.startswith("_") or not (theirs and hasattr(theirs.compiled.InferenceSession, name)):
            raise AttributeError(f"the session has no attribute {name!r}")
        return getattr(self.moved(name)._sess, name)

    def close(self) -> None:
        opened, self.opened, self.there = self.opened, None, None
        if opened:
            opened.leave(self)

    def __getstate__(self) -> dict[str, Any]:
        """onnxruntime's own objects do not pickle."""
        if not (self.opened or self.there):
            raise TexelError("the session is closed")
        names = "_source", "name", "_providers", "_extra", "_settings", "opened"
        if self.there and options.given_weights(self.session_options):
            raise UnsupportedError("a session with weights from its options does not pickle")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, session_options=default_options(), read_on_host=set())
        if self.opened:
            self._settle(self.opened)
        else:
            self._move(self._open_there(), "it was pickled from there")


def default_options() -> Any:
    return (library.real() or options).SessionOptions()


def _for_library(value: Any) -> Any:
    content = value._content if isinstance(value, OrtValue) else value
    return content.numpy() if isinstance(content, Tensor) else content


def _serialized(model: Model) -> bytes:
    proto = model_proto(graph_proto(model.graph), model.opsets)
    proto.metadata_props.extend(model.header.metadata_props)
    return bytes(proto.SerializeToString())
