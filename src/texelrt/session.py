"""The public session."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from texelrt import backends
from texelrt import flags as flag_table
from texelrt.backends import forks
from texelrt.backends.base import Device, Options, Stats
from texelrt.diagnose import tuning
from texelrt.diagnose.check import Report, check_program
from texelrt.diagnose.profile import Profile, time_stage
from texelrt.errors import DeviceError, InputError, OptionError, TexelError
from texelrt.graph.load import Source, load_model
from texelrt.graph.model import Graph, Model, Port
from texelrt.graph.rewrite import rewrite
from texelrt.host.forward import forward, may_forward
from texelrt.host.nodes import Host
from texelrt.runtime import warmup
from texelrt.runtime.context import Context
from texelrt.runtime.program import Program
from texelrt.runtime.stage import Stage
from texelrt.runtime.support import check_support
from texelrt.tensors.inputs import Inputs
from texelrt.tensors.tensor import Placement, Tensor, wrap

_MOST_PROGRAMS = 16  # one for each choice of outputs and of optional inputs


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as onnxruntime describes it."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """A model on a device. Shaders are compiled at the first run.

    It pickles as its model and its options, and reopens on the device that it then finds.
    """

    def __init__(
        self,
        model: Source,
        backend: str = "auto",
        device: int | str | None = None,
        precision: str = "f32",
        strict: bool = False,
        **flags: object,
    ) -> None:
        options = Options(flag_table.resolve(**flags), is_half(precision))
        self._arguments = backend, device, precision, strict
        with backends.starting(backend, device):
            self._model = model if isinstance(model, Model) else load_model(model)
            self._graph = rewrite(self._model.graph)
        self._device = chosen_device(backend, device, strict)
        self._model.graph = self._graph  # which lets go of the weights that were merged
        self._context = Context(None, options, strict, Host(self._model.opsets))
        check_support(self._graph, self._context, self._device.backend != "host")
        if self._device.backend != "host":
            module = backends.backend_module(self._device.backend)
            self._context.engine = module.open_engine(self._device, options)
            tuning.load_winners(self._context, self._device)
        self._place = Placement(self._device, options.flags, strict=strict)
        self._inputs, self._listing = Inputs(self._graph, self._place), options.listing
        self._tiny = may_forward(self._graph, self._context)
        self._for_host: tuple[object, frozenset[str]] = None, frozenset()
        self._outputs = tuple(port.name for port in self._graph.outputs)
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._lock: contextlib.AbstractContextManager[Any] = threading.RLock()
        self._closer = weakref.finalize(self, _close, self._context, self._programs)
        self._closer.atexit = False  # drivers may be gone by then, and the system frees it all
        if self._context.engine:
            forks.on_fork(self, InferenceSession._disown)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def stats(self) -> Stats:
        """The counts as they are now."""
        return copy.copy(self._context.stats)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(node_arg, self._graph.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(node_arg, self._graph.outputs))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        on_device: bool | Collection[str] = False,
    ) -> list[Any]:
        """The named outputs, or all of them for None. The arrays belong to the caller.

        Feeds may be tensors. The outputs named in `on_device`, or all for True, come as tensors.
        """
        with self._lock:
            values = self._inputs.check(input_feed)
            borrowed = set(map(id, values.values()))
            program = self._program(output_names, values)
            for_host = self._wanted_on_host(on_device) if on_device else program.output_set
            forwarded = forward(program, values) if self._tiny and not on_device else None
            try:
                results = forwarded or program.run(values, for_host)
            except KeyboardInterrupt:
                program.close()  # it may have stopped anywhere, so its plans are made again
                raise
            if self._listing.unmatched:
                self._listing.hint()
        if not on_device:
            return [_owned(result, borrowed) for result in results]
        return [
            _owned(result, borrowed) if name in for_host else _kept(result, self._place)
            for name, result in zip(program.outputs, results, strict=True)
        ]

    def warmup(self, *shapes: Mapping[str, Any]) -> None:
        """Compiles for each set of inputs, given by their shapes or by arrays, and runs nothing.

        An input of a fixed shape may be left out. What comes after a node that needs the host, or
        the values of a tensor, is compiled when it first runs.
        """
        with self._lock:
            for given in shapes or ({},):
                values = self._inputs.check(warmup.placeholders(self._graph, given))
                program = self._program(None, values)
                if self._context.engine:
                    program.stage(0, None, values)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Runs the model, and times each kernel on the device."""
        profile = Profile()
        self._watch(input_feed, lambda *at: profile.kernels.extend(time_stage(*at)))
        return profile

    def check(self, input_feed: Mapping[str, Any]) -> Report:
        """Runs the model, and compares what each kernel stores with a reference on the host."""
        if self._context.engine is None:
            raise OptionError("there is nothing to check: the host back end is the reference")
        with self._lock:
            values = self._inputs.check(input_feed)
            self._program(None, values)  # which refuses a closed session
            program = Program(self._context, self._graph, set(values), self._outputs)
            with contextlib.closing(program):
                return check_program(program, values, self._device)

    def tune(self, input_feed: Mapping[str, Any], tries: int = 12) -> tuning.Tuning:
        """Times `tries` schedules for each kernel. Later sessions find the winners in the cache."""
        if isinstance(tries, bool) or not isinstance(tries, int) or tries < 1:
            raise OptionError(f"tries is a whole number above 0, not {tries!r}")

        def run_afresh(watch: tuning.Watcher) -> None:
            _drop(self._programs)
            self._watch(input_feed, watch)

        with self._lock:
            return tuning.tune(self._context, self._device, run_afresh, tries)

    def _watch(
        self,
        input_feed: Mapping[str, Any],
        watch: Callable[[Stage, list[int], Mapping[str, Any]], None],
    ) -> None:
        """Runs the model, and shows each stage to `watch` first."""
        with self._lock:
            values = self._inputs.check(input_feed)
            program = self._program(None, values)
            program.run(values, program.output_set, watch)

    def _wanted_on_host(self, on_device: bool | Collection[str]) -> frozenset[str]:
        """The same object for the same request, by which stages know that nothing changed."""
        if isinstance(on_device, str) or not isinstance(on_device, bool | Collection):
            raise InputError(f"on_device is True or a list of output names, not {on_device!r}")
        names = self._outputs if isinstance(on_device, bool) else tuple(on_device)
        if names != self._for_host[0]:
            self._check_outputs(names)
            self._for_host = names, frozenset(self._outputs).difference(names)
        return self._for_host[1]

    def _check_outputs(self, names: Sequence[str]) -> None:
        known = set(self._outputs)
        for name in names:
            if not isinstance(name, str) or name not in known:
                cure = flag_table.suggest(str(name), self._outputs)
                raise InputError(f"the model has no output {name!r}; {cure}")

    def _program(self, output_names: Sequence[str] | None, values: Mapping[str, Any]) -> Program:
        if not self._closer.alive:
            raise TexelError("the session is closed")
        if output_names is not None:
            output_names = _names(output_names)
        stats = self._context.stats
        stats.dispatches = stats.host_nodes = 0
        names = tuple(output_names) if output_names else self._outputs
        key = (names, frozenset(values) if self._graph.optional_inputs else None)
        if key not in self._programs:
            self._check_outputs(names)
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.pop(next(iter(self._programs))).close()
            self._programs[key] = Program(self._context, self._graph, set(values), names)
        return self._programs[key]

    def close(self) -> None:
        """Gives the device's memory back. Dropping the session does the same."""
        if self._closer.alive:
            with self._lock:
                self._closer()

    def _disown(self) -> None:
        self._lock = forks.Refusal()
        self._closer.detach()

    def __getstate__(self) -> tuple[Any, ...]:
        """The weights go along, since another machine need not have the file."""
        flags, defaults = vars(self._context.options.flags), vars(flag_table.Flags())
        changed = {name: value for name, value in flags.items() if value != defaults[name]}
        return self._model, self._arguments, changed

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        model, arguments, flags = state
        _freeze(model.graph)
        InferenceSession.__init__(self, model, *arguments, **flags)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _names(given: object) -> list[str]:
    if isinstance(given, str):
        raise InputError(f"the output names are a list or None; write [{given!r}]")
    names: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"the output names are a list of strings or None, not {given!r}")
    return names


def is_half(precision: str) -> bool:
    if precision not in ("f32", "f16"):
        cure = flag_table.suggest(str(precision), ("f32", "f16"))
        raise OptionError(f"there is no precision {precision!r}; {cure}")
    return precision == "f16"


def chosen_device(backend: str, wanted: int | str | None, strict: bool) -> Device:
    device = backends.choose_device(backend, wanted)
    if device.backend == "host" and backend == "auto":
        reasons = "; ".join(
            f"{n}: {why}" for n, why in backends.survey().items() if isinstance(why, str)
        )
        if strict:
            raise DeviceError(f"there is no GPU, and strict forbids the host; {reasons}")
        warnings.warn(f"there is no GPU, so the model runs on the host; {reasons}", stacklevel=3)
    elif device.backend == "host" and strict:
        raise OptionError("strict forbids the host back end")
    return device


def _freeze(graph: Graph) -> None:
    """Pickling forgets that an array is read-only, which is how `_owned` knows a constant."""
    for array in graph.constants.values():
        array.flags.writeable = False
    for node in graph.nodes:
        for value in node.attributes.values():
            if isinstance(value, Graph):
                _freeze(value)


def _drop(programs: dict[tuple[Any, ...], Program]) -> None:
    while programs:
        programs.popitem()[1].close()


def _close(context: Context, programs: dict[tuple[Any, ...], Program]) -> None:
    _drop(programs)
    if context.engine:
        context.engine.close()


def node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))


def _kept(result: Any, place: Placement) -> Any:
    """An output as a tensor. One that needed no device is on the host; a sequence stays a list."""
    if hasattr(result, "storage"):
        return wrap(result, place)
    if isinstance(result, np.ndarray):
        return Tensor(result, result.dtype)
    return [_kept(item, place) for item in result] if isinstance(result, list) else result


def _owned(result: Any, borrowed: set[int]) -> Any:
    """Copies a result that is, or may share memory with, a constant, an input or another result."""
    if isinstance(result, np.ndarray):
        fresh = result.base is None and result.flags.writeable and id(result) not in borrowed
        borrowed.add(id(result))
        return result if fresh else result.copy()
    return [_owned(item, borrowed) for item in result] if isinstance(result, list) else result
