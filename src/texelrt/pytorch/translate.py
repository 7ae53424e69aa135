"""Brings a traced graph to ONNX with PyTorch's exporter, once for all processes.

Weights are inputs here, so a translation is small, and serves any values of them.
"""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from texelrt.cache import DiskCache
from texelrt.errors import UnsupportedError

# For each axis: the least size, the greatest or None, and a name that equal sizes share.
Bounds: TypeAlias = list[tuple[int, int | None, str]]
WEIGHT = "weight:"  # starts the name of a module's weight among the inputs
_TAG = "texelrt"


@dataclass
class Translation:
    """The model gives the graph's results, and then the new values of the inputs in `changed`."""

    model: bytes = b""
    bounds: list[Bounds] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    refusal: str = ""
    culprit: int | None = None  # the place of the node that it was refused for

    def fits(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Whether the exporter would have written the same for these. The model would not tell."""
        named: dict[str, int] = {}
        for shape, bounds in zip(shapes, self.bounds, strict=False):
            for size, (low, high, name) in zip(shape, bounds, strict=True):
                if size < low or (high is not None and size > high):
                    return False
                if name and named.setdefault(name, size) != size:
                    return False
        return True

    def save(self, cache: DiskCache, key: str) -> None:
        facts = asdict(self) | {"model": None}
        cache.put(key, json.dumps(facts).encode() + b"\n" + self.model)

    @staticmethod
    def load(cache: DiskCache, key: str) -> Translation | None:
        if (entry := cache.get(key)) is None:
            return None
        facts, _, model = entry.partition(b"\n")
        return Translation(**json.loads(facts) | {"model": model})


@dataclass
class Signature:
    """How a graph's arguments, by their places, come from the model's inputs."""

    inputs: list[int]  # tensors, and integers that change
    axes: list[list[int]]  # that change, for each input
    sizes: dict[int, tuple[int, int]]  # a size: the argument and the axis that have it
    numbers: list[int]  # taken as constants


def translate(
    graph: Any, signature: Signature, arguments: Sequence[Any], changed: Sequence[int]
) -> Translation:
    """`changed` is a guess at the inputs that the graph writes to."""
    _tag(graph)
    numbers = {at: arguments[at] for at in signature.numbers}
    try:
        with torch.inference_mode(False), torch.no_grad():
            examples = [_blank(arguments[at]) for at in signature.inputs]
            shapes = list(map(_dynamic, examples, signature.axes))
            module = _Functional(graph, signature, numbers, changed).eval()
            program = torch.export.export(module, (examples,), dynamic_shapes=(shapes,))
            exported = torch.onnx.export(program, dynamo=True, verbose=False)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        return Translation(refusal=first_cause(error), culprit=_culprit(error))
    program = exported.exported_program
    specs = program.graph_signature
    names = [spec.arg.name for spec in specs.input_specs if spec.kind == InputKind.USER_INPUT]
    written = {s.target for s in specs.output_specs if s.kind == OutputKind.USER_INPUT_MUTATION}
    if missed := [at for at, name in enumerate(names) if name in written]:
        return translate(graph, signature, arguments, [*changed, *missed])
    bounds = [_bounds(program, name) for name in names]
    return Translation(_serialized(exported), bounds, list(changed))


def translate_program(program: Any, dynamic_shapes: Any) -> Translation:
    """For a module that `torch.export` has traced. Its weights become the last inputs."""
    try:
        with torch.no_grad():
            exported = torch.onnx.export(
                program, dynamic_shapes=dynamic_shapes, dynamo=True, optimize=False, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_cause(error)
        raise UnsupportedError(f"PyTorch could not export the module: {cause}") from error
    final, graph = exported.exported_program, exported.model.graph
    specs = final.graph_signature
    if changed := [s.target for s in specs.output_specs if s.kind != OutputKind.USER_OUTPUT]:
        raise UnsupportedError(
            f"the module changes {changed[0]!r} in place, which from_torch cannot follow; "
            "call eval() on it, or use accelerate"
        )
    for name in [
        x for x in graph.initializers if x in program.state_dict or x in program.constants
    ]:
        weight = graph.initializers.pop(name)
        weight.name, weight.const_value = WEIGHT + name, None
        graph.inputs.append(weight)
    exported.optimize()
    given = [spec.arg for spec in specs.input_specs if spec.kind == InputKind.USER_INPUT]
    bounds = [[] if isinstance(x, ConstantArgument) else _bounds(final, x.name) for x in given]
    return Translation(_serialized(exported), bounds)


def _tag(graph: Any) -> None:
    """Each pass of the exporter hands this on to the nodes that it makes."""
    for at, node in enumerate(graph.graph.nodes):
        node.meta["custom"] = {_TAG: at}


def _blank(value: Any) -> Any:
    """Tracing reads no values. A new tensor also has no aliases, no gradient and no subclass."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _dynamic(example: Any, axes: list[int]) -> Any:
    auto = torch.export.Dim.AUTO
    if not isinstance(example, torch.Tensor):
        return auto
    return {axis: auto for axis in axes if example.shape[axis] > 1}


class _Functional(torch.nn.Module):  # type: ignore[misc]
    """The graph as a function of the model's inputs. It returns what it would have written."""

    def __init__(
        self, graph: Any, signature: Signature, numbers: Mapping[int, Any], changed: Sequence[int]
    ) -> None:
        super().__init__()
        self.graph, self.signature, self.numbers, self.changed = graph, signature, numbers, changed

    def forward(self, inputs: list[Any]) -> Any:
        inputs = [x.clone() if at in self.changed else x for at, x in enumerate(inputs)]
        values = {**self.numbers, **dict(zip(self.signature.inputs, inputs, strict=True))}
        values |= {at: values[of].shape[axis] for at, (of, axis) in self.signature.sizes.items()}
        interpreter = fx.Interpreter(self.graph)
        interpreter.extra_traceback = False
        with fx.traceback.preserve_node_meta():
            results = interpreter.run(*(values[at] for at in range(len(values))))
        # A number would be left out of the model if it proved to be a constant.
        tensors = [x if isinstance(x, torch.Tensor) else _boxed(x) for x in results]
        return *tensors, *(inputs[at] for at in self.changed)


def _boxed(number: Any) -> Any:
    if isinstance(number, bool | torch.SymBool):
        return torch.scalar_tensor(number, dtype=torch.bool)
    is_whole = isinstance(number, int | torch.SymInt)
    return torch.scalar_tensor(number, dtype=torch.int64 if is_whole else torch.float64)


def _bounds(program: Any, name: str) -> Bounds:
    """The sizes of an input for which the trace took the path that it took."""

    def bound(size: Any) -> tuple[int, int | None, str]:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size), int(size), ""
        symbol = size.node.expr
        found = program.range_constraints.get(symbol)
        low = int(found.lower) if found and found.lower.is_Integer else -(2**63)
        return low, int(found.upper) if found and found.upper.is_Integer else None, str(symbol)

    value = next(x for x in program.graph.find_nodes(op="placeholder") if x.name == name)
    return list(map(bound, getattr(value.meta["val"], "shape", [value.meta["val"]])))


def _serialized(exported: Any) -> bytes:
    """Without stack traces and shapes, which are most of it and which nothing reads."""
    model = exported.model_proto
    model.graph.ClearField("value_info")
    for part in model.graph, *model.graph.node, *model.graph.input, *model.graph.output:
        part.ClearField("metadata_props")
    return bytes(model.SerializeToString())


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def first_cause(error: BaseException) -> str:
    *_, cause = _causes(error)
    return str(cause).strip().partition("\n")[0][:300] or type(cause).__name__


def _culprit(error: BaseException) -> int | None:
    """The exporter's errors name a node only in prose, but its frames still hold it."""
    for cause in _causes(error):
        for frame, _ in reversed(list(traceback.walk_tb(cause.__traceback__))):
            node = frame.f_locals.get("node", frame.f_locals.get("n"))
            if isinstance(node, fx.Node) and _TAG in node.meta.get("custom", ()):
                return int(node.meta["custom"][_TAG])
    return None


@contextlib.contextmanager
def exporting(what: str) -> Iterator[None]:
    """Shows a terminal that we are at work, and keeps the exporter's remarks from the user."""
    logger = logging.getLogger("torch.onnx")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            stack.enter_context(_progress(f"Exporting {what}, once for all later runs"))
        yield


def _progress(text: str) -> Any:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task(text, total=None)
    return bar
