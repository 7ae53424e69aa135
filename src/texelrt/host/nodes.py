"""Runs single nodes on the host: with ONNX's reference implementation, where that is right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx

import texelrt.ops  # noqa: F401  (fills the table)
from texelrt.errors import InputError, ModelError, UnsupportedError
from texelrt.graph.convert import node_proto
from texelrt.graph.model import Node
from texelrt.host.interpret import Interpreter
from texelrt.host.reference_faults import OWN, is_faulty
from texelrt.host.result_limits import ResultLimits
from texelrt.ops.table import OPS
from texelrt.primitives.types import DType, has_gpu_form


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


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except (InputError, ModelError) as error:
        raise type(error)(f"{node.label}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # Lowerings name the usual mistakes. This is for inputs that break ONNX's rules otherwise.
        raise ModelError(
            f"{node.label} has inputs or attributes that do not suit: {error}"
        ) from error


class Host:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._limits = ResultLimits()
        self._evaluators: dict[Node, Any] = {}

    def can_run(self, node: Node) -> bool:
        return (node.domain, node.op_type) in OPS or self._has_reference(node)

    def _has_reference(self, node: Node) -> bool:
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
        self._limits.check(node, values)
        inputs = [values[name] if name else None for name in node.inputs]
        if not node.domain and node.op_type in OWN:
            return {node.outputs[0]: OWN[node.op_type](*inputs)}
        held = all(isinstance(x, np.ndarray) and has_gpu_form(x.dtype) for x in values.values())
        lowers = held and (node.domain, node.op_type) in OPS and not node.captures
        with blaming(node):
            refers = self._has_reference(node) and not is_faulty(node, inputs)
        if refers:
            try:
                return self._refer(node, values)
            except InputError:  # it also fails on some inputs that are valid
                if not lowers:
                    raise
                with suppress(UnsupportedError):
                    return self._interpret(node, values)
                raise
        if not lowers:
            raise UnsupportedError(f"{node.label} has no implementation for these inputs")
        try:
            return self._interpret(node, values)
        except UnsupportedError as error:
            raise UnsupportedError(f"{node.label} has no implementation: {error}") from None

    def _interpret(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        with blaming(node):
            return Interpreter(self.run).run(node, values)

    def _refer(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator(node).run(None, dict(values))
        except Exception as error:  # the reference raises every kind for inputs that do not suit
            raise InputError(f"{node.label} failed on the host: {error}") from error
        results = [np.asarray(x) if isinstance(x, np.generic) else x for x in results]
        return dict(zip(filter(None, node.outputs), results, strict=False))
