"""A graph on a device: what `InferenceSession` and traced functions have in common."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, TypeVar

from texelrt import backends
from texelrt.backends import forks, workers
from texelrt.backends.base import Device, Options
from texelrt.errors import DeviceError, InputError, OptionError, TexelError
from texelrt.flags import Flags, suggest
from texelrt.graph.model import Graph
from texelrt.host.nodes import Host
from texelrt.runtime import self_check
from texelrt.runtime.context import Context
from texelrt.runtime.forward import forward, may_forward
from texelrt.runtime.outline import has_cache
from texelrt.runtime.program import Program, Watch
from texelrt.runtime.release import without_weights
from texelrt.runtime.saved import SavedPlans
from texelrt.runtime.support import check_support
from texelrt.runtime.turns import Reentered, Turns
from texelrt.runtime.winners import load_winners

Result = TypeVar("Result")

_MOST_PROGRAMS = 16  # one for each choice of outputs and of optional inputs


class Runner:
    """Runs a graph on checked values: NumPy's arrays, or the device's. Threads take turns."""

    def __init__(
        self,
        graph: Graph,
        opsets: dict[str, int],
        device: Device,
        options: Options,
        strict: bool,
        saved: SavedPlans | None = None,
        has_state: bool = False,
    ) -> None:
        self._saved = saved
        self.graph, self.device, self._listing = graph, device, options.listing
        self.outputs = tuple(port.name for port in graph.outputs)
        self.context = Context(None, options, strict, Host(opsets))
        check_support(graph, self.context, device.backend != "host")
        if device.backend != "host":
            self.context.engine = self_check.open_engine(device, options)
            if has_state or has_cache(graph):  # a decoder's vectors read pairs a twentieth slower
                target = self.context.engine.target
                target.capabilities = replace(target.capabilities, pairs_lines=False)
            load_winners(self.context, device)
            self.context.appends = options.flags.shape_uniforms
        self._tiny = may_forward(graph, self.context)
        self._for_host: tuple[object, frozenset[str]] = None, frozenset()
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._turns, self._closed = Turns("a run of this session"), False
        close = forks.not_in_a_child(_close)
        self._closer = weakref.finalize(self, close, self.context, self._programs)
        self._closer.atexit = False  # drivers may be gone by then, and the system frees it all
        forks.on_fork(self, Runner._after_fork)

    def run(
        self,
        output_names: Sequence[str] | None,
        values: dict[str, Any],
        on_device: bool | Collection[str] = False,
    ) -> list[Any]:
        """The named outputs, or all for None. Those in `on_device` may stay on the device.

        It takes `values` over. A result on the host may be a constant, an input or a view of one.
        """
        return self.in_turn(self._run, output_names, values, on_device)

    def run_as(
        self,
        names: tuple[str, ...],
        values: dict[str, Any],
        for_host: frozenset[str],
        watch: Watch | None = None,
    ) -> list[Any]:
        """`run` for a caller that knows the outputs, and keeps both `names` and `for_host`."""
        return self.in_turn(self._run_as, names, values, for_host, watch)

    def compile(self, values: dict[str, Any]) -> None:
        """Plans and compiles the first stage for values like these, and runs nothing."""
        self.in_turn(self._compile, values)

    def watch(self, values: dict[str, Any], watch: Watch) -> None:
        """Runs, and shows each stage to `watch` first."""
        self.in_turn(self.run_watched, values, watch)

    def replace_graph(self, graph: Graph, saved: SavedPlans | None = None) -> None:
        """An output that both graphs have must mean the same in both, since its plans are kept."""
        self.in_turn(self._replace_graph, graph, saved)

    def in_turn(self, work: Callable[..., Result], *args: Any) -> Result:
        """Calls `work` while no other run is under way."""
        try:
            result: Result = self._turns.take(self._if_open, work, args)
            return result
        finally:
            if self._closed:  # perhaps by a signal handler, during this turn
                self.close()

    def close(self) -> None:
        """Gives the memory back, when the run under way ends. Dropping the runner does too."""
        self._closed = True
        if self._closer.alive:
            with contextlib.suppress(Reentered):
                self._turns.take(self._release)

    def chosen(self, given: object) -> tuple[str, ...]:
        """The outputs that a caller's list stands for. None, or an empty one, stands for all."""
        if given is None:
            return self.outputs
        if isinstance(given, str):
            raise InputError(f"the output names are a list or None; write [{given!r}]")
        names: tuple[Any, ...] = tuple(given) if isinstance(given, Iterable) else (None,)
        if not all(map(isinstance, names, repeat(str))):
            raise InputError(f"the output names are a list of strings or None, not {given!r}")
        return names or self.outputs

    def check_open(self) -> None:
        if self._closed:
            raise TexelError("the session is closed")

    # The rest needs the turn.

    def _if_open(self, work: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        self.check_open()
        return work(*args)

    def _run(
        self,
        output_names: Sequence[str] | None,
        values: dict[str, Any],
        on_device: bool | Collection[str],
    ) -> list[Any]:
        names = self.chosen(output_names)
        return self._run_as(names, values, self._wanted_on_host(on_device) if on_device else None)

    def _run_as(
        self,
        names: tuple[str, ...],
        values: dict[str, Any],
        for_host: frozenset[str] | None,
        watch: Watch | None = None,
    ) -> list[Any]:
        program = self._program(names, values)
        for_host = program.output_set if for_host is None else for_host
        tiny = self._tiny and not watch and for_host >= program.output_set
        results = (tiny and forward(program, values)) or program.run(values, for_host, watch)
        if self._listing.unmatched:
            self._listing.hint()
        return results

    def _compile(self, values: dict[str, Any]) -> None:
        program = self._program(self.outputs, values)
        if self.context.engine:
            program.stage(0, None, values, near=True)

    def _replace_graph(self, graph: Graph, saved: SavedPlans | None) -> None:
        check_support(graph, self.context, self.device.backend != "host")
        self._saved = saved
        self.graph, self.outputs = graph, tuple(port.name for port in graph.outputs)
        self._tiny = may_forward(graph, self.context)
        for key in [key for key in self._programs if not set(key[0]) <= set(self.outputs)]:
            self._programs.pop(key).close()

    def run_watched(self, values: dict[str, Any], watch: Watch) -> None:
        self._run_as(self.outputs, values, None, watch)

    def forget_plans(self) -> None:
        _drop(self._programs)

    def _release(self) -> None:
        """Each step can be done twice, so a second `close` ends what an exception cut short."""
        _close(self.context, self._programs)
        old = self.context
        self.context = Context(None, old.options, old.strict, Host({}))
        self.graph, self._saved = without_weights(self.graph), None
        self._closer.detach()

    def _program(self, names: tuple[str, ...], values: Mapping[str, Any]) -> Program:
        stats = self.context.stats
        stats.dispatches = stats.host_nodes = 0
        key = (names, frozenset(values) if self.graph.optional_inputs else None)
        if key not in self._programs:
            self._check_outputs(names)
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.pop(next(iter(self._programs))).close()
            self._programs[key] = Program(self.context, self.graph, set(values), names)
            self._programs[key].saved = self._saved
        return self._programs[key]

    def _wanted_on_host(self, on_device: bool | Collection[str]) -> frozenset[str]:
        """The same object for the same request, by which stages know that nothing changed."""
        if isinstance(on_device, str) or not isinstance(on_device, bool | Collection):
            raise InputError(f"on_device is True or a list of output names, not {on_device!r}")
        names = self.outputs if isinstance(on_device, bool) else tuple(on_device)
        if names != self._for_host[0]:
            self._check_outputs(names)
            self._for_host = names, frozenset(self.outputs).difference(names)
        return self._for_host[1]

    def _check_outputs(self, names: Sequence[str]) -> None:
        known = set(self.outputs)
        for name in names:
            if not isinstance(name, str) or name not in known:
                cure = suggest(str(name), self.outputs)
                raise InputError(f"the model has no output {name!r}; {cure}")

    def _after_fork(self) -> None:
        """The child lacks the thread whose turn it may be, and must leave an engine alone."""
        self._turns.renew()
        if self.context.engine:
            self._turns.refuse_all()
            self._closer.detach()


def is_half(precision: str) -> bool:
    if precision not in ("f32", "f16"):
        cure = suggest(str(precision), ("f32", "f16"))
        raise OptionError(f"there is no precision {precision!r}; {cure}")
    return precision == "f16"


def chosen_device(
    backend: str, wanted: int | str | None, strict: bool, flags: Flags | None = None
) -> Device:
    """Given `flags`, "auto" passes over a device that the self check refuses."""
    device = backends.choose_device(
        backend, wanted, lambda found: self_check.refusal(found, flags) if flags else None
    )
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


def _drop(programs: dict[tuple[Any, ...], Program]) -> None:
    while programs:
        programs.popitem()[1].close()


def _close(context: Context, programs: dict[tuple[Any, ...], Program]) -> None:
    workers.settle()
    _drop(programs)
    if context.engine:
        context.engine.close()
