"""The sizes and the int arguments of a function that is being traced."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from texelrt.errors import InputError
from texelrt.primitives.types import Array, DType
from texelrt.sizes.size import Dim, hint

_LIMIT = 2**31  # shaders take sizes as 32-bit integers


class Recorder(Protocol):
    def combine(self, op_type: str, a: TracedInt | int, b: TracedInt | int) -> str:
        """Adds a node on two integers, and gives the name of its result."""


def _arithmetic(op_type: str, function: Callable[[Any, Any], Any], swap: bool = False) -> Any:
    def method(self: TracedInt, other: Any) -> Any:
        if isinstance(other, TracedInt | int | np.integer):
            return self._combined(op_type, function, *((other, self) if swap else (self, other)))
        return _on_value(function, swap)(self, other)

    return method


def _on_value(function: Callable[[Any, Any], Any], swap: bool = False) -> Any:
    """An operator that sizes do not have. The trace then serves this value alone."""

    def method(self: TracedInt, other: Any) -> Any:
        if hasattr(other, "_held"):  # a tensor takes it as data
            return NotImplemented
        other = other.value() if isinstance(other, TracedInt) else other
        return function(other, self.value()) if swap else function(self.value(), other)

    return method


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    def method(self: TracedInt, other: Any) -> Any:
        if isinstance(other, TracedInt | int | np.integer):
            return function(self._readable(), _dim(other, read=True))
        if other is None or isinstance(other, str):
            return NotImplemented
        return _on_value(function)(self, other)

    return method


class TracedInt:
    """Acts like an `int`. Sums, products and quotients stay data.

    A comparison answers for this call, and the trace then serves the calls that answer alike.
    """

    __slots__ = ("dim", "name", "numpy_type", "recorder", "unknown")
    __array_priority__ = 50  # below a tensor's

    def __init__(
        self,
        recorder: Recorder,
        dim: Dim,
        name: str,
        unknown: bool = False,
        numpy_type: DType | None = None,
    ) -> None:
        self.recorder, self.dim = recorder, dim
        self.name = name  # in the graph, where it is a vector of one int64
        self.unknown = unknown  # whether the values of a tensor decide it
        self.numpy_type = numpy_type  # of the NumPy integer that it stands for

    def _readable(self) -> Dim:
        if self.unknown:
            raise InputError(
                "this size depends on the values of a tensor, so it cannot be read while "
                "texelrt.jit traces; use it only as a size, or keep the shape fixed with where()"
            )
        return self.dim

    def value(self) -> Any:
        number = int(self._readable())
        return number if self.numpy_type is None else self.numpy_type.type(number)

    def _combined(self, op_type: str, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        unknown = any(isinstance(x, TracedInt) and x.unknown for x in (a, b))
        left, right = _dim(a), _dim(b)
        if unknown and op_type == "Div":  # its sign is unknown, so the division is made exact
            rest = TracedInt(self.recorder, left % right, self.recorder.combine("Mod", a, b), True)
            a = a - rest
        # ONNX's Div rounds toward zero, and Python's down.
        plain = op_type != "Div" or (left >= 0 and right > 0)
        result = function(left, right) if plain else None
        if result is None or not -_LIMIT < result < _LIMIT:
            return function(*(x.value() if isinstance(x, TracedInt) else x for x in (a, b)))
        types = [
            x.numpy_type if isinstance(x, TracedInt) else getattr(x, "dtype", None) for x in (a, b)
        ]
        numpy_type = next((dtype for dtype in types if dtype is not None), None)
        if isinstance(result, int) and not unknown:
            return result if numpy_type is None else numpy_type.type(result)
        name = self.recorder.combine(op_type, a, b)
        return TracedInt(self.recorder, result, name, unknown, numpy_type)

    __add__ = __radd__ = _arithmetic("Add", operator.add)
    __mul__ = __rmul__ = _arithmetic("Mul", operator.mul)
    __sub__, __rsub__ = (_arithmetic("Sub", operator.sub, swap) for swap in (False, True))
    __floordiv__ = _arithmetic("Div", operator.floordiv)
    __rfloordiv__ = _arithmetic("Div", operator.floordiv, swap=True)
    __truediv__, __rtruediv__ = (_on_value(operator.truediv, swap) for swap in (False, True))
    __pow__, __rpow__ = (_on_value(operator.pow, swap) for swap in (False, True))
    __lshift__, __rlshift__ = (_on_value(operator.lshift, swap) for swap in (False, True))
    __rshift__, __rrshift__ = (_on_value(operator.rshift, swap) for swap in (False, True))
    __and__ = __rand__ = _on_value(operator.and_)
    __or__ = __ror__ = _on_value(operator.or_)
    __xor__ = __rxor__ = _on_value(operator.xor)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __mod__(self, other: Any) -> Any:
        if isinstance(other, TracedInt | int | np.integer):
            return self - self // other * other
        return _on_value(operator.mod)(self, other)

    def __rmod__(self, other: Any) -> Any:
        if isinstance(other, int | np.integer):
            return other - other // self * self
        return _on_value(operator.mod, swap=True)(self, other)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __pos__(self) -> TracedInt:
        return self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __invert__(self) -> Any:
        return -1 - self

    def __bool__(self) -> bool:
        return bool(self._readable())

    def __index__(self) -> int:
        return int(self.value())

    def __float__(self) -> float:
        return float(self.value())

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.value(), digits)

    def __hash__(self) -> int:
        return hash(self.value())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value(), dtype)

    def __format__(self, spec: str) -> str:
        return format(self.value(), spec)

    def __str__(self) -> str:
        return str(self.value())

    def __repr__(self) -> str:
        """Shapes are printed in messages, which must not narrow the trace."""
        return "?" if self.unknown else str(hint(self.dim))


def _dim(number: Any, read: bool = False) -> Dim:
    if isinstance(number, TracedInt):
        return number._readable() if read else number.dim
    return int(number)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer | TracedInt) and not isinstance(value, bool)


def is_readable(number: Any) -> bool:
    return not (isinstance(number, TracedInt) and number.unknown)
