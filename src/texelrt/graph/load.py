"""Loads a model from wherever it is."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from texelrt.errors import ModelError
from texelrt.graph import files
from texelrt.graph.model import Model
from texelrt.graph.order import check_closed
from texelrt.graph.reader import Namespace, Reader
from texelrt.graph.schemas import read_opsets
from texelrt.graph.tensors import Tensors
from texelrt.limits import check_shape

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


def load_model(source: Source, weights: Mapping[str, NDArray[Any]] | None = None) -> Model:
    """Reads and checks a path, "hf://owner/repo/path.onnx", bytes or a ModelProto.

    `weights` take the place of the initializers of their names, and are not copied.
    """
    file = _open(source)
    proto = file.proto
    if not proto.HasField("graph"):
        raise ModelError("the model has no graph: it is not an ONNX model, or is cut off")
    if not proto.opset_import:  # they follow the graph in a file
        raise ModelError("the model imports no opset: it is not an ONNX model, or is cut off")
    opsets = read_opsets(proto.opset_import)
    tensors = Tensors(file.locate, weights)
    reader = Reader(tensors, proto.functions)
    graph = reader.graph(proto.graph, Namespace(opsets), file.weights)
    if not graph.outputs:
        raise ModelError("the model has no outputs")
    if not all(port.name for port in graph.inputs + graph.outputs):
        raise ModelError("an input or output of the model has no name")
    for port in graph.inputs:
        if not port.type:
            raise ModelError(f"the model declares no type for its input {port.name!r}")
        # Only inputs are held to their shapes. The others' are often stale, and nothing needs them.
        sizes = [size if isinstance(size, int) else 1 for size in port.shape or ()]
        check_shape(f"the value {port.name!r}", sizes)
    check_closed(graph)
    if 0 < proto.ir_version < 4:  # such files had to list every weight as an input
        graph.optional_inputs = []
    return Model(graph, opsets, _header(proto), tensors.paths)


def _open(source: Source) -> files.ModelFile:
    if isinstance(source, onnx.ModelProto):
        return files.ModelFile(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return files.read_bytes(bytes(source))
    if isinstance(source, str) and source.startswith(files.HUB):
        return files.read_hub(source)
    if isinstance(source, str | os.PathLike):
        return files.read_path(Path(os.fsdecode(source)).absolute())
    raise ModelError(
        f"a model is a path, an hf:// address, bytes or an onnx.ModelProto, "
        f"not {type(source).__name__}"
    )


def _header(proto: onnx.ModelProto) -> onnx.ModelProto:
    def lenient(value: str | bytes) -> str:
        """A description in another encoding is no reason to refuse a model."""
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return onnx.ModelProto(
        ir_version=proto.ir_version,
        opset_import=proto.opset_import,
        producer_name=lenient(proto.producer_name),
        producer_version=lenient(proto.producer_version),
        domain=lenient(proto.domain),
        model_version=proto.model_version,
        doc_string=lenient(proto.doc_string),
        metadata_props=proto.metadata_props,
        graph=onnx.GraphProto(
            name=lenient(proto.graph.name), doc_string=lenient(proto.graph.doc_string)
        ),
    )
