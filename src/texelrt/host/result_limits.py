"""Refuses a node on the host whose result would be over the limits, before it allocates."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx

from texelrt import limits
from texelrt.errors import InputError
from texelrt.graph.convert import node_proto
from texelrt.graph.model import Node
from texelrt.graph.schemas import find_schema

_SIZED_BY_VALUES = frozenset(
    """AffineGrid BlackmanWindow CenterCropPad Col2Im ConstantOfShape DFT Expand HammingWindow
    HannWindow MaxUnpool MelWeightMatrix OneHot Pad Range Resize STFT Tile Upsample""".split()  # noqa: SIM905
)
_MOST_VALUES = 64
_REJECTIONS = onnx.checker.ValidationError, onnx.shape_inference.InferenceError


class ResultLimits:
    def __init__(self) -> None:
        self._passed: dict[Node, Hashable] = {}

    def check(self, node: Node, values: Mapping[str, Any]) -> None:
        if not all(isinstance(x, np.ndarray) for x in values.values()):
            return
        sized = node.op_type in _SIZED_BY_VALUES
        small = {n: x for n, x in values.items() if sized and x.size <= _MOST_VALUES}
        key = (*(x.shape for x in values.values()), *(x.tobytes() for x in small.values()))
        if self._passed.get(node) != key:
            for shape in _shapes(node, values, small):
                what = f"the result of {node.label}"
                limits.check_shape(what, shape, InputError, limits.MAX_COMPUTED_RANK)
            self._passed[node] = key


def _shapes(node: Node, values: Mapping[str, Any], small: Mapping[str, Any]) -> list[list[int]]:
    """As far as ONNX can tell. A size that it cannot tell counts as 1."""
    schema = find_schema(node.op_type, node.domain, node.opset)
    if schema is None or node.captures:
        return []
    try:
        kinds = {
            name: onnx.helper.make_tensor_type_proto(
                onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in values.items()
        }
        data = {name: onnx.numpy_helper.from_array(x) for name, x in small.items()}
        found = onnx.shape_inference.infer_node_outputs(schema, node_proto(node), kinds, data)
    except (*_REJECTIONS, LookupError, RuntimeError, TypeError, ValueError):
        return []  # the node's own run says what is wrong with its inputs
    return [
        [dim.dim_value if dim.HasField("dim_value") else 1 for dim in kind.tensor_type.shape.dim]
        for kind in found.values()
    ]
