"""The public session.

Most of texelrt, and onnx, are imported only while the first session's driver starts.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from texelrt import backends
from texelrt import flags as flag_table
from texelrt.backends.base import Device, Options, Stats
from texelrt.errors import OptionError
from texelrt.runtime.results import owned

if TYPE_CHECKING:
    from texelrt.diagnose.check import Report
    from texelrt.diagnose.inspection import Inspection
    from texelrt.diagnose.profile import Profile
    from texelrt.diagnose.tuning import Tuning
    from texelrt.graph.load import Source
    from texelrt.graph.model import Graph, Port
    from texelrt.runtime.context import Context
    from texelrt.runtime.program import Watch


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
        resolved = flag_table.resolve(**flags)
        self._arguments = backend, device, precision, strict
        with backends.starting(backend, device):
            from texelrt.graph.load import load_model
            from texelrt.graph.model import Model
            from texelrt.graph.rewrite import rewrite
            from texelrt.runtime.saved import SavedPlans
            from texelrt.runtime.session import Runner, chosen_device, is_half
            from texelrt.tensors import held, inputs, outputs

            options = Options(resolved, is_half(precision))
            self._model = model if isinstance(model, Model) else load_model(model)
            graph = rewrite(self._model.graph)
            keeps = options.cache.folder and backend != "host"
            saved = SavedPlans(options.cache, graph, self._model.opsets) if keeps else None
        self._device = chosen_device(backend, device, strict, resolved)
        self._model.graph = graph  # which lets go of the weights that were merged
        self._runner = Runner(graph, self._model.opsets, self._device, options, strict, saved)
        self._context.replans = resolved.replan
        self._place = held.Placement(self._device, options.flags, strict=strict)
        self._inputs = inputs.Inputs(graph, self._place)
        self._handed = partial(outputs.handed_over, self._place)

    @property
    def _context(self) -> Context:
        return self._runner.context

    @property
    def _graph(self) -> Graph:
        return self._runner.graph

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
        values = self._inputs.check(input_feed)
        borrowed = set(map(id, values.values()))
        if not on_device:
            return [owned(result, borrowed) for result in self._runner.run(output_names, values)]
        names = self._runner.chosen(output_names)
        results = self._runner.run(None if output_names is None else names, values, on_device)
        kept = frozenset(names if on_device is True else on_device)
        return self._handed(names, results, kept, borrowed)

    def warmup(self, *shapes: Mapping[str, Any]) -> None:
        """Compiles for each set of inputs, given by their shapes or by arrays, and runs nothing.

        An input of a fixed shape may be left out. What comes after a node that needs the host, or
        the values of a tensor, is compiled when it first runs.
        """
        from texelrt.runtime import warmup

        for given in shapes or ({},):
            self._runner.compile(self._inputs.check(warmup.placeholders(self._graph, given)))

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Runs the model, and times each kernel on the device."""
        from texelrt.diagnose.profile import Profile, time_stage

        profile = Profile()
        self._watch(input_feed, lambda *at: profile.kernels.extend(time_stage(*at)))
        return profile

    def check(self, input_feed: Mapping[str, Any]) -> Report:
        """Runs the model, and compares what each kernel stores with a reference on the host."""
        from texelrt.diagnose.check import check_program
        from texelrt.runtime.program import Program

        if self._device.backend == "host":
            raise OptionError("there is nothing to check: the host back end is the reference")
        values = self._inputs.check(input_feed)

        def check() -> Report:
            program = Program(self._context, self._graph, set(values), self._runner.outputs)
            with contextlib.closing(program):
                return check_program(program, values, self._device)

        return self._runner.in_turn(check)

    def tune(self, input_feed: Mapping[str, Any], tries: int = 12) -> Tuning:
        """Times `tries` schedules for each kernel. Later sessions find the winners in the cache."""
        from texelrt.diagnose import tuning

        if isinstance(tries, bool) or not isinstance(tries, int) or tries < 1:
            raise OptionError(f"tries is a whole number above 0, not {tries!r}")

        values = self._inputs.check(input_feed)

        def run_afresh(watch: Watch) -> None:
            self._runner.forget_plans()
            self._runner.run_watched(dict(values), watch)

        return self._runner.in_turn(tuning.tune, self._context, self._device, run_afresh, tries)

    def _inspect(self, input_feed: Mapping[str, Any]) -> Inspection:
        """For `texelrt inspect`."""
        from texelrt.diagnose.inspection import Inspection

        return Inspection(self._runner, self._inputs.check(input_feed))

    def _watch(self, input_feed: Mapping[str, Any], watch: Watch) -> None:
        """Runs the model, and shows each stage to `watch` first."""
        self._runner.watch(self._inputs.check(input_feed), watch)

    def close(self) -> None:
        """Gives back the memory, on the device and the host, and the model's files."""
        from texelrt.runtime.release import let_go, without_weights

        with let_go(self._model.graph):
            self._runner.close()
            self._model = replace(self._model, graph=without_weights(self._graph))

    def __getstate__(self) -> tuple[Any, ...]:
        """The weights go along, since another machine need not have the file."""
        self._runner.check_open()
        return self._model, self._arguments, self._context.options.flags.changed()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        model, arguments, flags = state
        _freeze(model.graph)
        InferenceSession.__init__(self, model, *arguments, **flags)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _freeze(graph: Graph) -> None:
    """Pickling forgets that an array is read-only, which is how `owned` knows a constant."""
    from texelrt.graph.order import subgraphs

    for array in graph.constants.values():
        array.flags.writeable = False
    for node in graph.nodes:
        for inner in subgraphs(node):
            _freeze(inner)


def node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))
