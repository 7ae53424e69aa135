"""Cuts tensors that are too large for one binding, or too long for one dispatch, into pieces.

Pieces are ordinary tensors, so no back end knows of them. A reader chooses among them by masks,
and the ranges of its indices remove the pieces that it never touches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from texelrt.errors import UnsupportedError
from texelrt.kernels.kernel import Capabilities, axes_in_memory
from texelrt.plan.outlining import Outliner, bindings_of, conditions, swap
from texelrt.primitives import expr as ex
from texelrt.primitives import types
from texelrt.primitives.compose import concat, replaced, resized, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Contraction, Fed, Known, Map, Primitive, Tensor
from texelrt.primitives.walk import Rewriter, ancestors, loads, nodes, reads, substitute
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import Dim, hint

_MOST_PIECES = 256


@dataclass(frozen=True)
class Pieces:
    axis: int
    starts: Sequence[int]
    parts: Sequence[Tensor]

    def element(self, at: Sequence[Index]) -> Expr:
        result = ex.const(0, self.parts[0].type)
        for start, part in zip(self.starts, self.parts, strict=True):
            index = at[self.axis] - start
            mine = ex.inside(index, part.shape[self.axis])
            result = ex.masked(mine, part[replaced(at, self.axis, index)], result)
        return result


@dataclass
class Cuts:
    """What was cut, for whoever feeds a plan and collects its results."""

    pieces: dict[Tensor, Pieces]
    # For a piece of an input, the keys that select it from the whole, one after the other.
    windows: dict[Tensor, list[Any]]

    def leaves(self, tensor: Tensor) -> Iterator[Tensor]:
        if tensor not in self.pieces:
            yield tensor
            return
        for part in self.pieces[tensor].parts:
            yield from self.leaves(part)


def window(axis: int, start: int, stop: int | None) -> Any:
    return (*[slice(None)] * axis, slice(start, stop))


class Cutter:
    def __init__(self, outliner: Outliner, capacity: Callable[[Tensor], int]) -> None:
        self.cuts = Cuts({}, {})
        self._outliner, self._capacity = outliner, capacity

    def parts_to_hold(self, tensor: Tensor) -> int:
        """Under a guard, so that a larger shape gets a plan with pieces."""
        most = self._capacity(tensor)
        return -(-hint(tensor.size) // most) if tensor.size > most else 1

    def cut(self, outputs: Sequence[Tensor], wanted: Mapping[Tensor, int]) -> list[Tensor]:
        """Cuts each wanted tensor into at least so many parts. Gives the outputs' pieces."""
        for tensor in _in_order(outputs):
            count, source = wanted.get(tensor, 1), tensor.source
            if isinstance(source, Primitive) and any(
                other in self.cuts.pieces for other in reads(source.exprs)
            ):
                self._read_pieces(tensor, source, count)
            elif count > 1:
                self._divide(tensor, *_evenly(tensor, count))
        leaves = [leaf for tensor in outputs for leaf in self.cuts.leaves(tensor)]
        ordered = _in_order(leaves)
        for tensor, serial in zip(ordered, sorted(t.serial for t in ordered), strict=True):
            tensor.serial = serial
        return leaves

    def _read_pieces(self, tensor: Tensor, source: Primitive, count: int) -> None:
        pieces = self.cuts.pieces

        def choose(expr: Expr) -> Expr | None:
            if expr.op == "fold" and expr.data:
                return _piece_by_piece(expr, pieces)
            is_cut = expr.op == "load" and expr.data in pieces
            return pieces[expr.data].element(expr.indices) if is_cut else None

        exprs = tuple(map(Rewriter(replace=choose), source.exprs))
        tensor.source = _redefined(source, source.variables, exprs)
        alike = [
            (source.variables.index(atom), pieces[load.data].starts)
            for load in loads(source.exprs)
            if load.data in pieces
            and isinstance(atom := load.indices[pieces[load.data].axis].atom, Var)
            and atom in source.variables
            and atom.extent == load.data.shape[pieces[load.data].axis]
        ]
        count = max(count, self.parts_to_hold(tensor))
        if alike and (count > 1 or isinstance(source, Contraction)):
            self._divide(tensor, *alike[0])
        elif count > 1:
            self._divide(tensor, *_evenly(tensor, count))
        else:
            self._narrow(tensor)

    def _divide(self, tensor: Tensor, axis: int, starts: Sequence[int]) -> None:
        if len(starts) > _MOST_PIECES:
            raise UnsupportedError(
                f"a tensor of shape {show(tensor.shape)} would need {len(starts):,} pieces on "
                f"this device; the limit is {_MOST_PIECES}"
            )
        if not tensor.shape[axis] > starts[-1]:
            raise AssertionError("the last piece is empty")  # the comparison is also its guard
        parts = [
            self._part(tensor, axis, start, stop)
            for start, stop in zip(starts, [*starts[1:], None], strict=True)
        ]
        if not isinstance(tensor.source, Primitive) or self.parts_to_hold(tensor) > 1:
            self.cuts.pieces[tensor] = Pieces(axis, starts, parts)
        else:
            tensor.source = concat(parts, axis).source

    def _part(self, whole: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
        source, key = whole.source, window(axis, start, stop)
        extent = (whole.shape[axis] if stop is None else stop) - start
        part = Tensor(resized(whole.shape, axis, extent), whole.dtype, source)
        part.order, part.origin, part.may_be_half = whole.order, whole.origin, whole.may_be_half
        if isinstance(source, Known):
            part.source = Known(source.array[key])
        elif isinstance(source, Fed):
            self.cuts.windows[part] = [*self.cuts.windows.get(whole, ()), key]
        else:
            part.source = _restricted(source, source.variables[axis], start, extent)
            if whole in self._outliner.made:
                self._outliner.made.add(part)
            self._narrow(part)
        return part

    def _narrow(self, tensor: Tensor) -> None:
        """Cuts a reader of more pieces than it can bind, where that leaves each side fewer."""
        while isinstance(source := tensor.source, Primitive):
            count = len(bindings_of(source.exprs))
            options = list(_ways_to_cut(source)) if count > self._outliner.room else []
            options = [option for option in options if option[0][1] < count]
            if not options:
                return
            _, variable, point, loop = min(options, key=lambda option: option[0])
            if variable in source.variables:
                self._divide(tensor, source.variables.index(variable), [0, point])
                return
            tensor.source = self._in_two_sums(tensor, source, variable, point, loop)

    def _in_two_sums(
        self, tensor: Tensor, source: Primitive, variable: Var, point: int, loop: Expr | None
    ) -> Primitive:
        sides = []
        for start, extent in ((0, point), (point, variable.extent - point)):
            if loop is None:
                side = Tensor(
                    tensor.shape, tensor.dtype, _restricted(source, variable, start, extent)
                )
                side.order = tensor.order
                at = list(map(Index.of, source.variables))
                sides.append(self._outliner.adopt(tensor, side)[at])
            else:
                sides.append(self._outliner.store(tensor, _shorter(loop, variable, start, extent)))
            self._narrow(sides[-1].data)
        if loop is None:
            return Map(source.variables, (sides[0] + sides[1],))
        both = ex.reduce(loop.data, [2], lambda i: ex.select(ex.less(i, 1), sides[0], sides[1]))
        return swap(source, loop, both)


def _piece_by_piece(sweep: Expr, cut: Mapping[Tensor, Pieces]) -> Expr | None:
    """A loop for each piece that a loop sweeps over, so that none needs them all at once."""
    (count, value, body), (variable,) = sweep.args, sweep.binds
    moving = [
        (load, cut[load.data])
        for load in loads([body])
        if load.data in cut and variable in load.indices[cut[load.data].axis].free
    ]
    if len(moving) != 1:  # outlining may have made several of one
        return None
    ((load, pieces),) = moving
    carry = ex.given("carry", sweep.type, variable)
    for start, part in zip(pieces.starts, pieces.parts, strict=True):
        index = load.indices[pieces.axis] - start
        step = Rewriter(replace={load: part[replaced(load.indices, pieces.axis, index)]}.get)(body)
        step = ex.masked(ex.inside(index, part.shape[pieces.axis]), step, carry)
        value = ex.node("fold", sweep.type, (count, value, step), binds=sweep.binds)
    return value


def binding_capacity(capabilities: Capabilities, tensor: Tensor) -> int:
    """How many of a tensor's elements one binding holds. Kernels write whole words."""
    bits = types.bits(tensor.dtype)
    bits = max(bits, 32) if isinstance(tensor.source, Primitive) else bits
    return min(capabilities.binding_bytes * 8 // bits, capabilities.binding_elements)


def _evenly(tensor: Tensor, count: int) -> tuple[int, range]:
    """Along the outermost axis that is long enough, so that neighbouring tensors are cut alike."""
    order: Sequence[int] = axes_in_memory(tensor)
    if tensor.order is None and (array := tensor.array) is not None:
        order = sorted(order, key=lambda axis: -abs(array.strides[axis]))
    axis = max(order, key=lambda axis: min(hint(tensor.shape[axis]), count))
    extent = hint(tensor.shape[axis])
    step = -(-extent // count)
    step = step if step < 256 else -(-step // 16) * 16  # which keeps vectors aligned
    return axis, range(0, extent, step)


def _redefined(source: Primitive, variables: tuple[Var, ...], exprs: tuple[Expr, ...]) -> Primitive:
    if isinstance(source, Map):
        return Map(variables, exprs, decodes=source.decodes)  # its other notes speak of the whole
    return replace(source, variables=variables, exprs=exprs)


def _restricted(source: Primitive, variable: Var, start: int, extent: Dim) -> Primitive:
    new = Var(extent)
    exprs = tuple(map(Rewriter({variable: Index.of(new) + start}), source.exprs))
    variables, loops = (
        tuple(new if v is variable else v for v in group)
        for group in (source.variables, source.loops)
    )
    return replace(_redefined(source, variables, exprs), loops=loops)


def _shorter(loop: Expr, variable: Var, start: int, extent: Dim) -> Expr:
    new = Var(extent)
    body = substitute(loop.args[0], [variable], [Index.of(new) + start])
    return ex.reduce_over(loop.data, [new if v is variable else v for v in loop.binds], body)


def _ways_to_cut(source: Primitive) -> Iterator[tuple[tuple[int, int], Var, int, Expr | None]]:
    """Each with the larger and the smaller number of tensors that its two sides read."""
    variables: dict[Var, Expr | None] = dict.fromkeys((*source.variables, *source.loops))
    for expr, live in conditions(source.exprs).items():
        if expr.op == "reduce" and live is ex.TRUE and expr.free <= set(source.variables):
            variables |= dict.fromkeys(expr.binds, expr)
    for variable, loop in variables.items():
        for point in _points(source, variable):
            sides = [
                bindings_of([_shorter(loop, variable, start, extent)])
                if loop is not None
                else bindings_of(_restricted(source, variable, start, extent).exprs)
                for start, extent in ((0, point), (point, hint(variable.extent) - point))
            ]
            if loop is None or len(bindings_of([loop])) > min(map(len, sides)):
                yield (max(map(len, sides)), min(map(len, sides))), variable, point, loop


def _points(source: Primitive, variable: Var) -> set[int]:
    """The middle of a variable's range, and the middle one of the borders between pieces."""
    extent = hint(variable.extent)
    borders = sorted(
        -hint(index.constant) // hint(index.terms[variable])
        for expr in nodes(source.exprs)
        if expr.op == "negative" and variable in (index := expr.indices[0]).terms
    )
    inner = [point for point in borders if 0 < point < extent]
    return {extent // 2, *inner[len(inner) // 2 :][:1]} - {0}


def _in_order(roots: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor after those that it reads. New tensors' serials do not tell that."""
    done: dict[Tensor, None] = {}
    waiting = ancestors(roots)[::-1]
    while waiting:
        source = waiting[-1].source
        sources = reads(source.exprs) if isinstance(source, Primitive) else []
        if missing := [other for other in sources if other not in done]:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return list(done)
