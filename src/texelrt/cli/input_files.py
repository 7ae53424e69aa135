"""The files of `--input`."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from texelrt.cli import json_values
from texelrt.errors import InputError, OptionError

_DAMAGE: tuple[type[Exception], ...] = (ArithmeticError, EOFError, KeyError, MemoryError, TypeError)
_DAMAGE += (ValueError, RecursionError, DecodeError, zipfile.BadZipFile, zlib.error)


def read_input(item: str, ports: Sequence[Any]) -> dict[str, Any]:
    """The values that FILE or NAME=FILE gives, by the names of the inputs."""
    name, equals, text = item.partition("=")
    if not equals or Path(item).exists():
        name, text = "", item
    path, types = Path(text).expanduser(), {port.name: port.type for port in ports}
    kind = path.suffix.lower()
    with _reading(path):
        if kind == ".pb":
            return _read_proto(path, name, types)
        content = _read_file(path, kind)
        if kind == ".npz" and list(content) == ["arr_0"] and "arr_0" not in types:
            content = content["arr_0"]  # NumPy's name for an array that was given none
        if not isinstance(content, dict) or types.get(name, "").startswith("map("):
            content = {name or _only_input(path, types): content}
        elif name:
            raise OptionError(f"{text!r} names its own inputs; give it without '{name}='")
        if kind == ".json":
            return {n: json_values.typed(x, types.get(n, ""), n) for n, x in content.items()}
        return {n: _decoded(x) for n, x in content.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise InputError(f"cannot read {str(path)!r} as {path.suffix.lower()}: {error}") from None


def _only_input(path: Path, types: Mapping[str, str]) -> str:
    if len(types) != 1:
        raise OptionError(
            f"say which input {str(path)!r} is, as NAME=FILE; the model has: {', '.join(types)}"
        )
    return next(iter(types))


def _read_file(path: Path, kind: str) -> Any:
    if kind not in (".json", ".npy", ".npz"):
        raise InputError(
            f"cannot read {str(path)!r}: inputs come from .pb, .npy, .npz or .json files"
        )
    with path.open("rb") as stream:
        if kind == ".json":
            return json_values.parse(stream.read())
        if kind == ".npy":
            return np.lib.format.read_array(stream, allow_pickle=False)
        with np.lib.npyio.NpzFile(stream) as arrays:
            return dict(arrays)


def _decoded(array: Any) -> Any:
    """ONNX's strings are UTF-8."""
    array = np.asarray(array)
    return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array


def _read_proto(path: Path, name: str, types: Mapping[str, str]) -> dict[str, Any]:
    """As in ONNX's test data. Only the input's type tells which kind of message the file holds."""
    data = path.read_bytes()
    if not name:
        name = _name_of_proto(path, data, types)
    kind = types.get(name, "").partition("(")[0]
    if kind == "seq":
        return {name: numpy_helper.to_list(onnx.SequenceProto.FromString(data))}
    if kind == "optional":
        return {name: numpy_helper.to_optional(onnx.OptionalProto.FromString(data))}
    tensor = onnx.TensorProto.FromString(data)
    if not tensor.data_type or tensor.data_location:
        raise ValueError("it does not hold a tensor with its values")
    return {name: numpy_helper.to_array(tensor)}


def _name_of_proto(path: Path, data: bytes, types: Mapping[str, str]) -> str:
    saved: str = onnx.TensorProto.FromString(data).name
    numbered = re.fullmatch(r"input_(\d+)", path.stem)
    if saved in types:
        return saved
    if numbered and int(numbered[1]) < len(types):
        return list(types)[int(numbered[1])]
    return _only_input(path, types)
