"""Binds the arguments of a Python call to an op's inputs, by ONNX's schema for it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

import texelrt.ops  # noqa: F401  (fills the table)
from texelrt.errors import InputError
from texelrt.flags import suggest
from texelrt.graph.schemas import TYPE_ATTRIBUTES, find_schema
from texelrt.ops.table import OPS, PRIVATE
from texelrt.primitives.types import Array, DType
from texelrt.tensors.dispatch import ints, op
from texelrt.tensors.held import Held, host_array
from texelrt.tensors.integers import TracedInt, is_integer
from texelrt.tensors.operators import Operator, standard

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z][A-Z])(?=[A-Z][a-z])")
_REDUCERS = ("Sum", "Mean", "Max", "Min")  # by their names only
_KEYWORDS = ("and", "or", "not")


@cache
def operators() -> dict[str, Operator]:
    """By function name: each op that has a lowering or a function body, and takes no graph."""
    schemas: Sequence[Any] = defs.get_all_schemas()
    bodies = {
        ("", schema.name)
        for schema in schemas
        if not schema.domain and (schema.has_function or schema.has_context_dependent_function)
    }
    found: dict[str, Operator] = {}
    for domain, op_type in sorted({key for key in OPS if key[0] != "texelrt"} | bodies):
        operator = Operator(op_type, domain, 1) if domain else standard(op_type)
        schema: Any = find_schema(op_type, domain, operator.opset)
        if domain == PRIVATE or (schema and not _takes_tensors(schema)):
            continue
        name = _WORD_BREAK.sub("_", op_type.replace("NaN", "Nan")).lower()
        found.setdefault(name + "_" * (name in _KEYWORDS), operator)
    return found


def _takes_tensors(schema: Any) -> bool:
    kinds = (int(attribute.type) for attribute in schema.attributes.values())
    return onnx.AttributeProto.GRAPH not in kinds and all(
        any(kind.startswith("tensor") for kind in formal.types)
        for formal in (*schema.inputs, *schema.outputs)
    )


class Binder:
    """An op from outside the standard has no schema: its inputs go by position, as they are."""

    def __init__(self, operator: Operator) -> None:
        self._op_type = operator.op_type
        schema: Any = find_schema(operator.op_type, operator.domain, operator.opset)
        formals = schema.inputs if schema else []
        self.inputs: list[str] = [formal.name for formal in formals]
        self.attributes: list[str] = sorted(schema.attributes) if schema else []
        self._outputs: int = max(1, schema.min_output) if schema else 1
        self._variables = [formal.type_str for formal in formals]
        self._allowed = [_dtypes(formal.types) for formal in formals]
        self._variadic = bool(formals) and formals[-1].option == type(formals[-1].option).Variadic
        self._names = [*self.inputs, *self.attributes, "outputs"] if schema else []
        self._spelling = {name.lower(): name for name in self.inputs}

    def bind(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[Held | Array | None], dict[str, Any], int]:
        """The operands, the attributes and the number of outputs."""
        given, attributes = self._spread(arguments), {}
        for name, value in keywords.items():
            name = self._spelling.get(name.lower(), name) if name not in self._names else name
            if self._names and name not in self._names:
                raise InputError(self._unknown(name))
            if name in self.inputs:
                at = self.inputs.index(name)
                if at < len(given) and given[at] is not None:
                    raise InputError(f"{self._op_type} got its input {name!r} twice")
                given += [None] * (at + 1 - len(given))
                given[at : at + 1] = self._spread([value], at)
            elif name != "outputs" and value is not None:
                attributes[name] = _attribute(name, value)
        if self._op_type in _REDUCERS and self._meant_to_reduce(arguments):
            warnings.warn(self._not_a_reduction(), stacklevel=3)
        operands = self._typed(given)
        outputs = keywords.get("outputs") or attributes.get("num_outputs") or self._outputs
        if self._op_type == "Split" and len(operands) > 1 and operands[1] is not None:
            outputs = operands[1].size
        if not isinstance(outputs, int) or outputs < 1:
            raise InputError(f"the number of outputs cannot be {outputs!r}")
        return operands, attributes, outputs

    def _spread(self, values: Sequence[Any], at: int = 0) -> list[Any]:
        """An op that takes any number of inputs takes one list of tensors or arrays for them."""
        if self._variadic and at + len(values) == len(self.inputs):
            if isinstance(values[-1], list | tuple) and any(map(_is_array, values[-1])):
                return [*values[:-1], *values[-1]]
        return list(values)

    def _meant_to_reduce(self, arguments: Sequence[Any]) -> bool:
        """One input alone, or one with an int that could be an axis of it."""
        if len(arguments) != 2 or not is_integer(arguments[1]):
            return len(arguments) == 1 and len(self._spread(arguments)) == 1
        rank = np.ndim(arguments[0])
        return bool(-rank <= arguments[1] < rank)

    def _unknown(self, name: str) -> str:
        cure = suggest(name, self._names)
        if self._op_type in _REDUCERS and name in ("axis", "axes", "keepdims"):
            cure = self._not_a_reduction()
        return f"{self._op_type} has no input or attribute {name!r}; {cure}"

    def _not_a_reduction(self) -> str:
        name = self._op_type.lower()
        return (
            f"{name} is ONNX's {self._op_type}, which combines its inputs element by element and "
            f"reduces nothing; to reduce, use reduce_{name} or texelrt.numpy.{name}"
        )

    def _typed(self, given: list[Any]) -> list[Held | Array | None]:
        """Numbers and lists take the type of the operands that they must agree with."""
        types: dict[str, DType] = {}
        operands = list(given)
        for at in sorted(range(len(given)), key=lambda at: _firmness(given[at]), reverse=True):
            if given[at] is None:
                continue
            if not self.inputs:
                operands[at] = given[at] if isinstance(given[at], Held) else host_array(given[at])
                continue
            formal = min(at, len(self.inputs) - 1)  # the last may repeat
            variable, allowed = self._variables[formal], self._allowed[formal]
            what = f"the input {self.inputs[formal]!r} of {self._op_type}"
            operand = operands[at] = _operand(given[at], types.get(variable), allowed, what)
            if operand.dtype not in allowed:
                names = ", ".join(sorted(dtype.name for dtype in allowed))
                raise InputError(f"{what} takes {names}; not {operand.dtype}")
            if types.setdefault(variable, operand.dtype) != operand.dtype:
                raise InputError(
                    f"{what} is {operand.dtype}, but must be {types[variable]} as the others are; "
                    "convert one with cast(x, to=...)"
                )
        return operands


def _is_array(value: Any) -> bool:
    return isinstance(value, Held | np.ndarray)


def _firmness(value: Any) -> int:
    """2 for what keeps its type; else floats come before integers."""
    if isinstance(value, Held | np.ndarray | np.generic):
        return 1 if value.dtype == np.float64 and not isinstance(value, Held) else 2
    return int(isinstance(value, float))


def _traced_sizes(value: Any) -> Held | None:
    """Under jit, an int or a list of them that is data."""
    numbers = value if isinstance(value, list | tuple) else [value]
    if not (any(isinstance(x, TracedInt) for x in numbers) and all(map(is_integer, numbers))):
        return None
    vector = ints(numbers)
    assert isinstance(vector, Held)
    return vector if numbers is value else op("Squeeze", vector)


def _operand(value: Any, dtype: DType | None, allowed: set[DType], what: str) -> Held | Array:
    if isinstance(value, Held):
        return value
    if (sizes := _traced_sizes(value)) is not None:
        usual = (sizes.dtype, *map(np.dtype, ("int32", "float32")))
        dtype = dtype or next((each for each in usual if each in allowed), sizes.dtype)
        return op("Cast", sizes, to=helper.np_dtype_to_tensor_dtype(dtype))
    array = host_array(value)
    if _firmness(value) == 2 or array.dtype.kind not in "biuf":
        return array
    if dtype is None:
        usual = (array.dtype, *map(np.dtype, ("float32", "int64", "int32")))
        dtype = next((each for each in usual if each in allowed), array.dtype)
    with np.errstate(all="ignore"):
        result: Array = np.asarray(value).astype(dtype)
    if dtype.kind in "biu" and not np.array_equal(result, value):
        raise InputError(f"{what} is {dtype} here, which cannot hold {value!r}")
    return result


def _attribute(name: str, value: Any) -> Any:
    if name in TYPE_ATTRIBUTES and not isinstance(value, int):
        try:
            return helper.np_dtype_to_tensor_dtype(np.dtype(value))
        except (TypeError, ValueError):
            raise InputError(f"{name} takes a type such as np.float32, not {value!r}") from None
    if isinstance(value, Held):
        return value.numpy()
    if isinstance(value, list | tuple):
        return [int(x) if isinstance(x, TracedInt) else x for x in value]
    return int(value) if isinstance(value, bool | TracedInt) else value


def _dtypes(kinds: Sequence[str]) -> set[DType]:
    names = (kind[7:-1].upper() for kind in kinds if kind.startswith("tensor("))
    return {helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(n)) for n in names}
