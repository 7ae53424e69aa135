"""Reads a model's file, and finds the files of weights beside it.

Protobuf would copy every weight into its message and again out of it. So the outer levels of the
wire format are walked here, and each large weight goes from the file straight into its array.
"""

from __future__ import annotations

import io
import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from texelrt.errors import ModelError, UnsupportedError

HUB = "hf://"
# The keys of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data on the wire.
_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | 2 for number in (7, 5, 9))
_LARGE = 4096  # bytes; protobuf is quicker for less


@dataclass
class ModelFile:
    proto: onnx.ModelProto
    # Initializers that were taken out of `proto.graph`, each with its raw data if it has any.
    weights: list[tuple[onnx.TensorProto, NDArray[np.uint8] | None]] = field(default_factory=list)
    # Finds a file of external data by its location. None when the model has no folder.
    locate: Callable[[str], Path] | None = None


def read_bytes(data: bytes) -> ModelFile:
    return _read(io.BytesIO(data), "the data given as a model")


def read_path(path: Path) -> ModelFile:
    try:
        with path.open("rb") as stream:
            file = _read(stream, repr(str(path)))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read the model {str(path)!r}: {cause}") from None
    file.locate = lambda location: _beside(path, location)
    return file


def read_hub(address: str) -> ModelFile:
    file = read_path(download(address))
    file.locate = lambda location: download(f"{posixpath.dirname(address)}/{_relative(location)}")
    return file


def download(address: str) -> Path:
    """The cached copy of hf://owner/repo/path or hf://owner/repo@revision/path."""
    parts = address.removeprefix(HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{address!r} names no file; write hf://owner/repo/path.onnx")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError(
            "hf:// needs the extra 'hub'; install it with: pip install huggingface_hub"
        ) from None
    repository, _, revision = parts[1].partition("@")
    try:
        path = hf_hub_download(f"{parts[0]}/{repository}", parts[2], revision=revision or None)
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        raise ModelError(f"cannot download {address!r}: {' '.join(str(error).split())}") from error
    return Path(path)


def check_not_pointer(start: bytes, what: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{what} is a Git LFS pointer; fetch the real file with `git lfs pull`")


def _outside(location: str) -> ModelError:
    return ModelError(
        f"the external data {location!r} is outside the model's folder; keep it beside the model"
    )


def _relative(location: str) -> str:
    path = posixpath.normpath(location.replace("\\", "/"))
    if PureWindowsPath(path).anchor or path.split("/")[0] == ".." or "\0" in path:
        raise _outside(location)
    return path


def _beside(model: Path, location: str) -> Path:
    path = Path(os.path.realpath(model.parent / _relative(location)))
    # In the hub's cache the model and its data are both links into one folder of blobs.
    if not any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise _outside(location)
    return path


def _read(stream: BinaryIO, what: str) -> ModelFile:
    start = stream.read(64)
    check_not_pointer(start, what)
    if start.startswith(b"GGUF"):
        raise ModelError(f"{what} is a GGUF file, not ONNX; use `texelrt chat` or LanguageModel")
    size = stream.seek(0, os.SEEK_END)
    if size == 0:
        raise ModelError(f"{what} is empty")
    stream.seek(0)
    file = ModelFile(onnx.ModelProto())
    try:
        for end in _merge(stream, size, file.proto, _GRAPH):
            file.proto.graph.SetInParent()
            for tensor_end in _merge(stream, end, file.proto.graph, _INITIALIZER):
                file.weights.append(_read_weight(stream, tensor_end))
    except DecodeError:
        raise ModelError(
            f"{what} is not an ONNX model, or is cut off or damaged; export or download it again"
        ) from None
    return file


def _read_weight(stream: BinaryIO, end: int) -> tuple[onnx.TensorProto, NDArray[np.uint8] | None]:
    tensor, raw = onnx.TensorProto(), None
    for raw_end in _merge(stream, end, tensor, _RAW_DATA):
        raw = np.empty(raw_end - stream.tell(), np.uint8)
        if stream.readinto(raw) != raw.size:  # type: ignore[attr-defined]
            raise DecodeError
    return tensor, raw


def _merge(
    stream: BinaryIO,
    end: int,
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    wanted: int,
) -> Iterator[int]:
    """Parses up to `end` into `message`, but for the large fields with the key `wanted`.

    For each of those it yields the field's end, with the stream at the start of its content.
    """
    pending = position = stream.tell()

    def flush() -> None:
        stream.seek(pending)
        message.MergeFromString(stream.read(position - pending))

    while position < end:
        key = _varint(stream)
        length = _length(stream, key)
        content = stream.tell()
        if content + length > end:
            raise DecodeError
        if key == wanted and length >= _LARGE:
            flush()
            stream.seek(content)
            yield content + length
            pending = content + length
        position = stream.seek(content + length)
    flush()


def _length(stream: BinaryIO, key: int) -> int:
    """Reads on from a field's key, and returns how many of the field's bytes are left."""
    kind = key & 7
    if key < 8 or kind not in (0, 1, 2, 5):
        raise DecodeError
    if kind in (1, 5):
        return 8 if kind == 1 else 4
    number = _varint(stream)
    return number if kind == 2 else 0


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError
