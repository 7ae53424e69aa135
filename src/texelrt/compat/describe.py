"""A model as onnxruntime describes it, and the profile that it writes."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx

from texelrt.compat.reuse import Opened
from texelrt.graph.model import Port
from texelrt.session import NodeArg


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata(header: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        header.producer_name,
        header.graph.name,
        header.domain,
        header.doc_string,
        header.graph.doc_string,
        header.model_version,
        {entry.key: entry.value for entry in header.metadata_props},
    )


def described(port: Port, sizes: Mapping[str, int]) -> NodeArg:
    """`sizes` are those that the options fix."""
    shape = [sizes.get(size, size) if isinstance(size, str) else size for size in port.shape or ()]
    if len(port.spellings) == len(shape):  # programs take a string to mean that a size is free
        pairs = zip(shape, port.spellings, strict=True)
        shape = [sizes.get(word, word) if size is None and word else size for size, word in pairs]
    return NodeArg(port.name, port.type, shape)


class Output(NodeArg):
    """onnxruntime adds what it can infer to what is declared. Few programs look, so this waits."""

    def __init__(self, opened: Opened, at: int, sizes: Mapping[str, int]) -> None:
        port = opened.model.graph.outputs[at]
        vars(self).update(name=port.name, _port=port, _source=(opened, at, sizes))

    @cached_property
    def _whole(self) -> NodeArg:
        port, (opened, at, sizes) = vars(self)["_port"], vars(self).pop("_source")
        if port.type and port.shape is not None and all(isinstance(n, int) for n in port.shape):
            return described(port, sizes)
        found = opened.inferred[at]
        if found.dtype is not None and not port.type:
            name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(found.dtype))
            found = Port(found.name, f"tensor({name.lower()})", found.dtype, found.shape)
        return described(replace(found, spellings=port.spellings), sizes)

    @property
    def type(self) -> str:
        return str(vars(self)["_port"].type or self._whole.type)

    @property
    def shape(self) -> list[int | str | None]:
        return self._whole.shape

    def __repr__(self) -> str:
        return repr(self._whole)

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeArg, (self.name, self.type, self.shape)


class Trace:
    """The times of a session's runs, in the format of onnxruntime's profiles."""

    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start % 10**9}.json"
        self._events: list[str] = []

    def add(self, name: str, start: int) -> None:
        times = {"dur": (time.time_ns() - start) // 1000, "ts": (start - self.start) // 1000}
        place = {"cat": "Session", "pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append(json.dumps({**place, **times, "ph": "X", "name": name, "args": {}}))

    def write(self) -> str:
        with open(self._path, "w", encoding="ascii") as file:
            file.write("[\n" + ",\n".join(self._events) + "\n]\n")
        return self._path
