"""Sizes that are known only at run time.

A `Size` is a polynomial over symbols, with an example value. It acts like an `int`: a comparison or
a conversion answers for the example and records a *guard*, so code that treats it as an `int` is
right for every shape that meets the guards. Use `same` and `surely` to ask without a guard.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

Dim: TypeAlias = "int | Size"
# A product of atoms, as their sorted positions in the scope. The empty one is the constant term.
Monomial: TypeAlias = tuple[int, ...]
Terms: TypeAlias = dict[Monomial, int]

# Of a term whose lower bound is sought. Each doubles the work, and with no proof a guard serves.
_MOST_ATOMS = 10


@dataclass(frozen=True, eq=False)
class _Atom:
    """A symbol, or what a polynomial cannot express. `sizes.table` has a row for each kind."""

    kind: Literal["symbol", "quotient", "root", "call"]
    hint: int
    low: int | None  # a proven lower bound
    needs: tuple[Dim, ...] = ()
    # A symbol's number, or the function to call. Its address must not get into a cache's key.
    detail: tuple[Any, ...] = field(default=(), repr=False)


class Scope:
    """The symbols of one plan, and the conditions under which the plan holds."""

    def __init__(self) -> None:
        self.atoms: list[_Atom] = []
        self.symbols = 0
        # Each is a size, a comparison and a number. An earlier one may protect a later division.
        self.guards: dict[tuple[Size, str, int], None] = {}
        self.multiples: dict[Size, int] = {}
        # The sizes that `roughly` was asked for, if the plan may serve where they are far off.
        self.steering: dict[Size, None] | None = None
        self._sizes: dict[frozenset[tuple[Monomial, int]], Size] = {}
        self._quotients: dict[tuple[Dim, Dim], Size] = {}
        self._roots: dict[Size, Size] = {}

    def symbol(self, example: int) -> Dim:
        """The next run-time value. Symbols are positive, so any other example stays a literal."""
        self.symbols += 1
        return self._positive(_Atom("symbol", example, None, detail=(self.symbols - 1,)))

    def computed(self, function: Callable[..., int], sizes: tuple[Size, ...]) -> Dim:
        """Like a symbol, but each run finds its value by calling `function` on `sizes`."""
        example = function(*map(hint, sizes))
        return self._positive(_Atom("call", example, None, sizes, (function,)))

    def _positive(self, atom: _Atom) -> Dim:
        size = self._atom(atom)
        if not 0 < atom.hint < 2**31:
            return int(size)
        self.guards[size, ">", 0] = None
        self.atoms[-1] = replace(atom, low=1)
        return size

    def _atom(self, atom: _Atom) -> Size:
        self.atoms.append(atom)
        size = self.make({(len(self.atoms) - 1,): 1})
        assert isinstance(size, Size)
        return size

    def quotient(self, top: Dim, bottom: Dim) -> Size:
        if (top, bottom) not in self._quotients:
            low = _lower_bound(top)
            if low is not None and isinstance(bottom, Size):
                low = 0 if low >= 0 and surely(bottom - 1) else None
            elif low is not None:
                low //= hint(bottom)
            atom = _Atom("quotient", hint(top) // hint(bottom), low, (top, bottom))
            self._quotients[top, bottom] = self._atom(atom)
        return self._quotients[top, bottom]

    def ceil_sqrt(self, size: Size) -> Size:
        if size not in self._roots:
            self._roots[size] = self._atom(_Atom("root", hint(ceil_sqrt(size.hint)), 1, (size,)))
        return self._roots[size]

    def make(self, terms: Terms) -> Dim:
        terms = {term: factor for term, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._sizes:
            self._sizes[key] = Size(self, dict(sorted(terms.items(), reverse=True)))
        return self._sizes[key]


class Size:
    """One object for each polynomial in a scope, so identity is structural equality."""

    __slots__ = ("bound", "hint", "products", "scope", "sums", "terms")

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope = scope
        self.terms = terms
        self.hint: int = sum(
            factor * math.prod(scope.atoms[position].hint for position in term)
            for term, factor in terms.items()
        )
        # Planning asks the same few questions thousands of times, so the answers are kept.
        self.sums: dict[Dim, Dim] = {}
        self.products: dict[Dim, Dim] = {}
        self.bound: tuple[int | None] | None = None

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(factor)] * (factor != 1 or not term) + [f"s{at}" for at in term])
            for term, factor in self.terms.items()
        )

    def __hash__(self) -> int:
        return id(self)

    def __add__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        if other not in self.sums:
            terms = dict(self.terms)
            for term, factor in _terms(other).items():
                terms[term] = terms.get(term, 0) + factor
            self.sums[other] = self.scope.make(terms)
        return self.sums[other]

    def __mul__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        if other not in self.products:
            self.products[other] = self.scope.make(_multiply(self.terms, _terms(other)))
        return self.products[other]

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self.scope, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(self.scope, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __eq__(self, other: Any) -> bool:
        return not (self - other) if _is_dim(other) else NotImplemented

    def __bool__(self) -> bool:
        if not (surely(self - 1) or surely(-self - 1)):
            self.scope.guards[self, "!=" if self.hint else "==", 0] = None
        return self.hint != 0

    def __ge__(self, other: Dim) -> bool:
        return _holds(self - other)

    def __gt__(self, other: Dim) -> bool:
        return _holds(self - other - 1)

    def __le__(self, other: Dim) -> bool:
        return _holds(other - self)

    def __lt__(self, other: Dim) -> bool:
        return _holds(other - self - 1)

    def __index__(self) -> int:
        self.scope.guards[self, "==", self.hint] = None
        return self.hint


def _is_dim(value: object) -> bool:
    return isinstance(value, (int, Size))


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Size) else {(): operator.index(dim)}


def _multiply(left: Terms, right: Terms) -> Terms:
    terms: Terms = {}
    for a, a_factor in left.items():
        for b, b_factor in right.items():
            term = tuple(sorted(a + b))
            terms[term] = terms.get(term, 0) + a_factor * b_factor
    return terms


def _holds(dim: Dim) -> bool:
    """Whether `dim >= 0`, under a guard unless the answer is proven."""
    if isinstance(dim, int):
        return dim >= 0
    answer = dim.hint >= 0
    if not surely(dim if answer else -dim - 1):
        dim.scope.guards[dim, ">=" if answer else "<", 0] = None
    return answer


def _lower_bound(dim: Dim) -> int | None:
    if isinstance(dim, int):
        return dim
    dim.bound = dim.bound or (_shifted_bound(dim),)
    return dim.bound[0]


def _shifted_bound(dim: Size) -> int | None:
    """Writes each atom as its bound plus something non-negative, and looks at the signs."""
    shifted: Terms = {}
    for term, factor in dim.terms.items():
        if len(set(term)) > _MOST_ATOMS:
            return None
        part: Terms = {(): factor}
        for position in term:
            low = dim.scope.atoms[position].low
            if low is None:
                return None
            part = _multiply(part, {(position,): 1, (): low})
        for key, value in part.items():
            shifted[key] = shifted.get(key, 0) + value
    constant = shifted.pop((), 0)
    return constant if all(factor >= 0 for factor in shifted.values()) else None


def _floordiv(scope: Scope, top: Dim, bottom: Dim) -> Dim:
    if not bottom:
        raise ZeroDivisionError("a size is divided by zero")
    whole = exact_quotient(top, bottom)
    if whole is not None:
        return whole
    if isinstance(bottom, Size):
        return scope.quotient(top, bottom)
    if bottom < 0:
        return -top // -bottom
    terms = _terms(top)
    outside = {term: f // bottom for term, f in terms.items() if not term or f % bottom == 0}
    inside = {term: f - outside.get(term, 0) * bottom for term, f in terms.items()}
    common = math.gcd(bottom, *(factor for term, factor in inside.items() if term))
    rest = scope.make({term: factor // common for term, factor in inside.items()})
    if isinstance(rest, int):
        return scope.make(outside)
    return scope.make(outside) + scope.quotient(rest, bottom // common)


def exact_quotient(top: Dim, bottom: Dim) -> Dim | None:
    """`top / bottom` where that is a polynomial, whatever values the symbols take."""
    if isinstance(bottom, int):
        if isinstance(top, int):
            return None if top % bottom else top // bottom
        if any(factor % bottom for factor in top.terms.values()):
            return None
        return top.scope.make({term: factor // bottom for term, factor in top.terms.items()})
    lead, lead_factor = _leading(bottom)
    result: Dim = 0
    while not same(top, 0):
        term, factor = _leading(top)
        rest = list(term)
        for position in lead:
            if position not in rest:
                return None
            rest.remove(position)
        if factor % lead_factor:
            return None
        step = bottom.scope.make({tuple(rest): factor // lead_factor})
        result, top = result + step, top - step * bottom
    return result


def _leading(dim: Dim) -> tuple[Monomial, int]:
    return max(_terms(dim).items(), key=lambda item: (len(item[0]), item[0]))


def hint(dim: Dim) -> int:
    """The example value. It records no guard, so it may steer speed but never a result."""
    return dim.hint if isinstance(dim, Size) else dim


def roughly(dim: Dim) -> Dim:
    """For a comparison whose two answers are both right at every size, but not as fast.

    Where a better plan can be built in the background, it gives the example and records no guard.
    """
    if not isinstance(dim, Size) or dim.scope.steering is None:
        return dim
    dim.scope.steering[dim] = None
    # A run with a batch and a length of 1 only tries the model, so it gets a plan for more.
    is_trial = len(_leading(dim)[0]) > 1 and all(atom.hint <= 1 for atom in dim.scope.atoms)
    return max(dim.hint, 2) if is_trial else dim.hint


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal for every shape."""
    return a is b or (isinstance(a, int) and isinstance(b, int) and a == b)


def surely(dim: Dim) -> bool:
    """Whether `dim >= 0` for every shape."""
    low = _lower_bound(dim) if hint(dim) >= 0 else None
    return low is not None and low >= 0


def fits(dim: Dim, bits: int = 32) -> bool:
    """Whether a signed integer of this width holds it, under guards. Shaders take sizes in 32."""
    return -(1 << bits - 1) <= dim < 1 << bits - 1


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_div(top: Dim, bottom: Dim) -> Dim:
    return (top + bottom - 1) // bottom


def ceil_sqrt(dim: Dim) -> Dim:
    """The edge of the smallest square that holds `dim` things, and at least 1."""
    return dim.scope.ceil_sqrt(dim) if isinstance(dim, Size) else math.isqrt(max(dim - 1, 0)) + 1


def constant_term(dim: Dim) -> int:
    return _terms(dim).get((), 0)


def content(dim: Dim) -> int:
    """The largest literal that divides every term."""
    return math.gcd(*_terms(dim).values())


def is_multiple(dim: Dim, factor: int) -> bool:
    """Whether `factor` divides `dim` for every shape that meets the guards so far."""
    if content(dim) % factor == 0:
        return True
    if isinstance(dim, int):
        return False
    for size, known in dim.scope.multiples.items():
        rest = exact_quotient(dim, size)
        if rest is not None and content(rest) * known % factor == 0:
            return True
    parts = [dim.scope.make({term: times}) for term, times in dim.terms.items()]
    return len(parts) > 1 and all(is_multiple(part, factor) for part in parts)


def guard_multiple(dim: Dim, factor: int) -> bool:
    """Whether `factor` divides `dim`, under a guard. `is_multiple` knows it afterwards."""
    if isinstance(dim, int) or is_multiple(dim, factor):
        return is_multiple(dim, factor)
    if dim % factor:
        return False
    dim.scope.multiples[dim] = math.lcm(factor, dim.scope.multiples.get(dim, 1))
    return True
