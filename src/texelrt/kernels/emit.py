"""Turns expressions into shader code, for several elements (lanes) of one invocation at once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from texelrt.kernels import halves, scalars
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.kernel import Kernel
from texelrt.kernels.scalars import Accumulator, Scalar, narrow
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr, Lookup
from texelrt.shader.ir import Value
from texelrt.sizes.index import Atom, Index, Var, unflatten
from texelrt.sizes.size import is_multiple

Lane: TypeAlias = Mapping[Var, Index]


def lane_at(variables: Sequence[Var], position: Index) -> dict[Var, Index]:
    """The values of `variables` at a row-major position."""
    indices = unflatten(position, [variable.extent for variable in variables])
    return dict(zip(variables, indices, strict=True))


def lanes_at(variables: Sequence[Var], first: Index, count: int) -> list[dict[Var, Index]]:
    """`lane_at` for neighbours. Those in one aligned run differ only in the last index."""
    lengths = (n for n in (8, 4, 2) if variables and count % n == 0 and first.is_multiple(n))
    run = next((n for n in lengths if is_multiple(variables[-1].extent, n)), 1)
    lanes = []
    for start in range(0, count, run):
        lane = lane_at(variables, first + start)
        lanes += [lane, *(lane | {variables[-1]: lane[variables[-1]] + i} for i in range(1, run))]
    return lanes


class Emitter:
    def __init__(
        self, context: ShaderContext, lanes: Sequence[Lane], masks: Sequence[Value] | None = None
    ) -> None:
        self.context, self.b, self.lanes = context, context.b, lanes
        self.masks = masks or [self.b.const(True, "bool")] * len(lanes)
        self.values: dict[Expr, Sequence[Scalar]] = {}  # a schedule may put values here
        self._indices: dict[Index, list[Index]] = {}
        self._parent: Emitter | None = None
        self._binds: tuple[Var, ...] = ()

    def __call__(self, expr: Expr) -> Sequence[Scalar]:
        values = self._find(expr)
        if values is None:
            if self._parent and self._binds and expr.free.isdisjoint(self._binds):
                values = self._repeated(self._parent(expr))
            else:
                values = self._emit(expr)
            self.values[expr] = values
        return values

    def floats(self, expr: Expr) -> list[Value]:
        return list(map(narrow, self(expr)))

    def store(self, kernel: Kernel, values: Sequence[Scalar] | None = None) -> None:
        """Writes each lane's element of the kernel's result."""
        values = self(kernel.value) if values is None else values
        if kernel.watched:
            halves.watch(self.context, values, halves.LARGE_RESULT)
        kernel.out.storage.store(self.context, kernel.out, self.positions(kernel.position), values)

    def positions(self, indices: Sequence[Index]) -> list[tuple[Index, ...]]:
        by_axis = [self.indices(index) for index in indices]
        return [tuple(axis[lane] for axis in by_axis) for lane in range(len(self.lanes))]

    def indices(self, index: Index) -> list[Index]:
        if index not in self._indices:
            leaves = {leaf: self._leaf(leaf) for leaf in index.leaves()}
            done: dict[tuple[Index, ...], Index] = {}
            keys = [tuple(v[lane] for v in leaves.values()) for lane in range(len(self.lanes))]
            for key in keys:
                if key not in done:
                    done[key] = index.replace(dict(zip(leaves, key, strict=True)).__getitem__)
            self._indices[index] = [done[key] for key in keys]
        return self._indices[index]

    def _leaf(self, atom: Atom) -> list[Index]:
        if isinstance(atom, Var):
            return [lane[atom] for lane in self.lanes]
        assert isinstance(atom, Lookup)
        b, last = self.b, self.context.size(atom.extent - 1)
        inside = [b.apply("min", b.apply("max", v, 0), last) for v in self.floats(atom.value)]
        return [self.context.hold(value, atom.extent) for value in inside]

    def _find(self, expr: Expr) -> Sequence[Scalar] | None:
        found = self.values.get(expr)
        if found is None and self._parent and expr.free.isdisjoint(self._binds):
            found = self._parent._find(expr)
            return None if found is None else self._repeated(found)
        return found

    def _repeated(self, values: Sequence[Scalar]) -> Sequence[Scalar]:
        return [value for value in values for _ in range(len(self.lanes) // len(values))]

    def _child(
        self, lanes: Sequence[Lane], masks: Sequence[Value], binds: tuple[Var, ...]
    ) -> Emitter:
        child = Emitter(self.context, lanes, masks)
        child._parent, child._binds = self, binds
        return child

    @contextmanager
    def _forgetting(self) -> Iterator[None]:
        """For a loop: what its body asks of the emitters around it is out of scope after it."""
        emitters = [self]
        while parent := emitters[-1]._parent:
            emitters.append(parent)
        caches: list[dict[Any, Any]] = [c for e in emitters for c in (e.values, e._indices)]
        lengths = list(map(len, caches))
        yield
        for cache, length in zip(caches, lengths, strict=True):
            while len(cache) > length:
                cache.popitem()

    def _emit(self, expr: Expr) -> Sequence[Scalar]:
        b, context = self.b, self.context
        match expr.op:
            case "const":
                return [scalars.constant(b, expr)] * len(self.lanes)
            case "index":
                return [context.index(index) for index in self.indices(expr.indices[0])]
            case "negative":
                return [self._negative(index) for index in self.indices(expr.indices[0])]
            case "load":
                positions = self.positions(expr.indices)
                return list(expr.data.storage.load(context, expr.data, positions, self.masks))
            case "select" | "masked":
                return self._select(expr)
            case "require":
                for mask, holds in dict.fromkeys(
                    zip(self.masks, self.floats(expr.args[0]), strict=True)
                ):
                    context.fail_if(mask & ~holds, expr.data)
                return self(expr.args[1])
            case "reduce":
                return self._reduce(expr)
            case "fold":
                return self._fold(expr)
            case "cast":
                return [
                    scalars.cast(b, x, expr.args[0].type, expr.type) for x in self(expr.args[0])
                ]
            case "bitcast":
                return [x.bitcast(expr.type) for x in self.floats(expr.args[0])]
        operands = zip(*map(self, expr.args), strict=True)
        return [scalars.apply(b, expr.op, expr.args[0].type, *args) for args in operands]

    def _negative(self, index: Index) -> Value:
        test = ex.less(index, 0)
        if test.op == "const":
            return self.b.const(test.constant, "bool")
        return self.context.index(test.indices[0]) < 0

    def _select(self, expr: Expr) -> list[Scalar]:
        conditions, inner = self.floats(expr.args[0]), self
        if expr.op == "masked":
            masks = [mask & holds for mask, holds in zip(self.masks, conditions, strict=True)]
            inner = self._child(self.lanes, masks, ())
        branches = zip(conditions, inner(expr.args[1]), self(expr.args[2]), strict=True)
        return [scalars.select(*branch) for branch in branches]

    def _reduce(self, expr: Expr) -> list[Scalar]:
        b, context, start = self.b, self.context, ex.identity(expr.data, expr.type)
        steps = _unrolling(expr.binds, context.unrolled_terms // len(self.lanes))
        looped = [v for v in expr.binds if not (isinstance(v.extent, int) and v.extent == steps[v])]
        totals = [Accumulator(b, scalars.constant(b, start)) for _ in self.lanes] if looped else []
        with self._forgetting(), ExitStack() as loops:
            firsts = dict.fromkeys(expr.binds, Index.of(0))
            for variable in looped:
                count = variable.extent // steps[variable]
                counter = loops.enter_context(b.loop(context.size(count)))
                firsts[variable] = context.hold(counter, count) * steps[variable]
            choices = [[firsts[v] + offset for offset in range(steps[v])] for v in expr.binds]
            inner = [dict(zip(expr.binds, at, strict=True)) for at in itertools.product(*choices)]
            lanes = [{**lane, **term} for lane in self.lanes for term in inner]
            masks = [mask for mask in self.masks for _ in inner]
            terms = self._child(lanes, masks, expr.binds)(expr.args[0])
            results = []
            for lane in range(len(self.lanes)):
                mine = [totals[lane].get()] if totals else []
                mine += terms[lane * len(inner) : (lane + 1) * len(inner)]
                results.append(combine_all(context, expr, mine))
            for total, result in zip(totals, results, strict=False):
                total.set(result)
        return [total.get() for total in totals] or results

    def _fold(self, expr: Expr) -> list[Scalar]:
        b, (variable,) = self.b, expr.binds
        counts = [
            b.select(m, n, 0) for m, n in zip(self.masks, self.floats(expr.args[0]), strict=True)
        ]
        carried = [Accumulator(b, start) for start in self(expr.args[1])]
        longest = counts[0]
        for count in list(dict.fromkeys(counts))[1:]:
            longest = b.apply("max", longest, count)
        with self._forgetting(), b.loop(longest) as counter:
            live = [b.const(True, "bool") if n is longest else counter < n for n in counts]
            step = {variable: self.context.hold(counter, variable.extent)}
            inner = self._child([{**lane, **step} for lane in self.lanes], live, expr.binds)
            before = [value.get() for value in carried]
            inner.values[ex.given("carry", expr.type, variable)] = before
            for value, *choice in zip(carried, live, inner(expr.args[2]), before, strict=True):
                value.set(scalars.select(narrow(choice[0]), choice[1], choice[2]))
        return [value.get() for value in carried]


def combine_all(context: ShaderContext, reduction: Expr, terms: Sequence[Scalar]) -> Scalar:
    total = terms[0]
    for term in terms[1:]:
        total = scalars.combine(context.b, reduction.data, reduction.type, total, term)
    return total


def _unrolling(variables: Sequence[Var], most: int) -> dict[Var, int]:
    """How many values of each variable one pass of a reduction's loop covers."""
    steps, room = dict.fromkeys(variables, 1), max(1, most)
    for variable in reversed(variables):
        if isinstance(variable.extent, int) and variable.extent <= min(room, 12):
            steps[variable] = variable.extent
            room //= variable.extent
            continue
        if variable is variables[-1]:
            steps[variable] = next(
                n for n in (4, 2, 1) if n <= room and is_multiple(variable.extent, n)
            )
        break
    return steps
