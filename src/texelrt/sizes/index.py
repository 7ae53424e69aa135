"""Integer expressions over loop variables, simplified by the ranges of those variables.

Views compose by substituting one index into another. The rules here cancel the divisions that
reshapes bring, and show which neighbouring elements lie in one aligned vector or texel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

from texelrt.sizes.size import (
    Dim,
    Size,
    ceil_div,
    content,
    exact_quotient,
    is_multiple,
    product,
    same,
    surely,
)

IndexLike: TypeAlias = "Index | Dim"


class Atom:
    """A value in `range(extent)` that an index is a sum of multiples of."""

    extent: Dim
    free: frozenset[Var]


class Var(Atom):
    def __init__(self, extent: Dim) -> None:
        self.extent = extent
        self.free = frozenset([self])


class Division(Atom):
    """The quotient or the remainder of an index that is never negative."""

    def __init__(self, top: Index, bottom: Dim, remainder: bool) -> None:
        self.top, self.bottom, self.remainder = top, bottom, remainder
        self.extent = bottom if remainder else ceil_div(top.high + 1, bottom)
        self.free = top.free
        self._hash = hash((top, bottom, remainder))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Division)
            and self.remainder == other.remainder
            and same(self.bottom, other.bottom)
            and self.top == other.top
        )


class Index:
    """`constant + sum(factor * atom)`, where the constant and the factors are sizes."""

    def __init__(self, terms: dict[Atom, Dim], constant: Dim = 0) -> None:
        self.terms = terms
        self.constant = constant

    @staticmethod
    def of(value: IndexLike | Atom) -> Index:
        if isinstance(value, Index):
            return value
        if isinstance(value, Atom):
            return Index({} if same(value.extent, 1) else {value: 1})
        return Index({}, value if isinstance(value, Size) else int(value))

    @cached_property
    def _hash(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Structural equality. `primitives.expr.equal` compares values in a shader."""
        return (
            isinstance(other, Index)
            and same(self.constant, other.constant)
            and len(self.terms) == len(other.terms)
            and all(same(factor, other.terms.get(atom, 0)) for atom, factor in self.terms.items())
        )

    @cached_property
    def free(self) -> frozenset[Var]:
        return frozenset().union(*(atom.free for atom in self.terms))

    @cached_property
    def low(self) -> Dim:
        return sum((f * (a.extent - 1) for a, f in self.terms.items() if f < 0), self.constant)

    @cached_property
    def high(self) -> Dim:
        return sum((f * (a.extent - 1) for a, f in self.terms.items() if f >= 0), self.constant)

    @property
    def atom(self) -> Atom | None:
        """The atom that this index is, if it is no more than that."""
        if len(self.terms) != 1 or not same(self.constant, 0):
            return None
        ((atom, factor),) = self.terms.items()
        return atom if same(factor, 1) else None

    def __add__(self, other: IndexLike) -> Index:
        other = Index.of(other)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
            if same(terms[atom], 0):
                del terms[atom]
        return Index(terms, self.constant + other.constant)

    def __mul__(self, factor: Dim) -> Index:
        if same(factor, 1):
            return self
        if same(factor, 0):
            return Index({})
        return Index({a: f * factor for a, f in self.terms.items()}, self.constant * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other

    def __rsub__(self, other: IndexLike) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Index:
        """Rounds down, as Python does. The divisor is positive."""
        return self._divide(divisor, remainder=False)

    def __mod__(self, divisor: Dim) -> Index:
        return self._divide(divisor, remainder=True)

    def _divide(self, divisor: Dim, remainder: bool) -> Index:
        if not self.terms:
            return Index({}, self.constant % divisor if remainder else self.constant // divisor)
        whole, rest = self._split(divisor)
        if rest.low < 0:
            lift = ceil_div(-rest.low, divisor)
            whole, rest = whole - lift, rest + lift * divisor
        if not rest.terms:
            part = rest._divide(divisor, remainder)
        elif surely(divisor - 1 - rest.high):
            part = rest if remainder else Index({})
        else:
            part = rest._divide_rest(divisor, remainder)
        return part if remainder else whole + part

    def _divide_rest(self, divisor: Dim, remainder: bool) -> Index:
        for step in self._common_factors(divisor):
            coarse, fine = self._split(step)
            smaller = exact_quotient(divisor, step)
            if smaller is not None and surely(fine.low) and surely(step - 1 - fine.high):
                return coarse % smaller * step + fine if remainder else coarse // smaller
        inner = self.atom
        if isinstance(inner, Division) and not inner.remainder and not remainder:
            return inner.top // (inner.bottom * divisor)
        if isinstance(inner, Division) and inner.remainder:
            smaller = exact_quotient(inner.bottom, divisor)
            if smaller is not None:
                return inner.top % divisor if remainder else inner.top // divisor % smaller
        return Index.of(Division(self, divisor, remainder))

    def _common_factors(self, divisor: Dim) -> Iterator[Dim]:
        for factor in self.terms.values():
            if isinstance(factor, Size) and exact_quotient(divisor, factor) is not None:
                if factor > 0:
                    yield factor
            elif (common := math.gcd(content(factor), content(divisor))) > 1:
                yield common

    def _split(self, divisor: Dim) -> tuple[Index, Index]:
        """`whole` and `rest` such that this index is `whole * divisor + rest`."""
        whole: dict[Atom, Dim] = {}
        rest: dict[Atom, Dim] = {}
        for atom, factor in self.terms.items():
            quotient = exact_quotient(factor, divisor)
            if quotient is None:
                rest[atom] = factor
            else:
                whole[atom] = quotient
        constant = exact_quotient(self.constant, divisor)
        if constant is None:
            constant = self.constant // divisor if isinstance(divisor, int) else 0
        return Index(whole, constant), Index(rest, self.constant - constant * divisor)

    def is_multiple(self, factor: int) -> bool:
        return all(is_multiple(dim, factor) for dim in (*self.terms.values(), self.constant))

    def leaves(self) -> Iterator[Atom]:
        """The atoms other than divisions, at any depth."""
        for atom in self.terms:
            if isinstance(atom, Division):
                yield from atom.top.leaves()
            else:
                yield atom

    def replace(self, leaf: Callable[[Atom], Index]) -> Index:
        """This index with each leaf replaced, simplified again."""
        if (only := self.atom) is not None and not isinstance(only, Division):
            return leaf(only)
        result = Index({}, self.constant)
        for atom, factor in self.terms.items():
            if isinstance(atom, Division):
                value = atom.top.replace(leaf).merged()._divide(atom.bottom, atom.remainder)
            else:
                value = leaf(atom)
            result += value * factor
        return result

    def without_remainders(self) -> Index:
        """Writes `x % n` as `x - x // n * n`, which lets the pieces of a split index cancel."""
        result = self
        for atom, factor in self.terms.items():
            if isinstance(atom, Division) and atom.remainder:
                spelled = atom.top.without_remainders() - atom.top // atom.bottom * atom.bottom
                result += (spelled - Index({atom: 1})) * factor
        return result

    def merged(self) -> Index:
        """Puts `x // n * n + x % n` back together."""
        before = sum(isinstance(atom, Division) for atom in self.terms)
        if before < 2:
            return self
        result = self.without_remainders()
        after = sum(isinstance(atom, Division) for atom in result.terms)
        return result if after < before and all(map(surely, result.terms.values())) else self


def flatten(indices: Sequence[IndexLike], shape: Sequence[Dim]) -> Index:
    """The position of an element in row-major order."""
    result = Index({})
    for index, dim in zip(indices, shape, strict=True):
        result = result * dim + index
    return result.merged()


def unflatten(position: Index, shape: Sequence[Dim]) -> tuple[Index, ...]:
    """The inverse of `flatten`. A position past the end overflows the first axis."""
    indices: list[Index] = []
    outermost = True
    for axis, dim in enumerate(shape):
        if same(dim, 1):
            indices.append(Index({}))
            continue
        index = position // product(shape[axis + 1 :])
        indices.append(index if outermost else index % dim)
        outermost = False
    return tuple(indices)
