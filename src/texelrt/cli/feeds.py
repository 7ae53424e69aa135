"""A model's inputs, from files or at random."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from texelrt.cli.display import note
from texelrt.cli.input_files import read_input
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
        found = read_input(item, ports)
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
    known.update((name, getattr(value, "shape", ())) for name, value in feeds.items())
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
