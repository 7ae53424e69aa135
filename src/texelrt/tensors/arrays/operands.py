"""Turns what a caller gives into operands of one type, by the array API standard's promotion."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_tuple
from onnx import helper

from texelrt.errors import InputError
from texelrt.primitives.types import BOOL, FLOAT32, INT32, INT64, Array, DType
from texelrt.runtime.forward import TINY
from texelrt.tensors import trace
from texelrt.tensors.dispatch import ints, op
from texelrt.tensors.held import Held, host_array, host_copy, wrap
from texelrt.tensors.integers import TracedInt, is_integer, is_readable
from texelrt.tensors.stateful import Stateful

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor

Axes: TypeAlias = "int | Iterable[int] | None"

_DEFAULTS = {"b": BOOL, "i": INT64, "f": FLOAT32}


class RangeError(InputError, IndexError, ValueError):
    """An axis or an index is out of range. Code that was written for NumPy can catch it too."""


def kind_of(dtype: DType) -> str:
    """One of the letters b, i and f, for ml_dtypes' types too."""
    if dtype.kind in "biuf":
        return dtype.kind.replace("u", "i")
    if "float" in dtype.name or "int" in dtype.name:
        return "f" if "float" in dtype.name else "i"
    raise InputError(f"tensors compute with booleans, integers and floats, not with {dtype}")


def as_dtype(dtype: Any) -> DType:
    """Python's `float` is the default float, which is float32."""
    try:
        return FLOAT32 if dtype is float else np.dtype(dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not a type; give one such as 'float32'") from None


def _typed(value: Any) -> tuple[DType, bool]:
    """Its type, and whether it keeps it. Numbers, lists and float64 arrays follow the others."""
    if isinstance(value, Held | Stateful):
        return value.dtype, True
    if isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype.newbyteorder("=")
        return (FLOAT32, False) if dtype == np.float64 else (dtype, True)
    if isinstance(value, TracedInt):
        return value.numpy_type or INT64, value.numpy_type is not None
    if isinstance(value, int | float):
        kind = "b" if isinstance(value, bool) else "i" if isinstance(value, int) else "f"
        return _DEFAULTS[kind], False
    if isinstance(value, list | tuple) and _holds_tensors(value):
        return common_type(*value), any(_typed(item)[1] for item in value)
    dtype = host_array(value).dtype
    return (_DEFAULTS[kind_of(dtype)], False) if isinstance(value, list | tuple) else (dtype, True)


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, Held | Stateful | TracedInt)


def promoted(a: DType, b: DType) -> DType:
    kinds = kind_of(a), kind_of(b)
    if a == b or kinds[1] == "b":
        return a
    if kinds[0] == "b":
        return b
    if "f" in kinds:
        return np.dtype(np.float64) if np.float64 in (a, b) else FLOAT32
    result = np.promote_types(a, b)
    if result.kind == "f":
        raise InputError(f"no integer type holds both {a} and {b}; convert one with astype")
    return result


def common_type(*values: Any, dtypes: Iterable[DType] = ()) -> DType:
    typed = [*map(_typed, values), *((dtype, True) for dtype in dtypes)]
    result = reduce(promoted, (dtype for dtype, firm in typed if firm), BOOL)
    for dtype, firm in typed:
        if not firm and "bif".index(kind_of(dtype)) > "bif".index(kind_of(result)):
            result = dtype
    return result


def float_type(*values: Any) -> DType:
    dtype = common_type(*values)
    return dtype if kind_of(dtype) == "f" else FLOAT32


def holds(dtype: DType, number: Any) -> bool:
    return dtype.kind not in "iu" or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def operand(value: Any, dtype: DType | None = None) -> Held | Array:
    """The value in a type, by default its own. An array of that type is not copied."""
    if isinstance(value, Stateful):
        value = operator.getitem(value, ...)  # type: ignore[call-overload]
    own, firm = _typed(value)
    dtype = own if dtype is None else dtype
    if isinstance(value, TracedInt):
        if is_readable(value) and not holds(dtype, value):
            raise InputError(f"{dtype} cannot hold {value!r}")
        value = op("Squeeze", ints([value]))
    elif isinstance(value, list | tuple) and _holds_tensors(value):
        rows = (op("Unsqueeze", operand(item, dtype), ints([0])) for item in value)
        return op("Concat", *rows, axis=0)
    elif not isinstance(value, Held):
        if isinstance(value, np.ndarray) and value.size >= TINY and (firm or dtype == FLOAT32):
            tracing = trace.current.get()
            value = tracing.weights.array(value) if tracing else host_array(value)
        else:
            with np.errstate(all="ignore"):
                return host_copy(value, dtype)
    same: Held | Array = value
    if same.dtype == dtype:
        return same
    return op("Cast", same, to=helper.np_dtype_to_tensor_dtype(dtype))


def tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """Like `operand`, but the result may be kept. Under jit an array is not copied."""
    result: Any = operand(value, dtype)
    if isinstance(result, np.ndarray):
        borrowed = isinstance(value, np.ndarray) and np.may_share_memory(result, value)
        result = wrap(result.copy() if borrowed and not trace.current.get() else result)
    kept: Tensor = result
    return kept


@cache
def widened(op_type: str, dtype: DType) -> DType:
    """The type itself if the op takes it, and else a wider one."""
    allowed = onnx.defs.get_schema(op_type).inputs[0].types
    name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
    if f"tensor({name})" in allowed:
        return dtype
    if kind_of(dtype) == "f":
        return FLOAT32
    return INT32 if dtype.itemsize < 4 else INT64


def apply(op_type: str, dtype: DType, *values: Any, **attributes: Any) -> Tensor:
    """An op whose operands and result all have `dtype`, even where ONNX wants a wider one."""
    wide = widened(op_type, dtype)
    operands = (operand(x if wide == dtype else operand(x, dtype), wide) for x in values)
    return tensor(op(op_type, *operands, **attributes), dtype)


def axes_of(axis: Axes, rank: int) -> tuple[int, ...]:
    """None stands for all of them."""
    if axis is None:
        return tuple(range(rank))
    try:
        return tuple(normalize_axis_tuple(axis, rank))
    except (TypeError, ValueError) as error:
        raise RangeError(f"the axis cannot be {axis!r} for rank {rank}: {error}") from None


def axis_of(axis: int, rank: int) -> int:
    return axes_of([axis], rank)[0]


def sizes_of(shape: Any) -> list[Any]:
    """A shape, or one size, as a list."""
    single = is_integer(shape) or getattr(shape, "ndim", None) == 0
    sizes = [shape] if single or not isinstance(shape, Iterable) else list(shape)
    if not all(hasattr(size, "__index__") for size in sizes):
        raise InputError(f"a shape is made of integers, not {shape!r}")
    return [size if isinstance(size, TracedInt) else size.__index__() for size in sizes]
