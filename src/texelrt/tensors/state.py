"""`texelrt.State`: memory on the device that is changed in place."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from texelrt import limits
from texelrt.backends.locks import holding
from texelrt.errors import InputError
from texelrt.primitives.types import BOOL, FLOAT32, INT64, Array, has_gpu_form
from texelrt.tensors import dispatch, trace
from texelrt.tensors.arrays import manipulation as moving
from texelrt.tensors.arrays.operands import RangeError, as_dtype, operand, sizes_of, tensor
from texelrt.tensors.dispatch import ints, op
from texelrt.tensors.held import Held, Placement
from texelrt.tensors.integers import TracedInt, is_integer, is_readable
from texelrt.tensors.jit import Jitted
from texelrt.tensors.stateful import Stateful, lock_of
from texelrt.tensors.tensor import Tensor

_UNARY = "abs invert neg pos bool int float iter contains"
_COMPARISONS = "lt le gt ge eq ne"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"


class State(Stateful):
    """An array of zeros on the device, which `state[index] = value` changes in place.

    Reading it gives a tensor, which later writes leave as it is. Under `jit`, a write to a block
    of integers and slices is the store of the kernel that computes the value.
    """

    __slots__ = ()
    __array_priority__ = 200  # above a tensor's
    __hash__ = object.__hash__

    def __init__(self, shape: Any, dtype: Any = FLOAT32) -> None:
        if trace.current.get():
            raise InputError("make a state outside the jitted function, which runs only to trace")
        sizes, dtype = tuple(sizes_of(shape)), as_dtype(dtype).newbyteorder("=")
        if any(size < 0 for size in sizes):
            raise InputError(f"a state cannot have the shape {list(sizes)}")
        limits.check_shape("a state", sizes, InputError)
        if not has_gpu_form(dtype):
            raise InputError(f"a GPU holds no {dtype}, so no state can")
        super().__init__(sizes, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        """A copy on the host, which belongs to the caller."""
        if trace.current.get():
            return self[...].numpy()  # which says why not
        return holding(lock_of(self.device), self._numpy)

    def _numpy(self) -> Array:
        self._check()
        data: Array = (
            self._data.copy() if isinstance(self._data, np.ndarray) else self._data.numpy()
        )
        return data

    def reset(self) -> None:
        """Makes it zeros again, also after a run that failed."""
        if trace.current.get():
            self[...] = 0
        else:
            holding(lock_of(self.device), self._clear)

    def __getitem__(self, index: Any) -> Tensor:
        if tracing := trace.current.get():
            whole = tracing.read(self)
            return whole if index is ... else whole[index]
        result: Tensor = _outside(operator.getitem, dispatch.placement([self]))(self, index)
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        """As in NumPy, but a slice that reaches past an end is an error."""
        if tracing := trace.current.get():
            return _assign(tracing, self, index, operand(value, self.dtype))
        place, value = dispatch.placement([self, value]), operand(value, self.dtype)
        if not self._writing.ended and (index is ... or _is_whole(index)):
            moving.broadcast_to(value, self.shape)
            self.reset()
        _outside(operator.setitem, place)(self, index, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a texelrt.State cannot be seen as an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.numpy(),)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a state of rank 0 has no length")
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        """A tensor's methods work on its contents."""
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a texelrt.State has no attribute {name!r}")
        return getattr(self[...], name)

    def __repr__(self) -> str:
        return f"texelrt.State(shape={self.shape}, dtype={self.dtype})"


def _on_contents(name: str) -> Callable[..., Any]:
    def method(self: State, *others: Any) -> Any:
        given = (other[...] if isinstance(other, State) else other for other in others)
        return getattr(self[...], name)(*given)

    return method


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: State, other: Any) -> State:
        self[...] = getattr(operator, name)(self, other)
        return self

    return method


for _name in f"{_UNARY} {_COMPARISONS} {_ARITHMETIC}".split():
    setattr(State, f"__{_name}__", _on_contents(f"__{_name}__"))
for _name in _ARITHMETIC.split():
    setattr(State, f"__r{_name}__", _on_contents(f"__r{_name}__"))
    setattr(State, f"__i{_name}__", _in_place(f"__{_name}__"))


def _restored(array: Array) -> State:
    state = State(array.shape, array.dtype)
    state._data = array
    return state


@functools.lru_cache(maxsize=8)
def _outside(function: Callable[..., Any], place: Placement) -> Jitted:
    return Jitted(function, {}, place)


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(None)


def _assign(tracing: trace.Trace, state: State, index: Any, value: Held | Array) -> None:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or is_integer(part) or _is_run(part) for part in parts):
        # Only the device may know that an index is out of range, and then nothing must change.
        tracing.in_place = False
        whole = _scattered(state[...], index, value)
        return tracing.write(state, whole, [0] * state.ndim)
    parts = _one_for_each_axis(parts, state.shape)
    bounds = [_bounds(part, size) for part, size in zip(parts, state.shape, strict=True)]
    lengths = [length for _, length in bounds]
    selected = [n for n, part in zip(lengths, parts, strict=True) if isinstance(part, slice)]
    rows = moving.expand_dims(
        _spread(value, selected), [at for at, part in enumerate(parts) if is_integer(part)]
    )
    if all(length > 0 for length in lengths):
        tracing.write(state, rows, [start for start, _ in bounds])


def _is_run(part: Any) -> bool:
    return isinstance(part, slice) and (part.step is None or part.step == 1)


def _one_for_each_axis(parts: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    dots = [at for at, part in enumerate(parts) if part is ...]
    spare = len(shape) - len(parts) + len(dots)
    if spare < 0 or len(dots) > 1:
        raise RangeError(f"too many indices for the shape {shape}")
    at = dots[0] if dots else len(parts)
    return (*parts[:at], *[slice(None)] * spare, *parts[at + 1 :])


def _bounds(part: Any, size: int) -> tuple[Any, Any]:
    """Where a write starts along an axis, and its length."""
    if not isinstance(part, slice):
        start = _from_front(part, size)
        return (start, 1) if 0 <= start < size else _out_of_range(repr(part), size)
    start = 0 if part.start is None else _from_front(part.start, size)
    stop = size if part.stop is None else _from_front(part.stop, size)
    if not (0 <= start <= size and 0 <= stop <= size):
        _out_of_range(":".join("" if x is None else repr(x) for x in (part.start, part.stop)), size)
    return start, stop - start if stop >= start else 0


def _from_front(place: Any, size: int) -> Any:
    if isinstance(place, Held) or not (hasattr(place, "__index__") and is_readable(place)):
        raise RangeError(f"the bounds of a write to a state are ints, not {place!r}")
    place = place if isinstance(place, TracedInt) else place.__index__()
    return place + size if place < 0 else place


def _out_of_range(index: str, size: int) -> NoReturn:
    raise RangeError(f"a write at [{index}] is out of range for a state's axis of {size}")


def _spread(value: Held | Array, shape: Any) -> Tensor:
    """NumPy lets a value have more axes than its place, if they have the size 1."""
    extra = len(value.shape) - len(shape)
    if extra > 0 and all(size == 1 for size in value.shape[:extra]):
        value = moving.squeeze(value, range(extra))
    return moving.broadcast_to(value, shape)


def _scattered(old: Tensor, index: Any, value: Held | Array) -> Tensor:
    if getattr(index, "dtype", None) == BOOL and index.shape == old.shape and not value.shape:
        return op("Where", operand(index), value, old)
    limits_of_range = (np.array(number, INT64) for number in (0, old.size, 1))
    places = op("Range", *limits_of_range).reshape(old.shape)[index]
    rows = moving.ravel(_spread(value, places.shape))
    flat = op("ScatterND", old.ravel(), op("Unsqueeze", places.ravel(), ints([1])), rows)
    return tensor(flat).reshape(old.shape)
