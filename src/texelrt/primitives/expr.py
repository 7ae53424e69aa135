"""Scalar expressions: the value of one element, as a function of its index.

Equal expressions are one object, so an expression is a DAG and can key a dict. Besides the
arithmetic in `scalar.OPERATIONS`, which every back end has, the ops are:

- `const`, `index` (an index as an i32), `negative` (whether an index is below zero)
- `load` of a tensor's element
- `masked`: like `select`, but the first branch may index out of range where the condition is false
- `require`: a value, and a condition whose failure makes the run raise an error
- `reduce` and `fold`: loops
- `given`: a value that a loop or a schedule supplies
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from texelrt.primitives import scalar
from texelrt.primitives.types import NUMPY, Type
from texelrt.sizes.index import Atom, Index, IndexLike, Var
from texelrt.sizes.size import Dim, Size, content, same, surely

Operand: TypeAlias = "Expr | Index | Size | int | float"
# `max` and `min` pass NaN on. `peak` is a quicker `max` that may drop it.
Reduction: TypeAlias = Literal["add", "mul", "max", "min", "peak", "and", "or"]

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


class Expr:
    __slots__ = ("__weakref__", "args", "binds", "data", "free", "indices", "op", "type")
    op: str
    type: Type
    args: tuple[Expr, ...]
    indices: tuple[Index, ...]
    binds: tuple[Var, ...]  # the variables that this node loops over
    data: Any
    free: frozenset[Var]

    @property
    def constant(self) -> Any:
        """The Python value of a `const`."""
        return struct.unpack("f", self.data)[0] if self.type == "f32" else self.data

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value: use `select`, `&` or `|`")

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        """For integers this rounds toward zero, and the divisor must not be zero."""
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self) if self.type == "f32" else 0 - self

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lshift__(self, other: Operand) -> Expr:
        """The count must be below the type's width."""
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return apply("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def eq(self, other: Operand) -> Expr:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return ~self.eq(other)

    def cast(self, type: Type) -> Expr:
        """Converts the value. A float that the integer type cannot hold gives any result."""
        if type == self.type:
            return self
        if type == "bool":
            return self.ne(0)
        if self.type == "bool":
            return select(self, const(1, type), const(0, type))
        if self.op == "cast" and self.type == "i64" and self.args[0].type == "i32":
            return self.args[0].cast(type)
        if (self.op, self.type, type) == ("cast", "i32", "f32") and self.args[0].op == "round":
            return self.args[0]
        return _folded("cast", type, (self,))

    def bitcast(self, type: Type) -> Expr:
        """The same 32 bits as another type."""
        return self if type == self.type else _folded("bitcast", type, (self,))


def node(
    op: str,
    type: Type,
    args: tuple[Expr, ...] = (),
    indices: tuple[Index, ...] = (),
    binds: tuple[Var, ...] = (),
    data: Any = None,
) -> Expr:
    """The one node with these parts, unsimplified."""
    key = (op, type, args, indices, binds, data)
    found = _interned.get(key)
    if found is None:
        found = Expr()
        found.op, found.type, found.args, found.indices, found.binds, found.data = key
        free = [arg.free for arg in args] + [index.free for index in indices]
        found.free = frozenset().union(*free).difference(binds)
        _interned[key] = found
    return found


def const(value: Any, type: Type) -> Expr:
    if isinstance(value, Size | Index):
        return index_value(value).cast(type)
    if type == "f32":
        # Kept as bits, since NaN differs from itself and -0.0 equals 0.0.
        with np.errstate(over="ignore"):
            return node("const", type, data=np.float32(value).tobytes())
    if type == "bool":
        return node("const", type, data=bool(value))
    limits = np.iinfo(NUMPY[type])
    return node("const", type, data=(int(value) - limits.min) % 2**limits.bits + limits.min)


TRUE = const(True, "bool")
FALSE = const(False, "bool")


def index_value(index: IndexLike) -> Expr:
    index = Index.of(index)
    if not index.terms and isinstance(index.constant, int):
        return const(index.constant, "i32")
    return node("index", "i32", indices=(index,))


def _alike(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    """Gives numbers and indices the type of the expressions beside them."""
    types = {operand.type for operand in operands if isinstance(operand, Expr)}
    if len(types) > 1:
        raise TypeError(f"operands have different types: {', '.join(sorted(types))}")
    if not types:
        types = {"f32" if any(isinstance(operand, float) for operand in operands) else "i32"}
    (type,) = types
    return tuple(x if isinstance(x, Expr) else const(x, type) for x in operands)


def _folded(op: str, type: Type, args: tuple[Expr, ...]) -> Expr:
    if all(arg.op == "const" for arg in args):
        values = [np.array(arg.constant, NUMPY[arg.type]) for arg in args]
        return const(scalar.compute(op, type, values).item(), type)
    return node(op, type, args)


def apply(op: str, *operands: Operand) -> Expr:
    """One of `scalar.OPERATIONS`."""
    args = _alike(operands)
    type = args[0].type
    if len(args) == 2:
        for value, other in (args, args[::-1]):
            if other.op == "const" and _is_neutral(op, other, other is args[1]):
                return value
            if (op == "and" and other is FALSE) or (op == "or" and other is TRUE):
                return other
    return _folded(op, "bool" if op in scalar.COMPARISONS else type, args)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """`a * b + c` for floats, in one instruction."""
    return apply("fma", a, b, c)


def _is_neutral(op: str, value: Expr, on_right: bool) -> bool:
    if op == "mul" or (op == "div" and on_right):
        return bool(value.constant == 1)
    if op in ("add", "or", "xor") or (op in ("sub", "shl", "shr") and on_right):
        return bool(value.constant == 0)
    return op == "and" and value is TRUE


def select(condition: Expr, then: Operand, otherwise: Operand, op: str = "select") -> Expr:
    a, b = _alike((then, otherwise))
    if condition.op == "const":
        return a if condition.constant else b
    return a if a is b else node(op, a.type, (condition, a, b))


def masked(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """`select`, where `then` may load out of range while the condition is false."""
    return select(condition, then, otherwise, "masked")


def require(condition: Expr, value: Expr, message: str) -> Expr:
    """`value`. If the back end can tell that the condition is false, the run fails instead."""
    if condition is TRUE:
        return value
    return node("require", value.type, (condition, value), data=message)


def less(a: IndexLike, b: IndexLike) -> Expr:
    """`a < b`, decided here where the ranges decide it."""
    difference = Index.of(a) - b
    if surely(difference.low):
        return FALSE
    if surely(-1 - difference.high):
        return TRUE
    # Dividing through makes the lanes of one vector share one test.
    common = math.gcd(*map(content, difference.terms.values()))
    if common > 1 and isinstance(difference.constant, int):
        difference //= common
    return node("negative", "bool", indices=(difference,))


def equal(a: IndexLike, b: IndexLike) -> Expr:
    return less(a, Index.of(b) + 1) & less(b, Index.of(a) + 1)


def inside(index: IndexLike, extent: IndexLike) -> Expr:
    """`0 <= index < extent`."""
    return less(-1, index) & less(index, extent)


class Lookup(Atom):
    """An index that comes from data. It is clamped, so it never leaves its range."""

    def __init__(self, value: Expr, extent: Dim) -> None:
        self.value, self.extent, self.free = value, extent, value.free

    def __hash__(self) -> int:
        return hash((self.value, self.extent))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Lookup)
            and self.value is other.value
            and same(self.extent, other.extent)
        )


def lookup(value: Expr | Index, extent: Dim) -> Index:
    """`value` as an index, clamped into `range(extent)`. It must fit in 32 bits."""
    value = value.cast("i32") if isinstance(value, Expr) else index_value(value)
    if value.op in ("const", "index"):
        index = value.indices[0] if value.indices else Index.of(value.constant)
        if inside(index, extent) is TRUE:
            return index
    return Index.of(Lookup(value, extent))


def identity(kind: Reduction, type: Type) -> Expr:
    """The result of reducing nothing."""
    if kind in ("add", "or"):
        return const(0, type)
    if kind in ("mul", "and"):
        return const(1, type)
    if type in ("f32", "bool"):
        return const(
            (math.inf if kind == "min" else -math.inf) if type == "f32" else kind == "min", type
        )
    limits = np.iinfo(NUMPY[type])
    return const(limits.max if kind == "min" else limits.min, type)


def reduce(kind: Reduction, extents: Sequence[Dim], body: Callable[..., Expr]) -> Expr:
    """Combines `body(*indices)` over a box of indices, in no particular order."""
    if any(extent == 0 for extent in extents):
        return identity(kind, body(*(Index.of(Var(2)) for _ in extents)).type)
    variables = [Var(extent) for extent in extents]
    return reduce_over(kind, variables, body(*map(Index.of, variables)))


def reduce_over(kind: Reduction, variables: Sequence[Var], value: Expr) -> Expr:
    loops = tuple(variable for variable in variables if not same(variable.extent, 1))
    return node("reduce", value.type, (value,), binds=loops, data=kind) if loops else value


def given(name: str, type: Type, *variables: Var) -> Expr:
    """A value that is supplied from outside, and changes with `variables`."""
    return node("given", type, indices=tuple(Index({v: 1}) for v in variables), data=name)


def fold(
    limit: Dim,
    start: Expr,
    step: Callable[[Index, Expr], Expr],
    count: Expr | None = None,
    sweeps: bool = False,
) -> Expr:
    """`value = step(i, value)` for i in order, `count` times (an i32) but at most `limit` times.

    `sweeps` promises that one load moves with i, and that its indices never go back. It is the
    node's `data`.
    """
    if limit == 0:
        return start
    variable = Var(limit)
    value = step(Index({variable: 1}), given("carry", start.type, variable))
    steps = index_value(limit) if count is None else apply("min", count, limit)
    return node("fold", start.type, (steps, start, value), binds=(variable,), data=sweeps or None)


def scaling(value: Expr) -> tuple[Expr, float]:
    """What a float is a constant times, and that constant. Otherwise itself, and 1."""
    if value.type != "f32" or value.op not in ("mul", "div"):
        return value, 1.0
    inner, number = value.args
    if value.op == "mul" and inner.op == "const":
        inner, number = number, inner
    if number.op != "const" or not number.constant:
        return value, 1.0
    return inner, float(number.constant) ** (1 if value.op == "mul" else -1)
