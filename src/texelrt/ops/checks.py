"""Checks of a node's inputs and attributes, which turn a malformed model into a clear error."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import onnx

from texelrt.errors import InputError, ModelError
from texelrt.graph.model import Node
from texelrt.graph.ports import element_dtype
from texelrt.graph.schemas import find_schema
from texelrt.ops.table import OPS, Call, Lowering
from texelrt.primitives.compose import axis_of, broadcast_shapes, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import DType
from texelrt.sizes.size import Dim

_T = TypeVar("_T")
# Runtimes disagree on whether any other value than 0 or 1 turns these on.
_SWITCHES = frozenset(
    """allowzero ceil_mode count_include_pad exclusive interleaved is_causal keepdims largest
    noop_with_empty_axes reverse select_last_index sorted training_mode""".split()  # noqa: SIM905
)


def check_types(node: Node, inputs: Sequence[Tensor | None]) -> None:
    """Holds the inputs to ONNX's schema, so that no lowering needs to."""
    dtypes = tuple(None if x is None else x.dtype for x in inputs)
    if fault := _type_fault(node.op_type, node.domain, node.opset, dtypes):
        raise ModelError(fault)
    for name in () if node.domain else _SWITCHES.intersection(node.attributes):
        if node.attributes[name] not in (0, 1):
            raise ModelError(f"{name} is {node.attributes[name]!r}, but must be 0 or 1")


@lru_cache(maxsize=4096)
def _type_fault(op_type: str, domain: str, opset: int, dtypes: tuple[DType | None, ...]) -> str:
    schema: Any = find_schema(op_type, domain, opset)
    if schema is None:
        return _count_fault(OPS[domain, op_type].lower, dtypes)
    # A type that a later opset allows has a clear meaning in this one too.
    newest: Any = find_schema(op_type, domain, onnx.defs.onnx_opset_version())
    later = {formal.name: formal.types for formal in newest.inputs}
    formals = schema.inputs
    bound: dict[str, DType] = {}
    for at, dtype in enumerate(dtypes):
        formal = formals[min(at, len(formals) - 1)]
        if dtype is None:
            if formal.is_homogeneous and formal.option == type(formal.option).Variadic:
                return f"its input {at} has no name"
            continue
        name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
        if f"tensor({name})" not in {*formal.types, *later.get(formal.name, ())}:
            return f"its input {formal.name!r} cannot be of the type {dtype}"
        first = bound.setdefault(formal.type_str, dtype)
        if formal.is_homogeneous and first != dtype:
            return f"its inputs have different types, {first} and {dtype}"
    return ""


def _count_fault(lower: Lowering, dtypes: tuple[DType | None, ...]) -> str:
    """For an op that ONNX does not define, the lowering's signature stands in for a schema."""
    formals = list(inspect.signature(lower).parameters.values())[1:]
    if formals and formals[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        formals.pop()
    elif len(dtypes) > len(formals):
        return f"it takes at most {len(formals)} inputs"
    for at, formal in enumerate(formals):
        omitted = at < len(dtypes) and dtypes[at] is None and "None" not in formal.annotation
        if formal.default is formal.empty and (omitted or at >= len(dtypes)):
            return f"it lacks its input {at}"
    return ""


def choice(call: Call, name: str, default: Any, meanings: Mapping[Any, _T]) -> _T:
    """What an attribute with a few allowed values stands for."""
    value = call.attribute(name, default)
    if value not in meanings:
        raise ModelError(f"{name} is {value!r}, but must be {' or '.join(map(repr, meanings))}")
    return meanings[value]


def one_of(call: Call, name: str, *names: str) -> str:
    """A text attribute, whose default is the first of `names`."""
    return choice(call, name, names[0], {value: value for value in names})


def result_dtype(call: Call, name: str, default: DType) -> DType:
    """The element type that an attribute asks for."""
    code = call.attribute(name, None)
    return default if code is None else element_dtype(code, "the result")


def single(x: Tensor, what: str) -> Tensor:
    """Exporters write a scalar with the shape [1] as well."""
    if x.size != 1:
        raise InputError(f"{what} must be one value, not of the shape {show(x.shape)}")
    return x


def scalar(x: Tensor, what: str) -> Expr:
    return single(x, what)[[0] * x.rank]


def check_rank(x: Tensor, what: str, least: int) -> None:
    if x.rank < least:
        raise InputError(f"{what} must have rank {least} or more, not the shape {show(x.shape)}")


def of_rank(x: Tensor, name: str, *ranks: int) -> Tensor:
    if x.rank not in ranks:
        raise InputError(f"{name} takes rank {' or '.join(map(str, ranks))}, not {show(x.shape)}")
    return x


def check_shape(x: Tensor | None, shape: Sequence[Dim], what: str) -> None:
    if x is not None and x.shape != tuple(shape):
        raise InputError(f"{what} must have the shape {show(shape)}, not {show(x.shape)}")


def check_broadcasts(small: Tensor, onto: Tensor, what: str) -> None:
    if small.rank > onto.rank or broadcast_shapes(small.shape, onto.shape) != onto.shape:
        raise InputError(f"{what}, {show(small.shape)}, does not broadcast to {show(onto.shape)}")


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise InputError(f"the axes {list(axes)} name one axis twice")
    return found
