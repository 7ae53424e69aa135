"""Turns a stage's inputs into symbolic tensors, and tells whether later ones suit the same plan."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import repeat
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from texelrt.errors import UnsupportedError
from texelrt.primitives import types
from texelrt.primitives.compose import resized
from texelrt.primitives.tensor import Fed, Known, Tensor, tensor
from texelrt.primitives.types import Array
from texelrt.runtime.growth import Form, Prefix
from texelrt.sizes.formula import deferred
from texelrt.sizes.size import Dim, Scope

# What is expected of a shape: for each axis a fixed size, a name that equal axes share, or None.
Pattern: TypeAlias = tuple[int | str | None, ...]

_MOST_VALUES = 64  # in an input whose values a plan may depend on
_MOST_COPIED = 2**16
_SHAPE = attrgetter("shape")


def _shape_and_room(prefix: Prefix) -> Any:
    return *prefix.shape, prefix.form.room


def _values(array: Array) -> Any:
    return array.ravel().tolist()


def _bits(array: Array) -> Any:
    return _values(array.view(np.int32))


def _float(bits: int) -> float:
    return float(np.int32(bits).view(np.float32))


_READERS = _SHAPE, _values, _bits


def _kind(value: Any) -> Any:
    """What must be equal for two values to share a plan."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim
    if hasattr(value, "storage"):
        return value.dtype, len(value.shape), value.storage
    return None


def lookalikes(values: Mapping[str, Any]) -> dict[str, Any]:
    """To plan for after the run, when the caller's arrays may have changed or be gone."""
    return {
        name: _lookalike(value) if isinstance(value, np.ndarray) else value
        for name, value in values.items()
    }


def _lookalike(array: Array) -> Array:
    if array.size <= _MOST_COPIED:
        return array.copy()
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


class Feeds:
    def __init__(self, scope: Scope, literal: bool) -> None:
        self._scope, self._literal = scope, literal
        self._kinds: dict[str, Any] = {}
        # Where the symbols come from, in order: a value's shape, or else its contents.
        self._sources: list[tuple[str, Callable[[Any], Any]]] = []
        self.roomy: dict[Tensor, str] = {}  # inputs that are the first part of their memory
        self._states: dict[str, str] = {}  # each one's signature, which is quick to compare
        # A cache's layers take their sizes from the first that is like them.
        self._firsts: dict[tuple[Form, Pattern | None], tuple[str, list[Dim], Dim]] = {}
        self._alike: dict[str, list[str]] = {}
        self._exact: dict[str, bytes] = {}
        self._named: dict[tuple[str, int], Dim] = {}

    def tensor(self, name: str, value: Any, pattern: Pattern | None) -> Tensor:
        if signature := getattr(value, "signature", None):
            self._states[name] = signature
            state = Tensor(value.shape, value.dtype, Fed(name))
            state.storage = value.storage
            return state
        if isinstance(value, Prefix) and 0 not in value.shape:
            return self._prefix(name, value, pattern)
        shape = self._shape(name, value, pattern, _SHAPE)
        if 0 in value.shape:
            return Tensor(shape, value.dtype, Known(np.zeros(0, value.dtype)))
        small = isinstance(value, np.ndarray) and value.ndim <= 1 and value.size <= _MOST_VALUES
        reader = cache(partial(self.contents, name, value.copy(), shape)) if small else None
        fed = Tensor(shape, value.dtype, Fed(name, reader))
        fed.storage = getattr(value, "storage", None)
        return fed

    def _shape(
        self, name: str, value: Any, pattern: Pattern | None, read: Callable[[Any], Any]
    ) -> list[Dim]:
        self._kinds[name] = _kind(value)
        if self._kinds[name] is None:
            raise UnsupportedError("sequences, maps and optional values have no GPU form")
        types.compute_type(value.dtype)
        self._sources.append((name, read))
        if pattern is None or len(pattern) != len(value.shape):
            pattern = (None,) * len(value.shape)
        return list(map(self._axis, value.shape, pattern))

    def _prefix(self, name: str, value: Prefix, pattern: Pattern | None) -> Tensor:
        if (key := (value.form, pattern)) not in self._firsts:
            shape = self._shape(name, value, pattern, _shape_and_room)
            self._firsts[key] = name, shape, self._scope.symbol(value.form.room)
        first, shape, room = self._firsts[key]
        self._alike.setdefault(first, []).append(name)
        whole = Tensor(resized(shape, value.axis, room), value.dtype, Fed(name))
        whole.storage = value.whole.storage
        view = tensor(shape, value.dtype, lambda *at: whole[at])
        self.roomy[view] = name
        return view

    def _axis(self, size: int, expected: int | str | None) -> Dim:
        symbol = self._scope.symbol(size)
        if self._literal or expected == size:
            return int(symbol)
        if not isinstance(expected, str):
            return symbol
        first = self._named.setdefault((expected, size), symbol)
        return first if first == symbol else symbol  # always equal here; comparing makes the guard

    def contents(self, name: str, value: Array, shape: list[Dim] | tuple[Dim, ...]) -> Array:
        """An input's values: symbols for integers, formulas for floats, and else exactly these."""
        fixed = [int(dim) for dim in shape]
        if value.dtype == np.float32 and value.size <= _MOST_VALUES and not self._literal:
            self._sources.append((name, _bits))
            floats = [deferred(_float, self._scope.symbol(bits)) for bits in _bits(value)]
            return np.array(floats, object).reshape(fixed)
        if value.dtype.kind not in "iu" or self._literal:
            self._exact[name] = value.tobytes()
            return value
        self._sources.append((name, _values))
        return np.array([self._scope.symbol(x) for x in value.ravel().tolist()], object).reshape(
            fixed
        )

    def described(self) -> list[Any] | None:
        """As plain data, if all the inputs were states or on the host."""
        if any(kind is None or len(kind) > 2 for kind in self._kinds.values()):
            return None
        return [
            {name: (dtype.name, rank) for name, (dtype, rank) in self._kinds.items()},
            [(name, _READERS.index(read)) for name, read in self._sources],
            {name: exact.hex() for name, exact in self._exact.items()},
            self._scope.symbols,
            self._states,
        ]

    @classmethod
    def restored(cls, described: list[Any]) -> Feeds:
        """Serves only to ask for `symbols`."""
        feeds = cls(Scope(), literal=False)
        kinds, sources, exact, feeds._scope.symbols, states = described
        feeds._states = {name: sys.intern(signature) for name, signature in states.items()}
        feeds._kinds = {name: (np.dtype(dtype), rank) for name, (dtype, rank) in kinds.items()}
        feeds._sources = [(name, _READERS[reader]) for name, reader in sources]
        feeds._exact = {name: bytes.fromhex(text) for name, text in exact.items()}
        return feeds

    def symbols(self, values: Mapping[str, Any]) -> list[int] | None:
        """The symbols' values, or None if the inputs are of other kinds than the plan's."""
        if states := self._states:
            found_states = map(getattr, map(values.get, states), repeat("signature"), repeat(None))
            if list(found_states) != list(states.values()):
                return None
        for name, kind in self._kinds.items():
            if _kind(values.get(name)) != kind:
                return None
        for first, names in self._alike.items():
            forms = list(map(getattr, map(values.get, names), repeat("form"), repeat(None)))
            if forms.count(values[first].form) < len(names):
                return None
        for name, exact in self._exact.items():
            if values[name].tobytes() != exact:
                return None
        found: list[int] = []
        for name, read in self._sources:
            found += read(values[name])
        return found if len(found) == self._scope.symbols else None
