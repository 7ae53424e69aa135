"""A module as a session, behind the module's own way of taking and returning values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.onnx._internal.exporter._capture_strategies import CAPTURE_STRATEGIES
from torch.onnx._internal.exporter._dynamic_shapes import convert_str_to_export_dim
from torch.utils import _pytree as pytree

from texelrt import flags
from texelrt.cache import DiskCache
from texelrt.errors import InputError, UnsupportedError
from texelrt.graph.load import load_model
from texelrt.graph.model import Model
from texelrt.primitives.types import Array
from texelrt.pytorch.arrays import to_numpy, to_torch
from texelrt.pytorch.fingerprint import fingerprint
from texelrt.pytorch.store import with_weights
from texelrt.pytorch.translate import WEIGHT, Translation, exporting, first_cause, translate_program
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
        given = flags.among(options)
        program = _trace(module, arguments, keywords, dynamic_shapes)
        signature, name = program.graph_signature, type(module).__name__
        translation = _translation(program, dynamic_shapes, DiskCache(given.cache_dir), name)
        model: Any = _filled(load_model(translation.model), program.state_dict | program.constants)
        self.session = InferenceSession(model, **options)
        self._keywords = list(keywords)
        self._structure, self._result_structure = program.call_spec
        self._inputs = [s.arg for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        self._outputs = [s.arg for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT]
        self._names = [port.name for port in self.session.get_inputs()]
        self._bounds = translation.bounds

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
            for axis, (size, (least, most, _)) in enumerate(zip(sizes, bounds, strict=False)):
                # PyTorch assumes that a size which changes is at least 2, and serves 0 and 1 too.
                low = least if least > 2 or least == most else min(0, least)
                high = np.inf if most is None else most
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
        feeds = dict(zip(self._names, map(to_numpy, fed), strict=True))
        results = iter(self.session.run(None, feeds))
        device = next((x.device for x in fed if isinstance(x, torch.Tensor)), "cpu")

        def result(argument: Any) -> Any:
            if isinstance(argument, ConstantArgument):
                return argument.value
            array = next(results)
            is_tensor = isinstance(argument, TensorArgument)
            return to_torch(array).to(device) if is_tensor else array.item()

        return list(map(result, self._outputs))


def _trace(module: Any, arguments: Any, keywords: dict[str, Any], dynamic_shapes: Any) -> Any:
    """The first and quick step of `torch.onnx.export`, which tells what the module computes."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    shapes, errors = convert_str_to_export_dim(dynamic_shapes)[0], []
    for strategy in CAPTURE_STRATEGIES:
        with torch.no_grad():
            traced = strategy(verbose=False)(module, arguments, keywords, shapes)
        if traced.exported_program is not None:
            return traced.exported_program
        errors.append(traced.exception)
    problem = f"PyTorch could not export the module: {first_cause(errors[0])}"
    raise UnsupportedError(problem) from errors[0]


def _translation(program: Any, dynamic_shapes: Any, cache: DiskCache, name: str) -> Translation:
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    kinds = [(x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in values]
    specs = program.graph_signature, program.range_constraints
    key = fingerprint(program.graph_module, str(specs), kinds, dynamic_shapes)
    if key and (found := Translation.load(cache, key)):
        return found
    with exporting(name):
        translation = translate_program(program, dynamic_shapes)
    if key:
        translation.save(cache, key)
    return translation


def _filled(model: Model, weights: Mapping[str, Any]) -> Model:
    """With a copy of each weight. Tied ones share theirs."""
    copies: dict[object, Array] = {}

    def copy(weight: Any) -> Array:
        key = weight.data_ptr(), weight.dtype, weight.shape, weight.stride()
        if key not in copies:
            copies[key] = to_numpy(weight).copy()
        return copies[key]

    ports = (port.name for port in model.graph.inputs if port.name.startswith(WEIGHT))
    arrays = {name: copy(weights[name.removeprefix(WEIGHT)]) for name in ports}
    model.graph = with_weights(model.graph, arrays)
    return model
