"""A model's outputs, summarised or saved."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

from texelrt.cli.display import table
from texelrt.cli.json_values import listed
from texelrt.errors import OptionError

_SHOWN = 4  # values of each output


def named_arrays(outputs: Iterable[tuple[str, Any]]) -> dict[str, NDArray[Any]]:
    """The parts of a sequence or a map become `name.0`, `name.key`. An absent optional goes."""
    arrays = {}
    for name, value in outputs:
        if isinstance(value, list | dict):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            arrays.update(named_arrays((f"{name}.{key}", part) for key, part in parts))
        elif value is not None:
            arrays[name] = np.asarray(value)
    return arrays


def summarise(arrays: dict[str, NDArray[Any]]) -> None:
    rows = [(name, a.dtype, list(a.shape), *_summary(_plain(a))) for name, a in arrays.items()]
    table(("output", "type", "shape", "min", "mean", "max", "values"), rows)


def _summary(array: NDArray[Any]) -> list[str]:
    first = [f"{v:.4g}" if isinstance(v, float) else str(v) for v in array.flat[:_SHOWN].tolist()]
    values = " ".join(first + ["..."] * (array.size > _SHOWN))
    if array.size == 0 or array.dtype.kind not in "biuf":
        return ["", "", "", values]
    with np.errstate(all="ignore"):
        statistics = (array.min(), array.mean(dtype=np.float64), array.max())
    return [*(f"{float(value):.4g}" for value in statistics), values]


def _plain(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in a type that NumPy's files can describe."""
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.type.__module__ != "numpy":  # bfloat16, float8, int4
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".npz", ".npy", ".json", ".pb"):
        raise OptionError(f"cannot write {str(path)!r}: outputs go to .pb, .npz, .npy or .json")
    if not path.parent.is_dir():
        raise OptionError(f"cannot write {str(path)!r}: its folder does not exist")


def save(arrays: dict[str, NDArray[Any]], path: Path) -> None:
    data = _encode(arrays, path.suffix.lower())
    try:
        path.write_bytes(data)
    except OSError as error:
        raise OptionError(f"cannot write {str(path)!r}: {error.strerror}") from None


def _encode(arrays: dict[str, NDArray[Any]], kind: str) -> bytes:
    if kind in (".npy", ".pb") and len(arrays) != 1:
        raise OptionError(f"a {kind} file holds one output, not {len(arrays)}; write a .npz")
    if kind == ".pb":
        ((name, array),) = arrays.items()
        return bytes(numpy_helper.from_array(array, name).SerializeToString())
    arrays = {name: _plain(array) for name, array in arrays.items()}
    if kind == ".json":
        return json.dumps({name: listed(a) for name, a in arrays.items()}, default=str).encode()
    stream = io.BytesIO()
    if kind == ".npy":
        np.save(stream, next(iter(arrays.values())))
        return stream.getvalue()
    # np.savez takes names as keywords, so it fails on an output that is called "file".
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return stream.getvalue()
