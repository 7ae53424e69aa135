"""Tensors, and the primitives that define them.

A tensor says what each of its elements is. Whether it is ever stored is the planner's choice.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from texelrt import limits
from texelrt.errors import InputError
from texelrt.primitives import expr as ex
from texelrt.primitives import types
from texelrt.primitives.expr import Expr
from texelrt.primitives.types import Array, DType
from texelrt.sizes.index import Index, IndexLike, Var, flatten
from texelrt.sizes.size import Dim, Size, hint, product

Shape: TypeAlias = tuple[Dim, ...]

_serials = itertools.count()


class Need(IntEnum):
    """How far back from a tensor nothing may be rounded to halves. `plan.precision` carries it."""

    NONE = 0
    ITSELF = 1  # and what it is a copy of
    LOGIT = 2  # back to the last products' sums, since a mask is beyond a half's range
    DECISION = 3  # and those products' factors, unless earlier products have rounded them anyway
    ANGLE = 4  # all the way: the error of a sine is the absolute error of its angle


@dataclass(eq=False)
class Fed:
    """A value that each run supplies."""

    name: str
    # Gives the contents, under guards, where they are few and on the host.
    contents: Callable[[], Array] | None = None


@dataclass(eq=False)
class Known:
    """A constant. An array of objects holds sizes."""

    array: Array
    # How they were computed. Sizes cannot be stored, so a kernel that loads them needs it.
    definition: Map | None = None


@dataclass(eq=False)
class Primitive:
    """A computed tensor. `variables` index the result, and `exprs` may use `loops` as well."""

    variables: tuple[Var, ...]
    exprs: tuple[Expr, ...]
    loops: tuple[Var, ...] = ()
    # Of a product or attention: whether its factors may be rounded to halves, for matrix units.
    halves: bool = field(default=False, kw_only=True)


@dataclass(eq=False)
class Map(Primitive):
    """Each element is one expression, which may hold reductions."""

    # Decodes narrow weights: its readers do that, so the wide form is never stored.
    decodes: bool = False
    # The tensor that this one is the softmax of, along its last axis.
    softmax_of: Tensor | None = None
    # The tensor that this one only rounds to a narrower float. Fused attention skips that.
    rounds: Tensor | None = None
    # The axis along which it is a concatenation, and the parts.
    joins: tuple[int, tuple[Tensor, ...]] | None = None

    @property
    def value(self) -> Expr:
        return self.exprs[0]


@dataclass(eq=False, kw_only=True)
class Update(Map):
    """`base` with `rows` written from `starts` on. It is a plain map unless the planner can write
    to the memory of `base`."""

    base: Tensor
    rows: Tensor
    starts: tuple[Dim, ...]
    in_place: bool = False  # whether `base` may change
    # Or the axis along which the rows follow `base`, as long as computing `check` does not fail.
    axis: int | None = None
    check: Tensor | None = None


NOT_AN_APPEND = "the rows do not follow the past"  # how an update's check fails


@dataclass(eq=False)
class Contraction(Primitive):
    """The sum over `loops` of the product of two expressions: products and convolutions."""

    exact: bool = field(default=False, kw_only=True)  # whether whole sums may not be off by a half

    def as_map(self) -> Map:
        a, b = self.exprs
        return Map(self.variables, (ex.reduce_over("add", self.loops, a * b),))


@dataclass(eq=False)
class Attention(Primitive):
    """softmax(score) @ value, where the score is any function of query . key.

    `variables` end with the query's position and the value's channel. `loops` are the key's
    position and channel. `exprs` are the query, the key, the value and the score, which reads the
    dot product as `DOT`. Where the score has a mask that `plan.masks` can read, five more follow:
    the score of a key that the mask leaves alone, and the four `bounds`.
    """

    zero_if_all_masked: bool = False

    @property
    def score(self) -> Expr:
        return self.exprs[3]

    @property
    def plain_score(self) -> Expr:
        return self.exprs[4 if self.bounds else 3]

    @property
    def bounds(self) -> tuple[Expr, ...]:
        """The start and end of the keys that count, and of those that have the plain score.

        They hold for a run of `BOUNDED_QUERIES`.
        """
        return self.exprs[5:]


DOT = ex.given("dot", "f32")
BOUNDED_QUERIES = 16


class Tensor:
    def __init__(self, shape: Sequence[Dim], dtype: DType, source: Fed | Known | Primitive) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.type = types.compute_type(dtype)
        self.source = source
        self.serial: float = next(_serials)  # ascending in the order of computation
        # Axes from outermost to innermost in memory. An op may wish for one; the planner decides.
        self.order: tuple[int, ...] | None = None
        self.storage: Any = None  # how it is stored, once the planner has chosen
        self.need = Need.NONE  # an op may state one; the planner adds what its readers need
        self.may_be_half = False  # the planner's verdict
        self.origin: Any = None  # the graph node that made it

    def __repr__(self) -> str:
        return f"Tensor({list(map(hint, self.shape))}, {self.dtype})"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def empty(self) -> bool:
        return 0 in map(hint, self.shape)

    @property
    def array(self) -> Array | None:
        """The contents, if this is a plain constant."""
        if isinstance(self.source, Known) and self.source.array.dtype != object:
            return self.source.array
        return None

    @property
    def input_name(self) -> str | None:
        """Under which a run feeds it. What a loop carries is a kind of `Fed` that has none."""
        return self.source.name if type(self.source) is Fed else None

    def __getitem__(self, key: IndexLike | Sequence[IndexLike]) -> Expr:
        """One element. The indices must be in range, unless the result is `masked`."""
        indices = tuple(map(Index.of, key if isinstance(key, Sequence) else [key]))
        if len(indices) != self.rank:
            raise InputError(f"expected a tensor of rank {len(indices)}, not {self.rank}")
        if self.empty:
            return ex.const(0, self.type)
        if isinstance(self.source, Known):
            element = self._known_element(self.source.array, indices)
            if element is not None:
                return element
        return ex.node("load", self.type, indices=indices, data=self)

    def _known_element(self, array: Array, indices: tuple[Index, ...]) -> Expr | None:
        if array.size == 1 or not any(array.strides):
            return ex.const(array.flat[0], self.type)
        if not any(index.terms or isinstance(index.constant, Size) for index in indices):
            # Only a masked load can be out of range, and then any element will do.
            at = tuple(hint(i.constant) % n for i, n in zip(indices, array.shape, strict=True))
            return ex.const(array[at], self.type)
        if array.dtype != object:
            return None
        position = flatten(indices, self.shape)
        result = ex.const(array.flat[-1], self.type)
        for step in reversed(range(array.size - 1)):
            result = ex.select(
                ex.less(position, step + 1), ex.const(array.flat[step], self.type), result
            )
        return result


def renumber(tensors: Sequence[Tensor]) -> None:
    """Makes this the order of computation."""
    for each in tensors:
        each.serial = next(_serials)


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    array = np.asarray(value, dtype)
    return Tensor(array.shape, array.dtype, Known(array))


def sizes(dims: Sequence[Dim] | Dim, dtype: DType = types.INT64) -> Tensor:
    """A vector of sizes, or one size as a scalar."""
    array = np.array(dims, object)
    if not any(isinstance(dim, Size) for dim in array.flat):
        return constant(array, dtype)
    return Tensor(array.shape, dtype, Known(array))


def _checked(shape: Sequence[Dim]) -> Shape:
    """Makes an empty axis a literal, so that every symbolic size is positive."""
    dims = [dim if isinstance(dim, Size) else int(dim) for dim in shape]
    if any(dim < 0 for dim in dims):
        raise InputError(f"the result would have the shape {list(map(hint, dims))}")
    dims = [dim if dim else 0 for dim in dims]
    if len(dims) > limits.MAX_COMPUTED_RANK:
        raise InputError(f"a rank of {len(dims)} is over the limit of {limits.MAX_COMPUTED_RANK}")
    if product(dims) > limits.MAX_ELEMENTS or max(map(hint, dims), default=0) > limits.MAX_ELEMENTS:
        raise InputError(
            f"a tensor of shape {list(map(hint, dims))} is over the limit of "
            f"{limits.MAX_ELEMENTS:,} elements"
        )
    return tuple(dims)


def tensor(shape: Sequence[Dim], dtype: DType, element: Callable[..., Expr]) -> Tensor:
    """The map whose element at `indices` is `element(*indices)`."""
    shape = _checked(shape)
    if 0 in map(hint, shape):
        return Tensor(shape, dtype, Known(np.zeros(0, dtype)))
    variables = tuple(map(Var, shape))
    value = element(*map(Index.of, variables))
    if value.type != types.compute_type(dtype):
        raise TypeError(f"a {dtype} tensor cannot hold {value.type} values")
    return Tensor(shape, dtype, Map(variables, (_wrapped(value, dtype),)))


def _wrapped(value: Expr, dtype: DType) -> Expr:
    """Narrow integers compute in 32 bits, and wrap around when they become a tensor."""
    spare = 32 - types.bits(dtype)
    if spare <= 0 or value.type not in ("i32", "u32"):
        return value
    if value.op == "load" and value.data.dtype == dtype:
        return value
    return (value << spare) >> spare


def contraction(
    shape: Sequence[Dim],
    dtype: DType,
    extents: Sequence[Dim],
    factors: Callable[[tuple[Index, ...], tuple[Index, ...]], tuple[Expr, Expr]],
    order: Sequence[int] | None = None,
) -> Tensor:
    """Sums the product of `factors(indices, summed)` over `summed` in the box `extents`.

    The last of `extents` should be the one along which the factors are contiguous. `order` is the
    result's layout: its innermost axis should be one that only one factor depends on.
    """
    shape = _checked(shape)
    if 0 in map(hint, (*shape, *_checked(extents))):
        return tensor(shape, dtype, lambda *_: ex.const(0, types.compute_type(dtype)))
    variables, loops = tuple(map(Var, shape)), tuple(map(Var, extents))
    exprs = factors(tuple(map(Index.of, variables)), tuple(map(Index.of, loops)))
    source = Contraction(variables, exprs, loops)
    if types.is_float(dtype):
        result = Tensor(shape, dtype, source)
    else:
        value = _wrapped(source.as_map().value, dtype)
        result = Tensor(shape, dtype, Map(variables, (value,)))
    result.order = None if order is None else tuple(order)
    return result
