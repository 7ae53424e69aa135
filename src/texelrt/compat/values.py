"""`OrtValue`: a value that stays on the device until the program asks for its memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx

from texelrt.compat import library
from texelrt.errors import InputError, UnsupportedError
from texelrt.primitives.types import Array, DType
from texelrt.tensors.tensor import Tensor

_DEVICES = ("cpu", "cuda", "gpu", "dml", "webgpu", "cann", "npu")
_by_address: WeakValueDictionary[int, OrtValue] = WeakValueDictionary()


class OrtValue:
    """Every device name but "cpu" stands for texelrt's device."""

    _content: Any  # an array, a tensor, or a sequence or map
    _device = "cpu"
    _shared = False  # whether the content is memory that the program may read and write
    _owner: Any = None  # what keeps that memory
    _on_share: Callable[[], None] | None = None
    _session, _is_webgpu_buffer = None, False  # onnxruntime reads these of its own values

    def __init__(self, ortvalue: Any, numpy_obj: Any = None, session: Any = None) -> None:
        """Wraps a tensor of onnxruntime's, on the host."""
        if not (hasattr(ortvalue, "data_ptr") and hasattr(ortvalue, "is_tensor")):
            raise ValueError("make an OrtValue with ortvalue_from_numpy")
        dtype = element_dtype(ortvalue.element_type())
        self._content = memory_at(ortvalue.data_ptr(), dtype, ortvalue.shape())
        self._shared, self._owner = True, (ortvalue, numpy_obj)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"an OrtValue is made of an array, not {type(numpy_obj).__name__}")
        if device_name(device_type) == "cpu":
            return holding(np.asarray(numpy_obj, order="C"), shared=True)
        return holding(Tensor(numpy_obj, numpy_obj.dtype), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls.ortvalue_from_numpy(data.view(element_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> OrtValue:
        return holding(np.zeros(shape, element_dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, *rest: Any) -> Any:
        if theirs := library.real():
            return theirs.OrtValue.from_dlpack(data, *rest)
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    @staticmethod
    def ort_value_from_sparse_tensor(sparse_tensor: Any) -> Any:
        return library.real().OrtValue.ort_value_from_sparse_tensor(sparse_tensor)

    def device_name(self) -> str:
        return self._device

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        sample = self._content[0] if self.is_tensor_sequence() else self._tensor
        return int(onnx.helper.np_dtype_to_tensor_dtype(sample.dtype))

    def data_type(self) -> str:
        name = f"tensor({onnx.TensorProto.DataType.Name(self.element_type()).lower()})"
        return f"seq({name})" if self.is_tensor_sequence() else name

    def tensor_size_in_bytes(self) -> int:
        return int(self._tensor.nbytes)

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | Tensor)

    def is_sparse_tensor(self) -> bool:
        theirs = library.real()
        return bool(theirs and isinstance(self._content, theirs.compiled.SparseTensor))

    def as_sparse_tensor(self) -> Any:
        """Only a model that went to onnxruntime gives one."""
        if not self.is_sparse_tensor():
            raise library.translated(InputError("the value is no sparse tensor"), RuntimeError)
        return library.real().SparseTensor(self._content)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and all(hasattr(x, "dtype") for x in self._content)

    def numpy(self) -> Array:
        """The value's own memory on "cpu", and else a copy."""
        return self._share() if self._device == "cpu" else copy_of(self._tensor)

    def data_ptr(self) -> int:
        """On a device, an address that only I/O binding can use."""
        if self._device == "cpu":
            return int(self._share().ctypes.data)
        address = int(self._room.ctypes.data)
        _by_address[address] = self
        return address

    def update_inplace(self, data: Any) -> None:
        source = content_of(data)
        if not isinstance(source, np.ndarray | Tensor):
            raise TypeError("data must be a numpy.ndarray or an OrtValue")
        mine = self._tensor
        if (source.dtype, source.size) != (mine.dtype, mine.size):
            problem = (
                f"{source.dtype} {list(source.shape)} does not fit {mine.dtype} {self.shape()}"
            )
            raise library.translated(InputError(problem), RuntimeError)
        if source.shape != mine.shape:
            source = np.asarray(source).reshape(mine.shape)
        self._store(source if self._shared or isinstance(source, Tensor) else source.copy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    @property
    def _tensor(self) -> Array | Tensor:
        if not isinstance(self._content, np.ndarray | Tensor):
            raise library.translated(InputError("this OrtValue is not a tensor"), RuntimeError)
        return self._content

    @cached_property
    def _room(self) -> Array:
        """Host memory behind a device's address. Its pages cost nothing until they are written."""
        return np.empty(self._tensor.shape, self._tensor.dtype)

    def _share(self) -> Array:
        """Moves it to the host for good, since the program can then change it unseen."""
        if not self._shared:
            if self._device != "cpu":
                self._room[...] = np.asarray(self._tensor)
            self._content = (
                np.asarray(self._tensor, order="C") if self._device == "cpu" else self._room
            )
            self._shared = True
            if self._on_share:
                self._on_share()
        array: Array = self._content
        return array

    def _store(self, result: Array | Tensor) -> None:
        """Takes over `result`, which has its shape and type."""
        if self._shared:
            np.copyto(self._content, np.asarray(result))
        else:
            self._content = result

    @cached_property
    def _ortvalue(self) -> Any:
        """The same memory as onnxruntime's compiled code takes it."""
        theirs, array = library.real(), self._share()
        if not theirs:
            raise UnsupportedError("this needs onnxruntime itself: pip install onnxruntime")
        if array.dtype.type.__module__ == "numpy":
            return theirs.OrtValue.ortvalue_from_numpy(array)._ortvalue
        bits, code = array.view(f"u{array.itemsize}"), self.element_type()
        return theirs.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, code)._ortvalue

    def _get_c_value(self) -> Any:
        return self._ortvalue


def holding(content: Any, device: str = "cpu", shared: bool = False) -> OrtValue:
    value = object.__new__(OrtValue)
    value._content, value._device, value._shared = content, device_name(device), shared
    return value


def content_of(value: Any) -> Any:
    """What a session of texelrt's takes for a feed."""
    if isinstance(value, OrtValue):
        return value._content
    if hasattr(value, "_ortvalue"):
        on_host = value.is_tensor() and value.device_name() == "cpu"
        return OrtValue(value)._content if on_host else value.numpy()
    return value


def copy_of(content: Any) -> Any:
    if isinstance(content, list):
        return list(map(copy_of, content))
    if isinstance(content, Tensor):
        return content.numpy()
    return content if content is None else content.copy()


def copy_tensors(src: Sequence[Any], dst: Sequence[Any], stream: Any = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def device_name(device_type: str) -> str:
    if device_type.lower() not in _DEVICES:
        raise InputError(f"Unsupported device type: {device_type}")
    return device_type.lower()


def element_dtype(element_type: Any) -> DType:
    """It is NumPy's type, or ONNX's number for one."""
    if isinstance(element_type, int):
        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    dtype: DType = np.dtype(element_type)
    return dtype


def memory_at(address: int, dtype: DType, shape: Sequence[int]) -> Array:
    """An array over host memory that its owner keeps alive."""
    size = math.prod(shape) * dtype.itemsize
    if dtype.kind in "OSU" or min(shape, default=0) < 0 or (size and not address):
        problem = f"the address {address} cannot hold {dtype} {list(shape)}"
        raise library.translated(InputError(problem), RuntimeError)
    if not size:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))


def value_at(device: str, address: int, dtype: DType, shape: Sequence[int]) -> OrtValue | None:
    """What a pointer refers to, or None for memory of a device that is not ours."""
    if device_name(device) == "cpu":
        return holding(memory_at(address, dtype, shape), shared=True)
    whole = _by_address.get(address)
    if whole and (whole._room.dtype, whole.shape()) == (dtype, list(shape)):
        return whole
    for start, value in list(_by_address.items()):
        if start <= address <= start + value._room.nbytes - math.prod(shape) * dtype.itemsize:
            part = holding(memory_at(address, dtype, shape), device, shared=True)
            part._owner = value._share()
            vars(part)["_room"] = part._content
            return part
    return None
