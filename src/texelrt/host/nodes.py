"""Runs single nodes on the host: by the first of several ways that has the node's form."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import onnx

import texelrt.ops  # noqa: F401  (fills the table)
from texelrt.errors import InputError, ModelError, TexelError, UnsupportedError
from texelrt.graph.model import Node, Port
from texelrt.host.containers import CONTAINER_OPS
from texelrt.host.delegate import Delegate
from texelrt.host.interpret import Interpreter
from texelrt.host.reference import Reference, is_right
from texelrt.host.result_limits import ResultLimits
from texelrt.ops.table import OPS
from texelrt.primitives.types import DType, has_gpu_form

_Way: TypeAlias = Callable[[Node, Mapping[str, Any]], dict[str, Any]]
_DOMAINS = ("ai.onnx.ml", "com.microsoft")  # that onnxruntime has, besides ONNX's own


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
    """A node with a GPU form keeps the meaning that it has there, and needs no onnxruntime."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._limits = ResultLimits()
        self._delegate, self._reference = Delegate(opsets), Reference(opsets)

    def declare(self, inputs: Sequence[Port]) -> None:
        self._delegate.declared = {port.name: port for port in inputs}

    def can_replace_gpu(self, node: Node, float64: bool = False) -> bool:
        """Whether it has a way to run the node other than by its lowering."""
        return _is_container_op(node) or is_right(node) or self._delegate.knows(node, float64)

    def cure(self, nodes: Sequence[Node]) -> str:
        """The end of a message that refuses these nodes."""
        may_help = any(node.domain.startswith(_DOMAINS) or not node.domain for node in nodes)
        if self._delegate.installed or not may_help:
            return ""
        return "; with onnxruntime the host runs more: pip install onnxruntime"

    def run(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        self._limits.check(node, values)
        with blaming(node):
            if _is_container_op(node):
                inputs = (values[name] if name else None for name in node.inputs)
                return {node.outputs[0]: CONTAINER_OPS[node.op_type](node, *inputs)}
            failures: list[TexelError] = []
            for way in self._ways(node, values):
                try:
                    return way(node, values)
                except (UnsupportedError, InputError, ModelError) as error:
                    failures.append(error)
                    if way == self._interpret and not isinstance(error, UnsupportedError):
                        raise  # the lowering's verdict is final, as it is on a GPU
            for failure in failures:
                if not isinstance(failure, UnsupportedError):
                    raise failure
        reasons = "".join(f"; {failure}" for failure in failures if str(failure))
        kinds = dict.fromkeys(str(getattr(x, "dtype", type(x).__name__)) for x in values.values())
        raise UnsupportedError(
            f"{node.label} is not supported in this form, for inputs of "
            f"{', '.join(kinds).replace('object', 'strings') or 'no type'}"
            f"{reasons}{self.cure([node])}"
        )

    def _ways(self, node: Node, values: Mapping[str, Any]) -> list[_Way]:
        held = all(isinstance(x, np.ndarray) and has_gpu_form(x.dtype) for x in values.values())
        if held and (node.domain, node.op_type) in OPS and not node.captures:
            return [self._reference.run, self._interpret, self._delegate.run]
        if node.op_type == "Identity":  # of any container, with no copy
            return [self._reference.run]
        return [self._delegate.run, self._reference.run]

    def _interpret(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        return Interpreter(self.run).run(node, values)


def _is_container_op(node: Node) -> bool:
    return not node.domain and node.op_type in CONTAINER_OPS
