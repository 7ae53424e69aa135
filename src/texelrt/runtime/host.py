"""Runs single nodes with ONNX's reference implementation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from texelrt.errors import InputError, UnsupportedError
from texelrt.graph.convert import node_proto
from texelrt.graph.model import Node
from texelrt.primitives.types import DType


def node_reads(node: Node) -> list[str]:
    return list(dict.fromkeys(name for name in (*node.inputs, *node.captures) if name))


def on_host(value: Any) -> Any:
    return value.numpy() if hasattr(value, "storage") else value


def type_proto(dtype: DType | None = None, shape: Sequence[object] = ()) -> onnx.TypeProto:
    if dtype is None:
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    dims = [dim if isinstance(dim, int) else None for dim in shape]
    return onnx.helper.make_tensor_type_proto(element, dims)


class Host:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._evaluators: dict[Node, Any] = {}

    def can_run(self, node: Node) -> bool:
        try:
            self._evaluator(node)
        except UnsupportedError:
            return False
        return True

    def _evaluator(self, node: Node) -> Any:
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        if node not in self._evaluators:
            inputs, outputs = (
                [onnx.ValueInfoProto(name=name) for name in names if name]
                for names in (node_reads(node), node.outputs)
            )
            graph = onnx.helper.make_graph([node_proto(node)], "host", inputs, outputs)
            try:
                opsets = {**self._opsets, node.domain: node.opset}
                self._evaluators[node] = ReferenceEvaluator(graph, opsets=opsets)
            except (NotImplementedError, RuntimeError, ValueError, ImportError) as error:
                raise UnsupportedError(f"{node.label} has no implementation") from error
        return self._evaluators[node]

    def run(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        evaluator = self._evaluator(node)
        try:
            with np.errstate(all="ignore"):
                results = evaluator.run(None, dict(values))
        except Exception as error:  # the reference raises every kind for inputs that do not suit
            raise InputError(f"{node.label} failed on the host: {error}") from error
        results = [np.asarray(x) if isinstance(x, np.generic) else x for x in results]
        return dict(zip(filter(None, node.outputs), results, strict=False))
