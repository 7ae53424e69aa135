"""Visits, rewrites and describes expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from texelrt.pauses import pause
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr, Lookup
from texelrt.primitives.tensor import Map, Primitive, Tensor
from texelrt.sizes.index import Atom, Division, Index, Var
from texelrt.sizes.size import hint


def children(expr: Expr) -> Iterator[Expr]:
    yield from expr.args
    for index in expr.indices:
        yield from (leaf.value for leaf in index.leaves() if isinstance(leaf, Lookup))


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Every node once, each after those that it reads."""
    pause()
    seen: dict[Expr, None] = {}
    _visit(roots, seen)
    return list(seen)


def _visit(exprs: Iterable[Expr], seen: dict[Expr, None]) -> None:
    for expr in exprs:
        if expr not in seen:
            _visit(children(expr), seen)
            seen[expr] = None


def loads(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in nodes(roots) if expr.op == "load"]


def reads(roots: Iterable[Expr]) -> list[Tensor]:
    return list(dict.fromkeys(load.data for load in loads(roots)))


def largest_load(roots: Iterable[Expr]) -> Expr | None:
    """The load of the largest tensor, whose layout a schedule should follow."""
    return max(loads(roots), key=lambda load: hint(load.data.size), default=None)


class Rewriter:
    """Replaces variables and nodes, and simplifies what that makes constant."""

    def __init__(
        self,
        variables: Mapping[Var, Index] | None = None,
        replace: Callable[[Expr], Expr | None] | None = None,
    ) -> None:
        self._variables = variables or {}
        self._replace = replace
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        if self._replace is None and expr.free.isdisjoint(self._variables):
            return expr
        if expr not in self._done:
            other = self._replace(expr) if self._replace else None
            self._done[expr] = self._rebuild(expr) if other is None else self(other)
        return self._done[expr]

    def _leaf(self, atom: Atom) -> Index:
        if isinstance(atom, Lookup):
            return ex.lookup(self(atom.value), atom.extent)
        assert isinstance(atom, Var)
        return self._variables[atom] if atom in self._variables else Index({atom: 1})

    def _rebuild(self, expr: Expr) -> Expr:
        inner = self
        if not self._variables.keys().isdisjoint(expr.binds):
            outer = {v: index for v, index in self._variables.items() if v not in expr.binds}
            inner = Rewriter(outer, self._replace)
        args = tuple(map(inner, expr.args))
        indices = tuple(index.replace(self._leaf) for index in expr.indices)
        if args == expr.args and indices == expr.indices:
            return expr
        return remake(expr, args, indices)


def remake(expr: Expr, args: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
    """The same operation on other parts, simplified."""
    match expr.op:
        case "load":
            tensor: Tensor = expr.data
            return tensor[indices]
        case "index":
            return ex.index_value(indices[0])
        case "negative":
            return ex.less(indices[0], 0)
        case "select" | "masked":
            return ex.select(args[0], args[1], args[2], expr.op)
        case "require":
            return ex.require(args[0], args[1], expr.data)
        case "cast":
            return args[0].cast(expr.type)
        case "bitcast":
            return args[0].bitcast(expr.type)
        case "reduce" | "fold" | "given":
            return ex.node(expr.op, expr.type, args, indices, expr.binds, expr.data)
    return ex.apply(expr.op, *args)


def substitute(expr: Expr, variables: Iterable[Var], indices: Iterable[Index]) -> Expr:
    return Rewriter(dict(zip(variables, indices, strict=True)))(expr)


def definition(load: Expr) -> Expr | None:
    """What a load stands for, if it reads a map that has no loop."""
    source = load.data.source
    if not isinstance(source, Map) or any(expr.binds for expr in nodes(source.exprs)):
        return None
    return substitute(source.value, source.variables, load.indices)


def unscaled(load: Expr, reach: int = 4) -> tuple[Expr, float]:
    """Looks through views and constant factors for another load, and what it is multiplied by."""
    source = load.data.source if load.op == "load" and reach else None
    if not isinstance(source, Map) or source.decodes or ex.scaling(source.value)[0].op != "load":
        return load, 1.0
    inner, number = ex.scaling(substitute(source.value, source.variables, load.indices))
    inner, more = unscaled(inner, reach - 1)
    return (inner, number * more) if inner.op == "load" and number * more != 1 else (load, 1.0)


class Description:
    """Text that is equal for expressions that differ only in which tensors they read."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self._names: dict[Any, str] = {}

    def name(self, thing: Expr | Atom | Tensor) -> str:
        if thing not in self._names:
            line = self._define(thing)
            self._names[thing] = f"#{len(self.lines)}"
            self.lines.append(line)
        return self._names[thing]

    def index(self, index: Index) -> str:
        terms = [f"({factor})*{self.name(atom)}" for atom, factor in index.terms.items()]
        return "+".join([*terms, str(index.constant)])

    def _define(self, thing: Expr | Atom | Tensor) -> str:
        pause()
        if isinstance(thing, Tensor):
            self.tensors.append(thing)
            return f"tensor {thing.shape} {thing.dtype.num} {thing.order} {thing.storage}"
        if isinstance(thing, Division):
            return f"divide {self.index(thing.top)} {thing.bottom} {thing.remainder}"
        if isinstance(thing, Lookup):
            return f"lookup {self.name(thing.value)} {thing.extent}"
        if isinstance(thing, Atom):
            return f"variable {thing.extent}"
        parts = [*map(self.name, thing.binds), *map(self.name, thing.args)]
        parts += map(self.index, thing.indices)
        data = self.name(thing.data) if thing.op == "load" else thing.data
        return f"{thing.op} {thing.type} {data!r} {len(thing.binds)} {' '.join(parts)}"


def ancestors(roots: Iterable[Tensor]) -> list[Tensor]:
    """The tensors and all that they are computed from, in the order of computation."""
    found = dict.fromkeys(roots)
    waiting = list(found)
    while waiting:
        source = waiting.pop().source
        for tensor in reads(source.exprs) if isinstance(source, Primitive) else ():
            if tensor not in found:
                found[tensor] = None
                waiting.append(tensor)
    return sorted(found, key=lambda tensor: tensor.serial)
