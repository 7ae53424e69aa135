"""Arithmetic on sizes that no polynomial can express, such as `floor(height * 0.75)` in floats."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from texelrt.sizes.size import Dim, Size


class Formula:
    """A call that waits for the values of its sizes. Making it a number records guards."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._function, self._args = function, args
        self.sizes: dict[Size, None] = {}
        for arg in args:
            if isinstance(arg, Size | Formula):
                self.sizes |= arg.sizes if isinstance(arg, Formula) else {arg: None}

    def _value(self, known: dict[Any, Any]) -> Any:
        def value_of(arg: Any) -> Any:
            if isinstance(arg, Formula):
                return arg._value(known)
            return known[arg] if isinstance(arg, Size) else arg

        if self not in known:
            known[self] = self._function(*map(value_of, self._args))
        return known[self]

    def __float__(self) -> float:
        return float(self._value({size: int(size) for size in self.sizes}))

    def __int__(self) -> int:
        return int(self._value({size: int(size) for size in self.sizes}))

    def as_size(self) -> Dim:
        @lru_cache(maxsize=1024)
        def compute(*values: int) -> int:
            return int(self._value(dict(zip(self.sizes, values, strict=True))))

        return next(iter(self.sizes)).scope.computed(compute, tuple(self.sizes))


def deferred(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, as a formula if it depends on a size."""
    waits = any(isinstance(arg, Size | Formula) for arg in args)
    return Formula(function, args) if waits else function(*args)


def as_size(value: Formula | Dim) -> Dim:
    return value.as_size() if isinstance(value, Formula) else value
