"""A kernel while fusion is still adding to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from texelrt.kernels.gates import PARTNER
from texelrt.kernels.kernel import RESULT, Kernel, address, axes_in_memory, moving
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Primitive, Tensor
from texelrt.primitives.walk import Rewriter, children, nodes, substitute
from texelrt.sizes.index import Division, Index, Var, flatten, unflatten
from texelrt.sizes.size import Dim, exact_quotient, same

_FEW = 4


@dataclass(frozen=True)
class Cost:
    """What an expression costs."""

    operations: int = 0  # beyond those of a view, a border or a constant factor
    nodes: int = 0
    depth: int = 0
    loops: bool = False
    checks: bool = False


def cost_of(value: Expr) -> Cost:
    exprs = nodes([value])
    depths: dict[Expr, int] = {}
    for expr in exprs:
        depths[expr] = 1 + max((depths[child] for child in children(expr)), default=0)
    return Cost(
        sum(not is_free(expr) for expr in exprs),
        len(exprs),
        depths[value],
        any(expr.binds for expr in exprs),
        any(expr.op == "require" for expr in exprs),
    )


def is_free(expr: Expr) -> bool:
    if expr.op in ("mul", "masked"):
        return any(arg.op == "const" for arg in expr.args)
    if expr.op in ("and", "not"):
        return all(arg.op in ("negative", "and", "not") for arg in expr.args)
    return expr.op in ("const", "load", "index", "negative")


@dataclass(frozen=True)
class Gate:
    """A product of which each result of the kernel reads two sums. See `plan.gates`."""

    source: Primitive  # its variables are in the order of memory
    first: Expr
    second: Expr
    side: Var  # which of the two a sum is
    order: tuple[int, ...]  # of the kernel's result


@dataclass(eq=False)
class Draft:
    out: Tensor
    variables: tuple[Var, ...]  # one for each axis of `out`
    value: Expr
    inlined: dict[Expr, Expr] = field(default_factory=dict)  # what replaces each load
    reads: set[Tensor] = field(default_factory=set)
    fused: dict[Tensor, bool] = field(default_factory=dict)  # with whether each does arithmetic
    nodes: int = 0
    checks: bool = False
    rows: set[Var] | None = None  # what its reductions depend on, if it has any
    core: tuple[Tensor, Primitive, Expr] | None = None  # the tensor, its primitive, and its load
    order: tuple[int, ...] = ()  # the layout of `out` that matches the core's
    gate: Gate | None = None
    joined: tuple[Tensor, ...] = ()
    # A variable whose neighbouring values share their reductions, as its group and its member.
    groups: dict[Var, tuple[Var, Var]] = field(default_factory=dict)

    @property
    def space(self) -> tuple[Var, ...]:
        return moving([part for v in self.variables for part in self.groups.get(v, (v,))])

    @property
    def columns(self) -> tuple[Var, ...]:
        rows = self.rows
        return () if rows is None else tuple(v for v in self.space if v not in rows)

    def grouped(self, expr: Expr) -> Expr:
        return substitute(expr, self.groups, map(self._place, self.groups))

    def _place(self, variable: Var) -> Index:
        parts = self.groups.get(variable, (variable,))
        return flatten(list(map(Index.of, parts)), [part.extent for part in parts])

    def with_groups_of(self, load: Expr) -> Draft:
        """A trial copy, with a variable split in two where the load reads only its quotient."""
        for index in load.indices if self.rows is None else ():
            atom = index.atom
            if isinstance(atom, Division) and not atom.remainder:
                whole = atom.top.atom
                count = exact_quotient(whole.extent, atom.bottom) if whole else None
                if isinstance(whole, Var) and whole in self.variables and count is not None:
                    group, member = Var(count), Var(atom.bottom)
                    trial = replace(self, groups={whole: (group, member)})
                    if member not in trial.grouped(load).free:
                        return trial
        return self

    def add(self, tensor: Tensor, cost: Cost) -> None:
        self.fused[tensor] = bool(cost.operations)
        self.nodes += cost.nodes
        self.checks |= cost.checks

    def take_core(
        self, tensor: Tensor, source: Primitive, load: Expr, order: tuple[int, ...]
    ) -> None:
        self.core, self.order = (tensor, source, load), order
        self.fused[tensor] = True

    def finish(self) -> Kernel:
        fused = dict(sorted(self.fused.items(), key=lambda item: item[0].serial))
        if self.core is None:
            value = self.grouped(Rewriter(replace=self.inlined.get)(self.value))
            position = tuple(map(self._place, self.variables))
            kernel = Kernel(self.out, self.space, position, value, None, self.columns, fused)
            return replace(kernel, joined=self.joined)
        tensor, source, load = self.core
        partner = {self.gate.second: PARTNER} if self.gate else {}
        resolve = Rewriter(replace={**self.inlined, load: RESULT, **partner}.get)
        core = replace(source, exprs=tuple(map(resolve, source.exprs)))
        axes = range(len(source.variables)) if self.gate else axes_in_memory(tensor)
        variables = [source.variables[axis] for axis in axes]
        stored = [v for v in variables if not (self.gate and v is self.gate.side)]
        place = flatten([Index.of(v) for v in stored], [v.extent for v in stored])
        in_memory = unflatten(place, [self.out.shape[axis] for axis in self.order])
        position = tuple(in_memory[self.order.index(axis)] for axis in range(self.out.rank))
        value = substitute(resolve(self.value), self.variables, position)
        self.out.order = self.order
        return Kernel(
            self.out, moving(variables), position, value, core, fused=fused, gated=bool(self.gate)
        )


@dataclass(frozen=True)
class Use:
    """A load, and where in a kernel it stands."""

    draft: Draft
    load: Expr
    space: tuple[Var, ...]  # it runs once for each value of these
    loops: frozenset[Var] = frozenset()  # the variables of the reductions around it
    masked: bool = False
    operand: bool = False  # a product reads it, many times over
    depth: int = field(default=0, compare=False)

    def uses_in(self, root: Expr) -> Iterator[Use]:
        """The loads in an expression that stands where this use does."""
        seen, depths = set(), _depths_below(root)
        waiting = [(root, self.loops, self.masked)]
        while waiting:
            expr, loops, masked = waiting.pop()
            if (expr, loops, masked) in seen:
                continue
            seen.add((expr, loops, masked))
            if expr.op == "load":
                # A load that a loop does not change is hoisted out of it.
                extra = [v for v in loops if v not in self.space] if expr.free & loops else []
                yield replace(
                    self,
                    load=expr,
                    space=(*self.space, *extra),
                    loops=loops,
                    masked=masked,
                    depth=self.depth + depths[expr],
                )
            for at, child in enumerate(children(expr)):
                hidden = (expr.op == "masked" and at == 1) or expr.op == "fold"
                waiting.append((child, loops.union(expr.binds), masked or hidden))


def _depths_below(root: Expr) -> dict[Expr, int]:
    """By the longest path to each node, which a recursive walk may be the first to take."""
    depths = {root: 0}
    for expr in reversed(nodes([root])):
        for child in children(expr):
            depths[child] = max(depths.get(child, 0), depths[expr] + 1)
    return depths


def rows_of(value: Expr, variables: Sequence[Var]) -> set[Var]:
    """What the reductions in a kernel's own value depend on, if it picks one of a few of them."""
    loops = [expr for expr in nodes([value]) if expr.binds]
    if len(loops) < 2 or any(loop.op != "reduce" for loop in loops) or not variables:
        return set(variables)
    *rows, last = variables
    picks = isinstance(last.extent, int) and last.extent <= _FEW
    return set(rows if picks and all(last not in loop.free for loop in loops) else variables)


def as_columns(value: Expr, columns: Sequence[Var]) -> Expr | None:
    """`value` with its one reduction run over the kernel's own columns, if their sizes match.

    The reduction then loads the very elements that the kernel does, so a row is read once.
    """
    loops = [expr for expr in nodes([value]) if expr.binds]
    if len(loops) != 1 or loops[0].op != "reduce" or len(loops[0].binds) != len(columns):
        return None
    (loop,) = loops
    if any(loop in nodes([expr.args[1]]) for expr in nodes([value]) if expr.op == "masked"):
        return None
    if not all(same(a.extent, b.extent) for a, b in zip(loop.binds, columns, strict=True)):
        return None
    body = substitute(loop.args[0], loop.binds, map(Index.of, columns))
    return Rewriter(replace={loop: ex.reduce_over(loop.data, columns, body)}.get)(value)


def inverse_order(load: Expr, variables: Sequence[Var]) -> tuple[int, ...] | None:
    """The layout in which a kernel's elements lie just as those of the tensor that it loads."""
    place = address(load.data, load.indices).without_remainders()
    order = [axis for axis, variable in enumerate(variables) if same(variable.extent, 1)]
    strides = dict(place.terms)
    stride: Dim = 1
    inward = []
    while strides:
        found = next((v for v in variables if same(strides.get(v, 0), stride)), None)
        if found is None:
            return None
        inward.append(variables.index(found))
        stride *= found.extent
        del strides[found]
    order += reversed(inward)
    complete = len(order) == len(variables) and same(stride, load.data.size)
    return tuple(order) if complete and same(place.constant, 0) else None
