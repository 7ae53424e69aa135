"""A model's inputs, from files or at random."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from texelrt.cli.display import note
from texelrt.cli.options import pairs
from texelrt.errors import InputError, OptionError
from texelrt.flags import suggest
from texelrt.limits import check_shape


def make_feeds(
    ports: Sequence[Any], inputs: list[str] | None, dims: list[str] | None, shapes: list[str] | None
) -> dict[str, Any]:
    """The values of `--input`, and random ones for the rest of a session's `ports`."""
    feeds: dict[str, Any] = {}
    for item in inputs or []:
        found = _read_input(item, ports)
        if twice := found.keys() & feeds.keys():
            raise OptionError(f"the input {min(twice)!r} is given twice")
        feeds.update(found)
    sizes = {name: _size(name, size) for name, size in pairs("--dim", dims).items()}
    named = [size for port in ports for size in port.shape or () if isinstance(size, str)]
    _check_names("size", sizes, named)
    known = {
        name: tuple(_size(name, size) for size in shape.split(",") if size)
        for name, shape in pairs("--shape", shapes).items()
    }
    _check_names("input", known, [port.name for port in ports])
    known.update((name, _shape_of(name, value)) for name, value in feeds.items())
    for port in ports:
        for size, value in zip(port.shape or (), known.get(port.name, ()), strict=False):
            if isinstance(size, str) and sizes.setdefault(size, value) != value:
                raise InputError(f"{size!r} is {sizes[size]}, but {value} in {port.name!r}")
    generator = np.random.default_rng(0)
    random = {
        port.name: _random(
            port, known[port.name] if port.name in known else _shape(port, sizes), generator
        )
        for port in ports
        if port.name not in feeds
    }
    if random:
        note("Random inputs: " + ", ".join(f"{k} {list(v.shape)}" for k, v in random.items()))
    return feeds | random


def _check_names(what: str, given: dict[str, Any], known: list[str]) -> None:
    for name in given:
        if name not in known:
            cure = suggest(name, known) if known else "use --shape for sizes without names"
            raise OptionError(f"the model has no {what} {name!r}; {cure}")


def _size(name: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise OptionError(f"a size of {name!r} must be a whole number, not {text!r}")
    return int(text)


def _shape_of(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except ValueError:
        raise InputError(f"the rows of the input {name!r} differ in length") from None


def _shape(port: Any, sizes: dict[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes.get(size, 1) for size in port.shape or ())


def _random(port: Any, shape: tuple[int, ...], generator: np.random.Generator) -> NDArray[Any]:
    element = port.type.removeprefix("tensor(").removesuffix(")").upper()
    if not port.type.startswith("tensor(") or element == "STRING":
        raise InputError(f"the input {port.name!r} is a {port.type}; give it with --input")
    check_shape(f"the input {port.name!r}", shape, InputError)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element))
    if "mask" in port.name.lower():  # a random mask may hide everything
        return np.ones(shape, dtype)
    if "INT" in element or element == "BOOL":  # 0 and 1 are valid as nearly any index
        return generator.integers(0, 2, shape, np.uint8).astype(dtype)
    return generator.standard_normal(shape, np.float32).astype(dtype, copy=False)


def _read_input(item: str, ports: Sequence[Any]) -> dict[str, Any]:
    name, equals, path = item.partition("=")
    if not equals or Path(item).exists():
        name, path = "", item
    content = _read_file(Path(path).expanduser())
    if isinstance(content, dict):
        if name:
            raise OptionError(f"{path!r} names its own inputs; give it without '{name}='")
        return content
    if not name and len(ports) != 1:
        names = ", ".join(port.name for port in ports)
        raise OptionError(f"say which input {path!r} is, as NAME=FILE; the model has: {names}")
    return {name or ports[0].name: content}


def _read_file(path: Path) -> Any:
    kind = path.suffix.lower()
    try:
        if kind == ".json":
            return json.loads(path.read_bytes())
        if kind == ".npy":
            with path.open("rb") as stream:
                return np.lib.format.read_array(stream, allow_pickle=False)
        if kind == ".npz":
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
                return dict(arrays)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except (
        ValueError,
        EOFError,
        MemoryError,
        RecursionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"cannot read {str(path)!r} as {kind}: {error}") from None
    raise InputError(f"cannot read {str(path)!r}: inputs come from .npy, .npz or .json files")
