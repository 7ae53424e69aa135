"""The declared types of a graph's inputs and outputs, to and from ONNX."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

from texelrt.errors import ModelError
from texelrt.graph.model import Port

# What exporters write for a size that they do not know. Two such sizes need not be equal.
_UNNAMED = ("", "?", "-1", "None")


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    if isinstance(value, bytes):
        raise ModelError(f"the model is damaged: {value[:40]!r} is not UTF-8")
    return value


def element_dtype(code: int, what: str) -> np.dtype[Any]:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ModelError(f"{what} has the unknown element type {code}") from None


def read_port(name: str, proto: onnx.TypeProto) -> Port:
    what, tensor = f"the value {name!r}", proto.tensor_type
    dtype = element_dtype(tensor.elem_type, what) if tensor.elem_type else None
    shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    spellings = tuple(dim.dim_param for dim in tensor.shape.dim)
    return Port(name, _spell(proto, what), dtype, shape, spellings)


def port_proto(port: Port) -> onnx.ValueInfoProto:
    if port.dtype is None:
        return helper.make_value_info(port.name, _type_proto(port.type))
    code = helper.np_dtype_to_tensor_dtype(port.dtype)
    return helper.make_tensor_value_info(port.name, code, port.shape)


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _UNNAMED else text(dim.dim_param)


def _spell(proto: onnx.TypeProto, what: str) -> str:
    """The type as onnxruntime writes it, or "" where none is declared."""

    def element(code: int) -> str:
        element_dtype(code, what)
        return str(onnx.TensorProto.DataType.Name(code)).lower()

    match proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type:
            return f"tensor({element(proto.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(proto.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_spell(proto.sequence_type.elem_type, what)})"
        case "optional_type":
            return f"optional({_spell(proto.optional_type.elem_type, what)})"
        case "map_type":
            value = _spell(proto.map_type.value_type, what)
            return f"map({element(proto.map_type.key_type)},{value})"
    return ""


def _type_proto(spelling: str) -> onnx.TypeProto:
    kind, _, inner = spelling.removesuffix(")").partition("(")
    code = onnx.TensorProto.DataType.Value
    match kind:
        case "tensor":
            return helper.make_tensor_type_proto(code(inner.upper()), None)
        case "sparse_tensor":
            return helper.make_sparse_tensor_type_proto(code(inner.upper()), None)
        case "seq":
            return helper.make_sequence_type_proto(_type_proto(inner))
        case "optional":
            return helper.make_optional_type_proto(_type_proto(inner))
        case "map":
            key, _, value = inner.partition(",")
            return helper.make_map_type_proto(code(key.upper()), _type_proto(value))
    return onnx.TypeProto()
