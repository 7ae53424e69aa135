"""Checks opsets and nodes against ONNX's operator schemas."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import onnx
from onnx import defs

from texelrt.errors import ModelError
from texelrt.flags import suggest
from texelrt.graph.model import Node
from texelrt.graph.ports import text

OLDEST_OPSET = 7
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")  # name an element type
_NEWEST = {"": defs.onnx_opset_version(), "ai.onnx.ml": defs.onnx_ml_opset_version()}
# onnxruntime takes a domain that a model does not import at its newest, and its tools rely on that.
IMPLIED_OPSETS = {**_NEWEST, "com.microsoft": 1, "com.microsoft.nchwc": 1, "texelrt": 1}


def read_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {read_domain(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        what = f"the model imports opset {version} of {domain or 'ai.onnx'!r}"
        if not 0 < version < 2**31:
            raise ModelError(f"{what}, which does not exist")
        if version > _NEWEST.get(domain, version):
            raise ModelError(
                f"{what}, and the newest known is {_NEWEST[domain]}; "
                "upgrade texelrt and onnx, or export with an older opset"
            )
    return opsets


@lru_cache(maxsize=4096)
def find_schema(op_type: str, domain: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return None


@dataclass(frozen=True)
class Signature:
    """What is checked of a schema, whose own properties are rebuilt on every access."""

    inputs: range
    outputs: range
    required_inputs: dict[int, str]
    attribute_types: dict[str, int]
    required_attributes: list[str]
    outdated: bool


@lru_cache(maxsize=4096)
def signature(op_type: str, domain: str, opset: int) -> Signature | None:
    schema: Any = find_schema(op_type, domain, opset)
    if schema is None:
        return None
    supported = schema if domain else find_schema(op_type, "", max(opset, OLDEST_OPSET))
    single = defs.OpSchema.FormalParameterOption.Single
    return Signature(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        {i: formal.name for i, formal in enumerate(schema.inputs) if formal.option == single},
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
        [name for name, attribute in schema.attributes.items() if attribute.required],
        supported is None or supported.since_version != schema.since_version,
    )


def check_node(node: Node, attribute_types: Mapping[str, int]) -> None:
    """An op without a schema passes, so that all unsupported ops can be named at once later."""
    expected = signature(node.op_type, node.domain, node.opset)
    if expected is None:
        return
    if expected.outdated:
        raise ModelError(
            f"{node.label} is of opset {node.opset}, and its definition changed by opset "
            f"{OLDEST_OPSET}, the oldest supported; update the model with onnx.version_converter"
        )
    _check_count(node, "inputs", len(node.inputs), expected.inputs)
    _check_count(node, "outputs", len(node.outputs), expected.outputs)
    for index, name in expected.required_inputs.items():
        if index >= len(node.inputs) or not node.inputs[index]:
            raise ModelError(f"{node.label} lacks its required input {name!r}")
    for name, kind in attribute_types.items():
        _check_attribute(node, name, kind, expected.attribute_types)
    for name in expected.required_attributes:
        if name not in attribute_types:
            raise ModelError(f"{node.label} lacks its required attribute {name!r}")


def _check_count(node: Node, what: str, count: int, allowed: range) -> None:
    if count in allowed:
        return
    low, high = allowed[0], allowed[-1]
    takes = low if low == high else f"at least {low}" if count < low else f"at most {high}"
    raise ModelError(f"the number of {what} of {node.label} is {count}, but must be {takes}")


def _check_attribute(node: Node, name: str, kind: int, known: Mapping[str, int]) -> None:
    if name in known and kind != known[name]:
        spell = onnx.AttributeProto.AttributeType.Name
        raise ModelError(
            f"the attribute {name!r} of {node.label} is {spell(kind)}, "
            f"but must be {spell(known[name])}"
        )
    # ONNX's checker makes the same two exceptions.
    if name not in known and not name.startswith("__") and node.op_type != "LayerNormalization":
        cure = suggest(name, known) if known else "it takes none"
        raise ModelError(f"{node.label} has no attribute {name!r} in opset {node.opset}; {cure}")
