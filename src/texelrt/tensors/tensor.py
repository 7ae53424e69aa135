"""The public tensor: an array that stays on a device between runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np

from texelrt import limits
from texelrt.backends import HOST
from texelrt.backends.base import Data, Device
from texelrt.errors import InputError
from texelrt.flags import Flags
from texelrt.host.forward import TINY
from texelrt.primitives.types import Array, DType, has_gpu_form


@dataclass(frozen=True)
class Placement:
    """A device, and how to compute on it."""

    device: Device
    flags: Flags
    half: bool = False
    strict: bool = False

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal where one engine can read another's arrays."""
        flags = self.flags
        layout = flags.storage, flags.packed_dim, flags.pack, flags.max_texture_size
        return self.device.backend, self.device.index, *layout


def _operator(name: str, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, Tensor | np.ndarray | np.generic | int | float | list | tuple):
            return NotImplemented
        return _call(name, other, self) if swap else _call(name, self, other)

    return method


def _call(name: str, *operands: Any, **attributes: Any) -> Tensor:
    """An op, with the meaning that NumPy gives its operator."""
    functional = import_module("texelrt.functional")  # which is built on this module
    kinds = {x.dtype.kind for x in operands if hasattr(x, "dtype")}
    if name == "div" and kinds <= set("biu"):
        cast = partial(functional.cast, to=np.float32)
        operands = tuple(cast(x) if hasattr(x, "dtype") else x for x in operands)
    if name in ("and", "or", "xor", "not") and kinds != {"b"}:
        name = f"bitwise_{name}"
    result: Tensor = getattr(functional, name)(*operands, **attributes)
    return result


class Tensor:
    """An array that never changes, and whose memory goes back when it is dropped.

    One made from host data is a copy of it, and moves to the first device that uses it, unless
    it is tiny. float64 becomes float32, unless `dtype` asks for it.
    """

    # One attribute holds the data with its place, so that a move is safe among threads.
    __slots__ = ("__weakref__", "_held")
    _held: tuple[Data, Placement | None]

    __array_priority__ = 100  # `array + tensor` is ours to compute

    def __init__(self, values: Any, dtype: Any = None) -> None:
        self._held = host_copy(values, dtype), None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._held[0].shape

    @property
    def dtype(self) -> DType:
        return self._held[0].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> Device:
        """Where it is now."""
        place = self._held[1]
        return place.device if place else HOST

    def numpy(self) -> Array:
        """A copy on the host, which belongs to the caller."""
        data = self._held[0]
        return data.copy() if isinstance(data, np.ndarray) else data.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a texelrt.Tensor cannot be seen as an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.numpy(), self.dtype)

    def __repr__(self) -> str:
        device = self.device
        where = "host" if device is HOST else f"{device.backend} {device.index}"
        return f"texelrt.Tensor(shape={self.shape}, dtype={self.dtype}, on {where})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy().item())

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __getitem__(self, index: Any) -> Tensor:
        """Integers, slices, `...` and None, as in NumPy."""
        ranges, shape = _selection(index if isinstance(index, tuple) else (index,), self.shape)
        if 0 in shape:
            return Tensor(np.zeros(shape, self.dtype), self.dtype)
        result = self
        if cuts := [(at, r) for at, r in enumerate(ranges) if r != range(self.shape[at])]:
            # To ONNX an end of -1 is the last element, not the place before the first.
            rows = [(r.start, r.stop if r.stop >= 0 else -(2**31), at, r.step) for at, r in cuts]
            result = _call("slice", self, *np.array(rows, np.int64).T)
        return result if result.shape == shape else _call("reshape", result, shape)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swap=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swap=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __le__ = _operator("less"), _operator("less_or_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_or_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]

    def __ne__(self, other: Any) -> Any:
        equal: Any = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    def __neg__(self) -> Tensor:
        return _call("neg", self)

    def __abs__(self) -> Tensor:
        return _call("abs", self)

    def __invert__(self) -> Tensor:
        return _call("not", self)


def _selection(
    index: tuple[Any, ...], shape: tuple[int, ...]
) -> tuple[list[range], tuple[int, ...]]:
    """What an index takes of each axis, and the shape of the result."""
    for part in index:
        basic = part is None or part is ... or isinstance(part, int | np.integer | slice)
        if not basic or isinstance(part, bool):
            raise InputError("a tensor takes integers and slices as indices; else use gather")
    # NumPy checks the index, on an array that takes no memory.
    result = np.broadcast_to(0, shape)[index].shape
    parts = [part for part in index if part is not None]
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + (... in parts))
    picks = (range(size)[part] for size, part in zip(shape, parts, strict=True))
    return [range(p, p + 1) if isinstance(p, int) else p for p in picks], result


def host_copy(values: Any, dtype: Any = None) -> Array:
    try:
        array = np.array(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"these values do not make an array: {error}") from None
    limits.check_shape("a tensor", array.shape, InputError)
    if dtype is None and array.dtype == np.float64 and not isinstance(values, Tensor):
        return array.astype(np.float32)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def wrap(data: Data, place: Placement) -> Tensor:
    """Takes over an engine's result."""
    tensor = Tensor.__new__(Tensor)
    tensor._held = data, None if isinstance(data, np.ndarray) else place
    return tensor


def unwrap(tensor: Tensor, place: Placement) -> Data:
    """What an engine at `place` can read. From another place, it is copied through the host."""
    data, found = tensor._held
    if found is place:
        return data
    if not isinstance(data, np.ndarray):
        return data if found and found.key == place.key else data.numpy()
    if data.size >= TINY and place.device is not HOST and has_gpu_form(data.dtype):
        data = import_module("texelrt.tensors.eager").upload(data, place)
        tensor._held = data, place
    return data
