"""The public tensor: an array that stays on a device between runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from texelrt.backends import HOST
from texelrt.errors import InputError
from texelrt.primitives.types import Array
from texelrt.tensors.arrays import creation, indexing, manipulation, products, reductions, sorting
from texelrt.tensors.arrays import elementwise as each
from texelrt.tensors.held import Held, host_copy
from texelrt.tensors.integers import TracedInt
from texelrt.tensors.trace import Traced

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_OPERANDS = (Held, np.ndarray, np.generic, int, float, list, tuple, TracedInt)
_DLPACK_HOST = (1, 0)


def _operator(function: Callable[..., Tensor], swap: bool = False) -> Callable[[Any, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return function(other, self) if swap else function(self, other)

    return method


def _pair(function: Callable[..., Tensor]) -> tuple[Callable[[Any, Any], Tensor], ...]:
    return _operator(function), _operator(function, swap=True)


def _method(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`np.sum(tensor)` and the like call these too, with None for what was not given."""

    def method(self: Tensor, *args: Any, out: None = None, **kwargs: Any) -> Tensor:
        if out is not None:
            raise InputError("a tensor never changes, so there is no `out`")
        if kwargs.get("dtype", ...) is None:
            del kwargs["dtype"]
        return function(self, *args, **kwargs)

    method.__doc__ = f"As texelrt.numpy.{function.__name__}."
    return method


class Tensor(Held):
    """An array that never changes, and whose memory goes back when it is dropped.

    One made from host data is a copy of it, and moves to the first device that uses it, unless
    it is tiny. float64 becomes float32, unless `dtype` asks for it.
    """

    __slots__ = ()
    __array_priority__ = 100  # `array + tensor` is ours to compute

    def __init__(self, values: Any, dtype: Any = None) -> None:
        if isinstance(values, Held) and isinstance(values._held[0], Traced):
            self._held = creation.asarray(values, dtype)._held
        else:
            self._held = host_copy(values, dtype), None

    # Leaving the device

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a texelrt.Tensor cannot be seen as an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy is False:
            raise BufferError("a texelrt.Tensor cannot be exported without a copy")
        options: Any = {"max_version": max_version, "dl_device": dl_device}
        given = {name: x for name, x in options.items() if x is not None}  # older NumPy has neither
        return self.numpy().__dlpack__(stream=stream, **given)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Where the copy will be."""
        return _DLPACK_HOST

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.numpy(), self.dtype)

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(f"only an integer of rank 0 is an index, not {self!r}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        device = self.device
        where = "on host" if device is HOST else f"on {device.backend} {device.index}"
        where = "traced" if isinstance(self._held[0], Traced) else where
        return f"texelrt.Tensor(shape={self.shape}, dtype={self.dtype}, {where})"

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(f"the versions of the standard are {', '.join(API_VERSIONS)}")
        return import_module("texelrt.numpy")  # for other libraries; nothing of ours calls this

    def to_device(self, device: Any, /, *, stream: None = None) -> Tensor:
        return creation.to_device(self, device)

    # Shapes and indices

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Tensor:
        return manipulation.permute_dims(self)

    @property
    def mT(self) -> Tensor:
        return manipulation.matrix_transpose(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[at] for at in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(reductions.any(self == value))

    def __getitem__(self, index: Any) -> Tensor:
        """Integers, slices, `...`, None, index arrays and masks, as in NumPy."""
        return indexing.index(self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(
            "a tensor never changes; make another with texelrt.numpy.where, or use a texelrt.State"
        )

    def reshape(self, *shape: Any) -> Tensor:
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return manipulation.permute_dims(self, axes[0] if len(axes) == 1 else axes or None)

    def round(self, decimals: int = 0) -> Tensor:
        return each.round(self, decimals)

    def nonzero(self) -> tuple[Tensor, ...]:
        return indexing.nonzero(self)

    def copy(self) -> Tensor:
        return self

    astype, clip, dot = _method(creation.astype), _method(each.clip), _method(products.dot)
    ravel = flatten = _method(manipulation.ravel)
    squeeze, swapaxes = _method(manipulation.squeeze), _method(manipulation.swapaxes)
    repeat, take = _method(manipulation.repeat), _method(indexing.take)
    sum, prod, mean = _method(reductions.sum), _method(reductions.prod), _method(reductions.mean)
    max, min = _method(reductions.max), _method(reductions.min)
    var, std = _method(reductions.var), _method(reductions.std)
    all, any = _method(reductions.all), _method(reductions.any)
    argmax, argmin = _method(reductions.argmax), _method(reductions.argmin)
    cumsum, cumprod = _method(reductions.cumulative_sum), _method(reductions.cumulative_prod)
    diagonal, trace = _method(manipulation.diagonal), _method(products.trace)
    argsort = _method(sorting.argsort)

    # Operators

    __add__, __radd__ = _pair(each.add)
    __sub__, __rsub__ = _pair(each.subtract)
    __mul__, __rmul__ = _pair(each.multiply)
    __truediv__, __rtruediv__ = _pair(each.divide)
    __floordiv__, __rfloordiv__ = _pair(each.floor_divide)
    __mod__, __rmod__ = _pair(each.remainder)
    __pow__, __rpow__ = _pair(each.pow)
    __matmul__, __rmatmul__ = _pair(products.matmul)
    __and__, __rand__ = _pair(each.bitwise_and)
    __or__, __ror__ = _pair(each.bitwise_or)
    __xor__, __rxor__ = _pair(each.bitwise_xor)
    __lshift__, __rlshift__ = _pair(each.bitwise_left_shift)
    __rshift__, __rrshift__ = _pair(each.bitwise_right_shift)
    __lt__, __le__ = _operator(each.less), _operator(each.less_equal)
    __gt__, __ge__ = _operator(each.greater), _operator(each.greater_equal)
    __eq__ = _operator(each.equal)  # type: ignore[assignment]
    __ne__ = _operator(each.not_equal)  # type: ignore[assignment]

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __neg__(self) -> Tensor:
        return each.negative(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return each.abs(self)

    def __invert__(self) -> Tensor:
        return each.bitwise_invert(self)


Held._public = Tensor
