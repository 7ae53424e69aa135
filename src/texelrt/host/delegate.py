"""Hands single nodes to onnxruntime's CPU kernels, where it is installed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from texelrt.errors import InputError, ModelError, TexelError, UnsupportedError
from texelrt.graph.convert import has_function, model_proto, node_proto
from texelrt.graph.model import Node, Port
from texelrt.graph.order import subgraphs
from texelrt.graph.ports import port_proto
from texelrt.graph.schemas import find_schema

_PROVIDER = "CPUExecutionProvider"
_FAILURES = ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException")
# Its Python interface has no arrays of these.
_EXOTIC = re.compile(r"bfloat16|float[468]|int[24]\b|complex")


class Delegate:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self.declared: dict[str, Port] = {}  # a dict or an empty list does not show its type
        self._sessions: dict[Hashable, Any] = {}  # or the error that opening one gave

    @cached_property
    def _library(self) -> Any:
        """Its compiled module, whose classes stay when `texelrt.compat` replaces the package's."""
        # Its makers collect usage data by default, and our user did not ask to start it.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime.capi._pybind_state as library
        except ImportError:
            return None
        return library if hasattr(library, "get_all_opkernel_def") else None  # not the stand-in

    @property
    def installed(self) -> bool:
        return self._library is not None

    @cached_property
    def _kernels(self) -> dict[tuple[str, str], set[str]]:
        """The types that each op takes or gives."""
        found: dict[tuple[str, str], set[str]] = {}
        for each in self._library.get_all_opkernel_def():
            if each.provider == _PROVIDER:
                types = found.setdefault((each.domain, each.op_name), set())
                types.update(*each.type_constraints.values())
        return found

    def knows(self, node: Node, float64: bool = False) -> bool:
        """Whether it has the op, in some forms at least."""
        if not self.installed:
            return False
        types = self._kernels.get((node.domain, node.op_type))
        return has_function(node) or (
            types is not None and (not float64 or "tensor(double)" in types)
        )

    def run(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        if not self.knows(node):
            raise UnsupportedError("onnxruntime does not have it" if self.installed else "")
        ports = [self._port(name, value) for name, value in values.items()]
        key = node, *ports
        if key not in self._sessions:
            try:
                self._sessions[key] = self._open(node, ports)
            except TexelError as error:
                self._sessions[key] = error.with_traceback(None)
        session = self._sessions[key]
        if isinstance(session, TexelError):
            raise type(session)(*session.args)
        names = list(filter(None, node.outputs))
        with self._failing_as(InputError):
            return dict(zip(names, session.run(names, dict(values), None), strict=True))

    def _port(self, name: str, value: Any) -> Port:
        if isinstance(value, np.ndarray):
            return Port(name, _spelled(value), value.dtype, None)
        if name in self.declared:
            return self.declared[name]
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return Port(name, f"seq({_spelled(value[0])})", None, None)
        raise UnsupportedError(f"the type of {name!r} is not known")

    def _open(self, node: Node, ports: list[Port]) -> Any:
        library, results = self._library, filter(None, node.outputs)
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        if node.op_type == "StringNormalizer" and sys.platform == "linux":
            # Its default, en_US.UTF-8, has the same cases, and most containers lack it.
            node = replace(node, attributes={"locale": "C.UTF-8"} | node.attributes)
        graph = helper.make_graph([node_proto(node)], "host", list(map(port_proto, ports)), outputs)
        model = model_proto(graph, self._imports(node))
        options = library.SessionOptions()
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # There is a session for each node, and none should keep threads or memory.
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        with self._failing_as(ModelError):
            session = library.InferenceSession(options, model.SerializeToString(), False, False)
            session.initialize_session([_PROVIDER], [{}], set())
        for port in (*ports, *session.outputs_meta):
            if _EXOTIC.search(port.type):
                raise UnsupportedError(f"onnxruntime has no arrays of {port.type}")
        return session

    def _imports(self, node: Node) -> dict[str, int]:
        """The oldest opset with the node's meaning, since onnxruntime may lag behind the file."""
        if any(subgraphs(node)):
            return {**self._opsets, node.domain: node.opset}
        schema = find_schema(node.op_type, node.domain, node.opset)
        since = schema.since_version if schema else node.opset
        return {"": 21, node.domain: since if node.domain else max(since, 7)}

    @contextmanager
    def _failing_as(self, kind: type[TexelError]) -> Iterator[None]:
        failures = tuple(getattr(self._library, name) for name in _FAILURES)
        try:
            yield
        except (*failures, RuntimeError, TypeError, ValueError) as error:
            text = " ".join(str(error).split())
            lacks = isinstance(error, self._library.NotImplemented) or re.search(
                "(?i)not (yet )?(implemented|supported)|does not support|opset", text
            )
            raise (UnsupportedError if lacks else kind)(f"onnxruntime says: {text}") from None


def _spelled(array: np.ndarray[Any, Any]) -> str:
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
