"""Turns ONNX's tensors into read-only arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from texelrt.errors import ModelError
from texelrt.graph.files import check_not_pointer
from texelrt.graph.ports import element_dtype, text
from texelrt.limits import check_shape


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


class Tensors:
    """Reads the tensors of one model. Each file of external data is mapped once."""

    def __init__(
        self,
        locate: Callable[[str], Path] | None = None,
        given: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        self._locate, self._given = locate, given or {}
        self.paths: list[str] = []
        self._files: dict[str, NDArray[np.uint8]] = {}

    def dense(self, tensor: onnx.TensorProto, raw: NDArray[np.uint8] | None = None) -> NDArray[Any]:
        """`raw` stands for the tensor's raw data, where that was read apart from it."""
        what = f"the tensor {tensor.name!r}"
        shape = tuple(tensor.dims)
        check_shape(what, shape)
        dtype = element_dtype(tensor.data_type, what)
        if (given := self._given.get(tensor.name)) is not None:
            if (given.dtype, given.shape) != (dtype, shape):
                raise ModelError(
                    f"{what} is {dtype} {list(shape)}, "
                    f"but {given.dtype} {list(given.shape)} was given for it"
                )
            return frozen(given.view())
        size = (math.prod(shape) * _bits(dtype) + 7) // 8
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw = self._external(tensor, size)
        elif raw is None and tensor.HasField("raw_data"):
            raw = np.frombuffer(tensor.raw_data, np.uint8)
        if raw is not None and raw.size != size:
            raise ModelError(
                f"{what} holds {raw.size} bytes, but {dtype} {list(shape)} takes {size}"
            )
        try:
            if raw is None:
                return frozen(numpy_helper.to_array(tensor))
            if _bits(dtype) >= 8:
                return frozen(raw.view(dtype).reshape(shape))
            packed = onnx.TensorProto(
                dims=shape, data_type=tensor.data_type, raw_data=raw.tobytes()
            )
            return frozen(numpy_helper.to_array(packed))
        except (TypeError, ValueError) as error:
            raise ModelError(f"{what} does not hold {dtype} {list(shape)}: {error}") from None

    def sparse(self, tensor: onnx.SparseTensorProto) -> NDArray[Any]:
        what = f"the sparse tensor {tensor.values.name!r}"
        shape = tuple(tensor.dims)
        check_shape(what, shape)
        values = self.dense(tensor.values)
        indices = self.dense(tensor.indices) if values.size else np.zeros(0, np.int64)
        # Indices are either positions in the flattened tensor or rows of coordinates.
        bounds = shape if indices.ndim == 2 else (math.prod(shape),)
        try:
            rows = indices.reshape(values.size, len(bounds))
            positions = np.ravel_multi_index(tuple(rows.T), bounds) if values.size else indices
        except (TypeError, ValueError):
            raise ModelError(f"the indices of {what} do not fit its values and shape") from None
        array = (
            np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        )
        array.reshape(-1)[positions] = values.reshape(-1)
        return frozen(array)

    def _external(self, tensor: onnx.TensorProto, size: int) -> NDArray[np.uint8]:
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        location = entries.get("location", "")
        offset, length = entries.get("offset") or "0", entries.get("length") or "0"
        if not (location and all(n.isdecimal() and len(n) < 20 for n in (offset, length))):
            raise ModelError(f"the tensor {tensor.name!r} has a bad external data entry: {entries}")
        if location not in self._files:
            self._files[location] = self._map(location)
        data, end = self._files[location], int(offset) + (int(length) or size)
        if end > data.size:
            raise ModelError(
                f"the external data {location!r} is cut off: it has {data.size} bytes, and "
                f"the tensor {tensor.name!r} ends at {end}; download or export it again"
            )
        return data[int(offset) : end]

    def _map(self, location: str) -> NDArray[np.uint8]:
        what = f"the external data {location!r}"
        if self._locate is None:
            raise ModelError(f"the model needs {what}; give the model's path so that it is found")
        path = self._locate(location)
        self.paths.append(str(path))
        try:
            if not path.is_file():
                raise ModelError(f"{what} is missing; put it at {str(path)!r}")
            if path.stat().st_size == 0:  # which cannot be mapped
                return np.zeros(0, np.uint8)
            data = np.asarray(np.memmap(path, np.uint8, "r"))
        except OSError as error:
            raise ModelError(f"cannot read {what}: {error.strerror}") from None
        check_not_pointer(data[:64].tobytes(), what)
        return data


def _bits(dtype: np.dtype[Any]) -> int:
    """The width of an element in a file, where types narrower than a byte are packed."""
    if dtype.itemsize > 1 or dtype == np.bool_:
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits)
