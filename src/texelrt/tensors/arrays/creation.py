"""Functions that make tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from texelrt.backends import HOST
from texelrt.backends.base import Device
from texelrt.errors import InputError, OptionError
from texelrt.primitives.types import FLOAT32, INT32, INT64
from texelrt.tensors import eager, trace
from texelrt.tensors.arrays.operands import as_dtype, operand, sizes_of, tensor
from texelrt.tensors.dispatch import ints, op, placement
from texelrt.tensors.held import Held, host_copy, wrap
from texelrt.tensors.integers import is_integer

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor


def to_device(x: Tensor, device: Device | str | None) -> Tensor:
    """Under jit all is on the function's device, and this changes nothing."""
    device = HOST if device == "cpu" else device
    if device is None or device == x.device or trace.current.get():
        return x
    if not isinstance(device, Device):
        raise OptionError(f"a device is one of texelrt.devices(), or 'cpu'; not {device!r}")
    place = placement((), device)
    return wrap(x.numpy() if device == HOST else eager.upload(x.numpy(), place), place)


def asarray(obj: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor never changes, so a copy of one is the tensor itself."""
    result = to_device(tensor(obj, None if dtype is None else as_dtype(dtype)), device)
    if copy is False and result is not obj:
        raise ValueError("this cannot be made a tensor without a copy")
    return result


def astype(x: Any, dtype: Any, *, copy: bool = True, device: Any = None) -> Tensor:
    return to_device(tensor(operand(x), as_dtype(dtype)), device)


def from_dlpack(x: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """Copies another library's array, through the host."""
    if not isinstance(x, Held):
        if copy is False:
            raise BufferError("another library's array cannot be made a tensor without a copy")
        on_host = x.__dlpack_device__()[0] == 1
        x = wrap(host_copy(np.from_dlpack(x) if on_host else np.from_dlpack(x, device="cpu")))
    return asarray(x, device=device)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    value = operand(fill_value, None if dtype is None else as_dtype(dtype))
    return to_device(op("Expand", value, ints(sizes_of(shape))), device)


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    return full(shape, 0.0 if dtype is None else 0, dtype, device=device)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    return full(shape, 1.0 if dtype is None else 1, dtype, device=device)


def full_like(x: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    like = operand(x)
    return full(like.shape, fill_value, like.dtype if dtype is None else dtype, device=device)


def zeros_like(x: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    return full_like(x, 1, dtype, device=device)


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if step == 0:
        raise InputError("the step of a range cannot be 0")
    if not all(map(is_integer, bounds)):  # in float64, so that the steps do not drift
        return asarray(np.arange(*map(float, bounds)), dtype, device=device)
    dtype = INT64 if dtype is None else as_dtype(dtype)
    counted = INT32 if dtype == INT32 else INT64
    return asarray(op("Range", *(operand(x, counted) for x in bounds)), dtype, device=device)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    dtype = FLOAT32 if dtype is None else as_dtype(dtype)
    values = np.linspace(float(start), float(stop), int(num), endpoint, dtype=dtype)
    return asarray(values, dtype, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Tensor:
    n_cols = n_rows if n_cols is None else n_cols
    k = max(-n_rows, min(k, n_cols))
    diagonal = op("Equal", op("Unsqueeze", arange(k, n_rows + k), ints([1])), arange(n_cols))
    return asarray(diagonal, FLOAT32 if dtype is None else dtype, device=device)


def tril(x: Any, k: int = 0) -> Tensor:
    return op("Trilu", operand(x), operand(k, INT64), upper=0)


def triu(x: Any, k: int = 0) -> Tensor:
    return op("Trilu", operand(x), operand(k, INT64), upper=1)


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Tensor]:
    if indexing not in ("xy", "ij"):
        raise InputError(f"the indexing is 'xy' or 'ij', not {indexing!r}")
    vectors, axes = list(map(operand, arrays)), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = ints(vectors[axis].size for axis in axes)

    def along(x: Any, axis: int) -> Tensor:
        sizes = ints(x.size if at == axis else 1 for at in range(len(axes)))
        return op("Expand", op("Reshape", x, sizes, allowzero=1), shape)

    return list(map(along, vectors, axes))
