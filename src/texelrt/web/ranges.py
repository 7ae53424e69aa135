"""The sizes that an export leaves open, and which of their values a plan serves."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from texelrt import limits
from texelrt.errors import OptionError, TexelError, UnsupportedError
from texelrt.flags import suggest
from texelrt.graph.model import Port
from texelrt.primitives.types import Array
from texelrt.sizes.table import COMPARISONS, Guard, Table

Span: TypeAlias = int | tuple[int, int] | range
Shape: TypeAlias = tuple[int | str, ...]

_MOST_SHAPES = 2**24  # each is tested against each plan's guards
_MOST_LOOKUPS = 2**16


class Ranges:
    """An axis goes by the model's name for its size, or by `input:axis`."""

    def __init__(self, ports: Sequence[Port], given: Mapping[str, Span]) -> None:
        if not isinstance(given, Mapping):
            raise OptionError(f"dims is a dict from the names of sizes to ranges, not {given!r}")
        spans = {name: _span(name, span) for name, span in given.items()}
        shapes = {port.name: _named(port, spans) for port in ports}
        names = list(dict.fromkeys(x for s in shapes.values() for x in s if isinstance(x, str)))
        for name in [name for name in spans if name not in names]:
            cure = suggest(str(name), names) if names else "all its inputs have fixed shapes"
            raise OptionError(f"the model has no open size {name!r}; {cure}")
        if missing := [name for name in names if name not in spans]:
            raise OptionError(
                f"the model leaves {', '.join(map(repr, missing))} open; give each a size or a "
                f"range, such as --dim {missing[0]}=1..8"
            )
        self.open = {name: spans[name] for name in names if len(spans[name]) > 1}
        self.shapes: dict[str, Shape] = {
            name: tuple(x if isinstance(x, int) or x in self.open else spans[x][0] for x in shape)
            for name, shape in shapes.items()
        }
        self.counts = tuple(map(len, self.open.values()))
        if math.prod(self.counts) > _MOST_SHAPES:
            raise OptionError(
                f"these ranges hold {math.prod(self.counts):,} shapes, and the limit is "
                f"{_MOST_SHAPES:,}; narrow them, or give one a step, as in 32..1024:32"
            )
        for name, shape in self.at({n: span[-1] for n, span in self.open.items()}).items():
            limits.check_shape(f"the input {name!r}", shape, OptionError)

    def at(self, point: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        """The inputs' shapes."""
        return {
            name: tuple(x if isinstance(x, int) else point[x] for x in shape)
            for name, shape in self.shapes.items()
        }

    def middle(self, wanted: Array) -> dict[str, int]:
        """A typical one of the wanted points, since a plan's tiles suit its example best."""
        point = {}
        for name, span in self.open.items():
            places = np.flatnonzero(wanted.reshape(len(span), -1).any(axis=1))
            at = int(places[len(places) // 2])
            point[name], wanted = span[at], wanted[at]
        return point


def _named(port: Port, spans: Mapping[str, range]) -> Shape:
    if port.shape is None:
        raise UnsupportedError(f"the model declares no rank for its input {port.name!r}")
    own = (f"{port.name}:{axis}" for axis in range(len(port.shape)))
    return tuple(
        size if isinstance(size, int) else name if name in spans or not size else size
        for size, name in zip(port.shape, own, strict=True)
    )


def _span(name: str, span: Span) -> range:
    try:
        if not isinstance(span, range):
            low, high = map(operator.index, span if isinstance(span, Sequence) else (span, span))
            span = range(low, high + 1)
        if span and span.start >= 0 and span.step > 0 and span[-1] <= limits.MAX_ELEMENTS:
            return span
    except (TypeError, ValueError):
        pass
    raise OptionError(f"{name!r} takes a size, or a range from a low to a high one, not {span!r}")


class RangedTable:
    """A plan's sizes at all points of the ranges at once, in floats as the player computes them.

    `symbols` says what each of the plan's symbols is: an open size, or a number.
    """

    def __init__(self, table: Table, symbols: Shape, ranges: Ranges) -> None:
        self._names, self._counts = list(ranges.open), ranges.counts
        self._axes = np.meshgrid(*ranges.open.values(), indexing="ij", sparse=True)
        self._values: dict[int, Array] = {}
        self.rows: list[Sequence[Any]] = []  # as the player reads them
        for at, (kind, *parts) in enumerate(table.rows):
            if kind == "call":
                self.rows.append(["lookup", self._tabulated(at, *parts), *parts[1:]])
            elif kind != "symbol":
                self.rows.append([kind, *parts])
            elif isinstance(symbol := symbols[parts[0]], str):
                self.rows.append(["size", self._names.index(symbol)])
            else:
                self.rows.append(["sum", [symbol]])

    def served(self, guards: Sequence[Guard]) -> Array:
        holds = np.ones(self._counts, bool)
        for row, comparison, value in guards:
            size = self._value(row)
            holds &= COMPARISONS[comparison](size, value) & np.isfinite(size)
        return holds

    def equals(self, row: int, where: Array) -> list[int | str]:
        """The number and the open sizes that a row is equal to at all of these points."""
        value = self._value(row)
        first = int(np.broadcast_to(value, self._counts).flat[where.argmax()])
        options: dict[int | str, Any] = {first: first}
        options |= zip(self._names, self._axes, strict=True)
        return [name for name, other in options.items() if np.all((value == other) | ~where)]

    def _value(self, at: int) -> Array:
        if at in self._values:
            return self._values[at]
        kind, *parts = self.rows[at]
        with np.errstate(all="ignore"):
            if kind == "size":
                value = self._axes[parts[0]]
            elif kind == "sum":
                value = sum(math.prod(map(self._value, rest), start=n) for n, *rest in parts)
            elif kind == "quotient":
                value = np.floor(self._value(parts[0]) / self._value(parts[1]))
            else:
                value = np.maximum(1, np.ceil(np.sqrt(np.maximum(self._value(parts[0]), 0))))
        array = np.asarray(value, np.float64)
        if kind != "sum":  # most rows are sums that are asked for once
            self._values[at] = array
        return array

    def _tabulated(self, at: int, function: Any, *rows: int) -> dict[str, int]:
        """A formula in floats, such as a resized height, at all the values that it can get."""
        arguments = np.stack(np.broadcast_arrays(*map(self._value, rows)), axis=-1)
        distinct, places = np.unique(arguments.reshape(-1, len(rows)), axis=0, return_inverse=True)
        if len(distinct) > _MOST_LOOKUPS:
            raise UnsupportedError("a size is computed in floats from too many others")
        table, results = {}, np.full(len(distinct), np.nan)
        for place, values in enumerate(distinct.tolist()):
            try:
                whole = list(map(int, values))
                results[place] = table[",".join(map(str, whole))] = function(*whole)
            except (ArithmeticError, ValueError, TexelError):
                continue  # the plan does not serve such a shape
        self._values[at] = results[places].reshape(arguments.shape[:-1])
        return table
