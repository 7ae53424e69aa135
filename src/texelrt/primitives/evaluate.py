"""Computes maps with NumPy: shape arithmetic, whose values may be sizes, and constant folding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from texelrt.errors import InputError
from texelrt.primitives import scalar
from texelrt.primitives.expr import Expr, Lookup, given
from texelrt.primitives.tensor import Map, Tensor
from texelrt.primitives.types import NUMPY, Array, Type
from texelrt.sizes.formula import Formula, as_size, deferred
from texelrt.sizes.index import Atom, Division, Index, Var
from texelrt.sizes.size import Dim, Size, fits

# What sizes can go through and stay symbolic. Any other op makes formulas of them.
_SYMBOLIC = ("add", "sub", "mul", "div", "min", "max", *scalar.COMPARISONS)
_REDUCERS: dict[str, Any] = scalar.OPERATIONS | {"peak": np.fmax}


def evaluate(source: Map, contents: Callable[[Tensor], Array]) -> Array:
    """The elements of a map, in the type that it computes in, or as objects if any is a size."""
    shape = tuple(int(variable.extent) for variable in source.variables)
    grid = dict(zip(source.variables, np.indices(shape, sparse=True), strict=True))
    value = _Evaluator(contents, grid, len(shape), np.array(True), {})(source.value)
    if source.value.type != "f32" and _has(value, Formula):
        value = np.asarray(np.frompyfunc(as_size, 1, 1)(value[..., None]))[..., 0]
        value = _settled(
            value.astype(bool) if source.value.type == "bool" else value, source.value.type
        )
    return np.broadcast_to(value, shape)


def _has(array: Array, kinds: Any) -> bool:
    return array.dtype == object and any(isinstance(x, kinds) for x in array.flat)


def _settled(value: Any, type: Type) -> Array:
    array: Array = np.asarray(value)
    return array if _has(array, Size | Formula) else _concrete(array, type)


def _wrapped(array: Array, type: Type) -> Array:
    """Integers wrap around and polynomials do not, so a size out of range becomes a number."""
    if array.dtype != object or type in ("bool", "f32"):
        return array
    limits = np.iinfo(NUMPY[type])

    def wrap(value: Dim) -> Dim:
        # Most sizes get the first guard anyway.
        if (limits.min < 0 and fits(value)) or limits.min <= value <= limits.max:
            return value
        return (int(value) - limits.min) % (1 << limits.bits) + limits.min

    return np.asarray(np.frompyfunc(wrap, 1, 1)(array[..., None]))[..., 0]


def _concrete(array: Array, type: Type) -> Array:
    if array.dtype == object:
        array = np.array(list(map(float if type == "f32" else int, array.flat)), object).reshape(
            array.shape
        )
    return array.astype(NUMPY[type], copy=False)


def _reduced(reduction: Expr, terms: Array) -> Any:
    with np.errstate(all="ignore"):
        return _REDUCERS[reduction.data].reduce(terms, axis=0, dtype=terms.dtype)


class _Evaluator:
    def __init__(
        self,
        contents: Callable[[Tensor], Array],
        grid: dict[Var, Array],
        rank: int,
        mask: Array,
        known: dict[Expr, Array],
    ) -> None:
        self.contents, self.grid, self.rank, self.mask = contents, grid, rank, mask
        self.known, self.done = known, dict(known)

    def __call__(self, expr: Expr) -> Array:
        if expr not in self.done:
            self.done[expr] = _settled(self._compute(expr), expr.type)
        return self.done[expr]

    def _compute(self, expr: Expr) -> Any:
        match expr.op:
            case "const":
                return np.array(expr.constant, NUMPY[expr.type])
            case "index":
                return self._index(expr.indices[0])
            case "negative":
                return self._index(expr.indices[0]) < 0
            case "load":
                return self._load(expr)
            case "select" | "masked":
                condition = self(expr.args[0])
                if expr.op == "select" and condition.dtype == object:
                    return self._formulas(expr, np.where)
                condition = _concrete(condition, "bool")
                inner = self if expr.op == "select" else self._inner(mask=self.mask & condition)
                return np.where(condition, inner(expr.args[1]), self(expr.args[2]))
            case "require":
                if np.any(self.mask & ~_concrete(self(expr.args[0]), "bool")):
                    raise InputError(expr.data)
                return self(expr.args[1])
            case "reduce":
                return self._reduce(expr)
            case "fold":
                return self._fold(expr)
        return self._arithmetic(expr)

    def _arithmetic(self, expr: Expr) -> Any:
        args = [self(arg) for arg in expr.args]
        if any(arg.dtype == object for arg in args):
            exact = not any(_has(arg, Formula) for arg in args)
            if exact and expr.op == "cast" and expr.type in ("i32", "i64"):
                return _wrapped(args[0], expr.type)
            if exact and expr.op in _SYMBOLIC:
                # The extra axis keeps NumPy from unwrapping the objects.
                value = scalar.OPERATIONS[expr.op](*(a.astype(object)[..., None] for a in args))
                return _wrapped(value[..., 0], expr.type)
            return self._formulas(expr, lambda *fixed: scalar.compute(expr.op, expr.type, fixed))
        return scalar.compute(expr.op, expr.type, args)

    def _formulas(self, expr: Expr, function: Callable[..., Array]) -> Any:
        kinds = [NUMPY[arg.type] for arg in expr.args]

        def compute(*values: Any) -> Any:
            return function(
                *(np.array(x).astype(k) for x, k in zip(values, kinds, strict=True))
            ).item()

        each = np.frompyfunc(partial(deferred, compute), len(kinds), 1)
        return np.asarray(each(*(self(arg)[..., None] for arg in expr.args)))[..., 0]

    def _inner(
        self,
        grid: dict[Var, Array] | None = None,
        rank: int = 0,
        mask: Array | None = None,
        known: dict[Expr, Array] | None = None,
    ) -> _Evaluator:
        return _Evaluator(
            self.contents,
            self.grid | (grid or {}),
            self.rank + rank,
            self.mask if mask is None else mask,
            self.known | (known or {}),
        )

    def _index(self, index: Index) -> Array:
        total = np.array([index.constant])
        for atom, factor in index.terms.items():
            total = total + self._atom(atom)[..., None] * np.array([factor])
        return total[..., 0]

    def _atom(self, atom: Atom) -> Array:
        if isinstance(atom, Var):
            return self.grid[atom]
        if isinstance(atom, Lookup):
            return np.asarray(np.clip(_concrete(self(atom.value), "i64"), 0, int(atom.extent) - 1))
        assert isinstance(atom, Division)
        top, bottom = _concrete(self._index(atom.top), "i64"), int(atom.bottom)
        return np.asarray(top % bottom if atom.remainder else top // bottom)

    def _load(self, expr: Expr) -> Any:
        array = self.contents(expr.data)
        if [index.atom for index in expr.indices] == list(self.grid):
            # Inside a reduction the loops' axes come first, so the array would not line up.
            in_order = all(axis.ndim == array.ndim for axis in self.grid.values())
            if in_order and array.shape == tuple(axis.size for axis in self.grid.values()):
                return array
        at = [_concrete(self._index(index), "i64") for index in expr.indices]
        return array[tuple(np.clip(i, 0, n - 1) for i, n in zip(at, array.shape, strict=True))]

    def _reduce(self, expr: Expr) -> Any:
        shape = [int(variable.extent) for variable in expr.binds]
        axes = np.indices((*shape, *[1] * self.rank), sparse=True)
        value = self._inner(dict(zip(expr.binds, axes, strict=False)), len(shape))(expr.args[0])
        value = np.broadcast_to(value, np.broadcast_shapes(value.shape, (*shape, *[1] * self.rank)))
        flat = value.reshape(-1, *value.shape[len(shape) :], 1)
        if _has(flat, Formula):

            def combine(*terms: Any) -> Any:
                return _reduced(expr, np.array(terms).astype(NUMPY[expr.type])).item()

            columns = flat.reshape(len(flat), -1).T
            totals = [deferred(combine, *column) for column in columns]
            return np.array(totals, object).reshape(flat.shape[1:-1])
        total = _reduced(expr, flat)
        return _wrapped(total[..., 0], expr.type)

    def _fold(self, expr: Expr) -> Array:
        (variable,) = expr.binds
        count, value = _concrete(self(expr.args[0]), "i64"), self(expr.args[1])
        for step in range(int(count.max())):
            carry = {given("carry", expr.type, variable): value}
            inner = self._inner({variable: np.array(step)}, 0, self.mask & (step < count), carry)
            value = np.where(step < count, inner(expr.args[2]), value)
        return value
