"""Sizes and guards as plain data, which can be stored and sent to a browser.

A size is the number of a row, and a row is computed from earlier ones:

| Row | Its value |
|---|---|
| `("symbol", k)` | The run's value number `k` |
| `("sum", (factor, row, ...), ...)` | The sum of those products |
| `("quotient", top, bottom)` | Rounded down |
| `("root", row)` | The square root, rounded up, and at least 1 |
| `("call", function, row, ...)` | A formula in floats. This alone is not plain data. |
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from texelrt.sizes.size import Dim, Scope, Size, ceil_sqrt

Row: TypeAlias = tuple[Any, ...]

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
    "<": operator.lt,
}


class Guard(NamedTuple):
    row: int
    comparison: str
    value: int


def needs(row: Row) -> list[int]:
    """The rows that it is computed from."""
    kind, *parts = row
    if kind == "sum":
        return [other for term in parts for other in term[1:]]
    return parts if kind in ("quotient", "root") else parts[1:]


class Table:
    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.rows = list(rows)

    def literal(self, at: int) -> int | None:
        row = self.rows[at]
        return int(row[1][0]) if row[0] == "sum" and not needs(row) else None

    def function(self, wanted: Sequence[int]) -> Callable[[Sequence[int]], list[int]]:
        """Compiles these rows into a function of the symbols' values."""
        source = _Source(self)
        source.lines.append(f"return [{', '.join([source.name(at) for at in wanted])}]")
        return source.compiled()

    def checker(self, guards: Iterable[Guard]) -> Callable[[Sequence[int]], bool]:
        """The guards run in order, so an early one protects a later division."""
        source = _Source(self)
        for at, comparison, value in guards:
            if comparison not in COMPARISONS:
                raise ValueError(f"{comparison!r} is no comparison")
            source.lines.append(f"if not {source.name(at)} {comparison} {value:d}: return False")
        source.lines.append("return True")
        return source.compiled()


class _Source:
    """Formats nothing but integers, so no text from a stored table is ever run."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._names: dict[int, str] = {}
        self.lines: list[str] = []
        self._functions: dict[str, Any] = {"root": ceil_sqrt}

    def compiled(self) -> Callable[[Sequence[int]], Any]:
        names = dict(self._functions)
        exec("def evaluate(values):\n " + "\n ".join(self.lines), names)
        function: Callable[[Sequence[int]], Any] = names["evaluate"]
        return function

    def name(self, at: int) -> str:
        if at not in self._names:
            if (literal := self._table.literal(at)) is not None:
                return f"{literal:d}"
            self.lines.append(f"r{at:d} = {self._expression(at, *self._table.rows[at])}")
            self._names[at] = f"r{at:d}"
        return self._names[at]

    def _expression(self, at: int, kind: str, *parts: Any) -> str:
        if kind == "symbol":
            return f"values[{parts[0]:d}]"
        if kind == "sum":
            return " + ".join(
                "*".join([f"{factor:d}"] * (factor != 1 or not rest) + list(map(self.name, rest)))
                for factor, *rest in parts
            )
        if kind == "quotient":
            return " // ".join(map(self.name, parts))
        if kind == "root":
            return f"root({self.name(parts[0])})"
        self._functions[f"f{at:d}"] = parts[0]
        return f"f{at:d}({', '.join(map(self.name, parts[1:]))})"


class Tabulator:
    """Writes a scope's sizes into a table, each once."""

    def __init__(self, scope: Scope, table: Table | None = None) -> None:
        self._scope, self.table = scope, table or Table()
        self._numbers = {row: at for at, row in enumerate(self.table.rows)}
        self._dims: dict[Dim, int] = {}
        self._atoms: dict[int, int] = {}

    def __call__(self, dim: Dim) -> int:
        if dim not in self._dims:
            terms = dim.terms if isinstance(dim, Size) else {(): int(dim)}
            parts = [(int(factor), *map(self._atom, term)) for term, factor in terms.items()]
            is_atom = len(parts) == 1 and len(parts[0]) == 2 and parts[0][0] == 1
            self._dims[dim] = parts[0][1] if is_atom else self._add(("sum", *parts))
        return self._dims[dim]

    def each(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self, dims))

    def guards(self) -> list[Guard]:
        return [Guard(self(size), comparison, n) for size, comparison, n in self._scope.guards]

    def _atom(self, position: int) -> int:
        if position not in self._atoms:
            atom = self._scope.atoms[position]
            self._atoms[position] = self._add((atom.kind, *atom.detail, *map(self, atom.needs)))
        return self._atoms[position]

    def _add(self, row: Row) -> int:
        if row not in self._numbers:
            self._numbers[row] = len(self.table.rows)
            self.table.rows.append(row)
        return self._numbers[row]


def evaluator(scope: Scope, dims: Iterable[Dim]) -> Callable[[Sequence[int]], list[int]]:
    """Compiles `dims` into a function of the symbols' values."""
    rows = Tabulator(scope)
    return rows.table.function(rows.each(dims))


def checker(scope: Scope) -> Callable[[Sequence[int]], bool]:
    """Compiles the guards so far into a test of the symbols' values."""
    rows = Tabulator(scope)
    return rows.table.checker(rows.guards())
