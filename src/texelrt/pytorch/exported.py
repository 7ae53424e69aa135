"""A module as a session, behind the module's own way of taking and returning values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from texelrt.errors import InputError, UnsupportedError
from texelrt.primitives.types import Array
from texelrt.session import InferenceSession


class Exported:
    """Call it as the module. `session` is the `InferenceSession` that runs it."""

    def __init__(
        self,
        module: Any,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        dynamic_shapes: Any,
        options: Mapping[str, Any],
    ) -> None:
        exported = _export(module, arguments, keywords, dynamic_shapes)
        program = exported.exported_program
        signature = program.graph_signature
        if changed := [
            s.target for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT
        ]:
            raise UnsupportedError(
                f"the module changes {changed[0]!r} in place, and texelrt does inference only; "
                "call eval() on it, or change a clone"
            )
        self.session = InferenceSession(exported.model_proto, **options)
        self._keywords = list(keywords)
        self._structure, self._result_structure = program.call_spec
        self._inputs = [s.arg for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        self._outputs = [spec.arg for spec in signature.output_specs]
        self._names = [port.name for port in self.session.get_inputs()]
        self._bounds = [_bounds(program, argument) for argument in self._inputs]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords.keys() == set(self._keywords):
            keywords = {name: keywords[name] for name in self._keywords}
        values, structure = pytree.tree_flatten((arguments, keywords))
        if structure != self._structure:
            example = pytree.tree_unflatten([a.name for a in self._inputs], self._structure)
            raise InputError(f"give the arguments as in the example: (args, kwargs) = {example}")
        if problem := self.misfit(values):
            raise InputError(problem)
        return pytree.tree_unflatten(self.run_flat(values), self._result_structure)

    def misfit(self, values: Sequence[Any]) -> str | None:
        """What differs from something that the export took as given. The model would not tell."""
        for argument, bounds, value in zip(self._inputs, self._bounds, values, strict=True):
            if isinstance(argument, ConstantArgument):
                if isinstance(value, torch.Tensor) or value != argument.value:
                    return f"{argument.name!r} was exported as {argument.value!r}, and must stay so"
                continue
            sizes = getattr(value, "shape", ()) if isinstance(argument, TensorArgument) else [value]
            for axis, (size, (low, high)) in enumerate(zip(sizes, bounds, strict=False)):
                if not low <= size <= high:
                    allowed = low if low == high else f"{low} to {high}"
                    return (
                        f"axis {axis} of {argument.name!r} is {size}, but was exported for "
                        f"{allowed}; dynamic_shapes names the sizes that change"
                    )
        return None

    def run_flat(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self._inputs, values, strict=True)
        fed = [value for argument, value in pairs if not isinstance(argument, ConstantArgument)]
        feeds = dict(zip(self._names, map(_to_numpy, fed), strict=True))
        results = iter(self.session.run(None, feeds))
        device = next((x.device for x in fed if isinstance(x, torch.Tensor)), "cpu")

        def result(argument: Any) -> Any:
            if isinstance(argument, ConstantArgument):
                return argument.value
            array = next(results)
            is_tensor = isinstance(argument, TensorArgument)
            return _to_torch(array).to(device) if is_tensor else array.item()

        return list(map(result, self._outputs))


def _export(
    module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], dynamic_shapes: Any
) -> Any:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    try:
        with torch.no_grad():
            return torch.onnx.export(
                module,
                arguments,
                kwargs=keywords,
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch could not export the module: {cause}") from error


def _bounds(program: Any, argument: Any) -> list[tuple[float, float]]:
    """For each axis, the sizes for which the module's Python took the path that was traced."""

    def bound(size: Any) -> tuple[float, float]:
        if isinstance(size, int):
            return size, size
        found = program.range_constraints.get(size.node.expr)
        if found is None:
            return 0, np.inf
        # PyTorch assumes that a size which changes is at least 2, and serves 0 and 1 all the same.
        low = int(found.lower) if found.lower > 2 else min(0, float(found.lower))
        return low, int(found.upper) if found.upper.is_Integer else np.inf

    if isinstance(argument, ConstantArgument):
        return []
    nodes = program.graph.find_nodes(op="placeholder")
    value = next(node.meta["val"] for node in nodes if node.name == argument.name)
    return [bound(size) for size in getattr(value, "shape", [value])]


def _to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return value.numpy(force=True)


def _to_torch(array: Array) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
