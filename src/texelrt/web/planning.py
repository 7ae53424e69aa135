"""Plans a model for a browser, with no device: as many plans as its ranges need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from texelrt.backends.base import Options
from texelrt.errors import InputError, UnsupportedError
from texelrt.graph.model import Graph, Node, Port
from texelrt.host.nodes import Host
from texelrt.kernels.kernel import Target
from texelrt.ops.casts import cast
from texelrt.ops.control import Repeats
from texelrt.plan.flat import FlatPlan
from texelrt.plan.flatten import flatten
from texelrt.plan.folding import ConstantFolder
from texelrt.plan.plan import Plan, make_plan
from texelrt.plan.precision import Precision
from texelrt.primitives import expr as ex
from texelrt.primitives import types
from texelrt.primitives.compose import concat, elementwise, reshape
from texelrt.primitives.loops import Body
from texelrt.primitives.tensor import Primitive, Tensor, constant
from texelrt.primitives.types import INT32, Array, DType
from texelrt.runtime.context import Context
from texelrt.runtime.outline import DRAW, Outline
from texelrt.runtime.support import check_support
from texelrt.runtime.trace import NeedsValues, Tracer
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim
from texelrt.sizes.table import Guard, Tabulator
from texelrt.web.ranges import RangedTable, Ranges

_MOST_PLANS = 100  # for one back end. A visitor downloads and compiles them all.
_TURNS = (1, 2, 4, 8, 16, 32, 64)


class Output(NamedTuple):
    tensor: Tensor  # in the type that the player gives
    dtype: DType  # the model's
    shape: tuple[int, ...]  # rows of the table


@dataclass
class WebPlan:
    plan: Plan
    flat: FlatPlan
    sizes: RangedTable
    guards: list[Guard]
    outputs: dict[str, Output]


class _Unread(NamedTuple):
    """An input whose values no plan may depend on. It looks like an array on a device."""

    shape: tuple[int, ...]
    dtype: DType
    storage: None = None


class _WritingOut(Tracer):
    """The player repeats nothing, so a recurrent layer's turns stand one after another."""

    def repeat(self, turns: Dim, first: Tensor, row_size: Dim, body: Body) -> Tensor | None:
        """A number that changes is rounded up, under a guard. The spare rows are never read."""
        if turns > _TURNS[-1]:
            return None
        count = turns if isinstance(turns, int) else next(n for n in _TURNS if turns <= n)
        state, rows = first, []
        for turn in range(count):
            # The shader loads the number, so that all turns share it.
            number = ex.node("load", "i32", indices=(Index.of(0),), data=constant([turn], INT32))
            state, row = body(number, state)
            rows.append(reshape(row, (1, *row.shape)))
        return concat(rows, 0)


def in_browser(dtype: DType) -> DType:
    """The nearest type that JavaScript has arrays of."""
    if types.is_float(dtype):
        return types.FLOAT32
    if types.bits(dtype) < 8:
        return np.dtype(np.uint8 if types.compute_type(dtype) == "u32" else np.int8)
    return dtype


class Planner:
    def __init__(
        self, graph: Graph, opsets: dict[str, int], ranges: Ranges, options: Options
    ) -> None:
        self._ranges, self._folder, self._precision = (
            ranges,
            ConstantFolder(),
            Precision(options.half),
        )
        context = Context(None, options, True, Host(opsets))
        graph = replace(graph, optional_inputs=[])
        try:
            check_support(graph, context, on_gpu=True)
        except UnsupportedError as error:
            reason = str(error).replace("strict forbids the host", "a browser has no other")
            raise UnsupportedError(f"the model cannot be exported: {reason}") from None
        graph.inputs = [replace(port, shape=ranges.shapes[port.name]) for port in graph.inputs]
        self.types = {port.name: _declared_type(port) for port in graph.inputs}
        # For each axis of an output, the number and the open sizes that it has always equalled.
        self._outputs: dict[str, tuple[DType, list[list[int | str]] | None]] = {}
        outputs = [port.name for port in graph.outputs]
        self._program = Outline(context, graph, ranges.shapes, outputs)

    def cover(self, target: Target, progress: Callable[[float], object]) -> Iterator[WebPlan]:
        """Plans, of which each shape in the ranges suits at least one."""
        wanted = np.ones(self._ranges.counts, bool)
        for _ in range(_MOST_PLANS):
            point = self._ranges.middle(wanted)
            try:
                plan = self._plan(point, target)
            except InputError as error:
                where = ", ".join(f"{name}={size}" for name, size in point.items())
                raise InputError(f"the model cannot run at {where or 'all'}: {error}") from None
            served = plan.sizes.served(plan.guards)
            self._note_outputs(plan, served)
            wanted &= ~served
            progress(1 - float(wanted.mean()))
            yield plan
            if not wanted.any():
                return
        raise UnsupportedError(
            f"these ranges need more than {_MOST_PLANS} plans, since the model's kernels change "
            "with its sizes; narrow them, or give one a step, as in 32..1024:32"
        )

    def outputs(self) -> dict[str, tuple[DType, list[int | str | None] | None]]:
        """Each type and shape, as far as all plans agree. What a model declares is often stale."""
        return {
            name: (dtype, axes if axes is None else [next(iter(axis), None) for axis in axes])
            for name, (dtype, axes) in self._outputs.items()
        }

    def _note_outputs(self, plan: WebPlan, served: Array) -> None:
        for name, (_, dtype, shape) in plan.outputs.items():
            axes = [plan.sizes.equals(row, served) for row in shape]
            _, old = self._outputs.get(name, (dtype, axes))
            if old is None or len(old) != len(axes):
                self._outputs[name] = dtype, None
            else:
                pairs = zip(old, axes, strict=True)
                self._outputs[name] = dtype, [[x for x in a if x in b] for a, b in pairs]

    def _plan(self, point: Mapping[str, int], target: Target) -> WebPlan:
        tracer = self._traced(self._ranges.at(point))
        results = {name: self._result(tracer, name) for name in self._program.outputs}
        given = {name: _computed(tensor) for name, tensor in results.items()}
        computed = [tensor for tensor in dict.fromkeys(given.values()) if not tensor.empty]
        plan = make_plan(tracer.scope, computed, target, self._folder, self._precision)
        flat = flatten(plan)
        row = Tabulator(plan.scope, flat.sizes)
        outputs = {n: Output(x, results[n].dtype, row.each(x.shape)) for n, x in given.items()}
        guards, shapes = row.guards(), self._ranges.shapes | {DRAW: (2,)}
        symbols = tuple(size for name in tracer.fed for size in shapes[name])
        assert len(symbols) == plan.scope.symbols
        return WebPlan(plan, flat, RangedTable(flat.sizes, symbols, self._ranges), guards, outputs)

    def _traced(self, shapes: Mapping[str, tuple[int, ...]]) -> Tracer:
        values: dict[str, Any] = {DRAW: _Unread((2,), np.dtype(np.uint32))}
        values |= {name: _Unread(shapes[name], in_browser(x)) for name, x in self.types.items()}
        tracer = _WritingOut(self._program, values)
        for name, dtype in self.types.items():
            if dtype != in_browser(dtype):
                tracer.results[name] = cast(tracer.tensor(name), dtype)
        for at, node in enumerate(self._program.nodes):
            try:
                tracer.step(at)
            except NeedsValues:
                raise _refusal(node, "its sizes or its branch depend on the data") from None
            except Repeats:
                raise _refusal(node, "it is a loop that the host must drive") from None
            except UnsupportedError as error:
                raise _refusal(node, f"it needs the host: {error}") from None
        return tracer

    def _result(self, tracer: Tracer, name: str) -> Tensor:
        try:
            return tracer.tensor(name)
        except UnsupportedError as error:
            raise UnsupportedError(f"the output {name!r} cannot be exported: {error}") from None


def _declared_type(port: Port) -> DType:
    if port.dtype is None or not types.has_gpu_form(port.dtype):
        raise UnsupportedError(f"the input {port.name!r} is a {port.type}, which no GPU holds")
    return port.dtype


def _refusal(node: Node, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{node.label} cannot be exported: {reason}")


def _computed(tensor: Tensor) -> Tensor:
    """A kernel writes every output, even one that is only an input or a constant."""
    if in_browser(tensor.dtype) != tensor.dtype:
        return cast(tensor, in_browser(tensor.dtype))
    return tensor if isinstance(tensor.source, Primitive) else elementwise(lambda x: x, tensor)
