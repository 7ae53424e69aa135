"""One hold on the device for all the graphs of a module, so that each weight is there once."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from texelrt.backends.base import Device, Options
from texelrt.backends.buffers import weight_bytes, weight_key
from texelrt.errors import UnsupportedError
from texelrt.flags import Flags
from texelrt.graph.load import load_model
from texelrt.graph.model import Graph
from texelrt.graph.rewrite import rewrite
from texelrt.plan.flatten import flatten
from texelrt.primitives.types import Array
from texelrt.pytorch.arrays import to_numpy
from texelrt.runtime.program import Program
from texelrt.runtime.results import owned
from texelrt.runtime.session import Runner
from texelrt.runtime.stage import Stage
from texelrt.runtime.support import check_support, host_only

_SAMPLE = 64


def stamp(weight: Any) -> tuple[int, int, int]:
    return id(weight), weight._version, weight.data_ptr()


class Bound:
    """A translation with its weights filled in."""

    def __init__(self, program: Program, inputs: Mapping[str, int], weights: Iterable[Any]) -> None:
        self.program, self.inputs = program, inputs  # each fed name's place among the inputs
        self._weights = list(map(weakref.ref, weights))
        self._for_host: dict[tuple[bool, ...], frozenset[str]] = {}

    def is_alive(self) -> bool:
        """A new tensor may have the stamp of one that is gone."""
        return all(reference() is not None for reference in self._weights)

    def for_host(self, kept: tuple[bool, ...]) -> frozenset[str]:
        """The same object for the same request, by which stages know that nothing changed."""
        if kept not in self._for_host:
            pairs = zip(self.program.outputs, kept, strict=True)
            self._for_host[kept] = frozenset(name for name, stays in pairs if not stays)
        return self._for_host[kept]


class Store(Runner):
    """It reads weights where PyTorch keeps them, so it is good only while none has changed."""

    def __init__(self, device: Device, flags: Flags, half: bool, strict: bool) -> None:
        super().__init__(Graph([], [], [], {}), {}, device, Options(flags, half), strict)
        self.bound: dict[Hashable, Bound] = {}
        self.weight_bytes: dict[Hashable, int] = {}
        self._stamps: dict[int, tuple[weakref.ref[Any], tuple[int, int, int]]] = {}
        self._derived: dict[Hashable, list[Array]] = {}
        self._counted: weakref.WeakSet[Stage] = weakref.WeakSet()

    def is_current(self) -> bool:
        pairs = ((reference(), known) for reference, known in list(self._stamps.values()))
        return not self._closed and all(w is not None and stamp(w) == known for w, known in pairs)

    def close(self) -> None:
        self.bound, self.weight_bytes, self._derived = {}, {}, {}
        super().close()

    def bind(self, key: Hashable, model: bytes, weights: Mapping[int, Any]) -> Bound:
        """`weights` are by their places among the model's inputs."""
        return self.in_turn(self._bind, key, model, weights)

    def _bind(self, key: Hashable, source: bytes, weights: Mapping[int, Any]) -> Bound:
        model = load_model(source)
        names = [port.name for port in model.graph.inputs]
        graph = with_weights(model.graph, {names[at]: to_numpy(w) for at, w in weights.items()})
        given, graph = set(map(id, graph.constants.values())), rewrite(graph)
        for name, array in graph.constants.items():
            graph.constants[name] = array if id(array) in given else self._shared(array)
        if self.device.backend != "host" and (nodes := host_only(graph)):
            raise UnsupportedError(f"all its work is in ops with no GPU form: {nodes}")
        check_support(graph, self.context, self.device.backend != "host")
        fed = {name: at for at, name in enumerate(names) if at not in weights}
        program = Program(self.context, graph, fed, [port.name for port in graph.outputs])
        self._stamps |= {id(w): (weakref.ref(w), stamp(w)) for w in weights.values()}
        self._programs[key,] = program
        self.bound[key] = Bound(program, fed, weights.values())
        return self.bound[key]

    def _shared(self, array: Array) -> Array:
        """Each graph merges or folds weights for itself, and most come to the same."""
        sample = array.flat[:: array.size // _SAMPLE + 1].tobytes()
        alike = self._derived.setdefault((array.dtype, array.shape, sample), [])
        bits = f"u{array.itemsize}"
        for other in alike:
            if np.array_equal(other.view(bits), array.view(bits)):
                return other
        alike.append(array)
        return array

    def run_bound(
        self, bound: Bound, values: dict[str, Any], kept: tuple[bool, ...]
    ) -> tuple[list[Any], int]:
        """The results, which belong to the caller, and the bytes that were uploaded for them."""
        # The program keeps `count`, and a finalizer the program, so it must not refer to `self`.
        uploaded, counted, weights = 0, self._counted, self.weight_bytes

        def count(stage: Stage, symbols: Sequence[int], given: Mapping[str, Any]) -> None:
            nonlocal uploaded
            uploaded += sum(x.nbytes for x in stage.feeds(given) if isinstance(x, np.ndarray))
            if stage.plan and stage not in counted:
                counted.add(stage)
                weights.update(
                    (weight_key(x), weight_bytes(x)) for x in flatten(stage.plan).constants
                )

        borrowed = set(map(id, values.values()))
        results = self.in_turn(bound.program.run, values, bound.for_host(kept), count)
        return [owned(result, borrowed) for result in results], uploaded


def with_weights(graph: Graph, weights: Mapping[str, Array]) -> Graph:
    """Those inputs as constants. Their transposes become views, so that products can merge."""
    constants, nodes = {**graph.constants, **weights}, []
    for array in weights.values():
        array.flags.writeable = False
    for node in graph.nodes:
        if node.op_type == "Transpose" and node.inputs[0] in constants:
            order = node.attributes.get("perm")
            constants[node.outputs[0]] = constants[node.inputs[0]].transpose(order)
        else:
            nodes.append(node)
    inputs = [port for port in graph.inputs if port.name not in weights]
    return replace(graph, nodes=nodes, inputs=inputs, constants=constants)
