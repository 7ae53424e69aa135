"""The schedule for long reductions, norms and softmax: a team of invocations shares each row.

A short row stays in registers between its statistics and its result, so it is read once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from texelrt.kernels import scalars
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, Lane, combine_all, lanes_at
from texelrt.kernels.kernel import Capabilities, Kernel, is_contiguous
from texelrt.kernels.maps import lanes_in, widest
from texelrt.kernels.scalars import Accumulator, Scalar
from texelrt.kernels.team import Team
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.walk import children, largest_load, nodes, substitute
from texelrt.shader.ir import Value
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import Dim, ceil_div, hint, product, roughly

_KEPT = 4  # vectors of a row that an invocation holds at once
_SHORT = 32  # one invocation is quicker for fewer terms than this
_FEW_SUMS = 32


def statistics(kernel: Kernel) -> list[Expr]:
    """The reductions that a whole row shares, each after those that it needs."""
    rows = set(kernel.variables) - set(kernel.columns)
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            if expr.op not in ("masked", "fold"):
                for child in children(expr):
                    visit(child)
            seen[expr] = None

    visit(kernel.value)
    return [expr for expr in seen if expr.op == "reduce" and expr.free <= rows]


def _length(variables: Sequence[Var]) -> Dim:
    return product(variable.extent for variable in variables)


def _box(statistic: Expr) -> str:
    """As text, since comparing sizes would record guards."""
    return str([variable.extent for variable in statistic.binds])


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def suits(kernel: Kernel) -> bool:
    lengths = [_length(statistic.binds) for statistic in statistics(kernel)]
    return any(kernel.columns or not isinstance(n, int) or n >= _SHORT for n in lengths)


def schedule(kernel: Kernel, capabilities: Capabilities) -> ShaderContext:
    return _Rows(kernel, capabilities).build()


class _Rows:
    def __init__(self, kernel: Kernel, capabilities: Capabilities) -> None:
        self.kernel, self.statistics = kernel, statistics(kernel)
        self.rows = [variable for variable in kernel.variables if variable not in kernel.columns]
        longest = max(self.statistics, key=lambda s: hint(_length(s.binds)))
        along = self._in_order(longest.binds)
        self.across = self._lies_across(longest, along[-1])
        self.sweeps_columns = along == kernel.columns
        # Long sums down the rows of a matrix, which a workgroup reads in wide strips.
        self.in_strips = self.across and not self.sweeps_columns and len(self.statistics) > 1
        self.row_width = self._row_width()
        self.column_width = widest(kernel)
        if self.across:
            self.column_width = max(1 if self.in_strips else 2, widest(kernel) // self.row_width)
        self.items = _length(self.rows) // self.row_width
        self.size = self._team_size(along, capabilities)
        least = min(256, capabilities.invocations) if self.in_strips else 128
        self.context = ShaderContext(capabilities, max(self.size, least))
        self.teams = self.context.b.workgroup // self.size
        self.results: dict[Expr, Sequence[Scalar]] = {}
        self.kept: dict[tuple[Var, ...], tuple[Emitter, list[Value]]] = {}

    def _lies_across(self, statistic: Expr, along: Var) -> bool:
        """Whether neighbours in memory belong to different rows."""
        load = largest_load([statistic])
        if load is None or not self.rows:
            return False
        return is_contiguous(load, self.rows[-1]) and not is_contiguous(load, along)

    def _in_order(self, variables: Sequence[Var]) -> tuple[Var, ...]:
        return (
            self.kernel.columns if set(variables) == set(self.kernel.columns) else tuple(variables)
        )

    def _rounds(self) -> Iterator[list[Expr]]:
        """Statistics that cover the same box and need none of each other share a sweep."""
        found: list[Expr] = []
        for statistic in self.statistics:
            needed = nodes(statistic.args)
            if found and (_box(statistic) != _box(found[0]) or any(x in needed for x in found)):
                yield found
                found = []
            found.append(statistic)
        yield found

    def _row_width(self) -> int:
        if self.across:
            return lanes_in(self.rows[-1].extent, widest(self.kernel) if self.in_strips else 4)
        writes_pairs = self.kernel.out.storage.bits == 16 and self.kernel.variables[-1] in self.rows
        return 2 if writes_pairs else 1

    def _team_size(self, along: Sequence[Var], capabilities: Capabilities) -> int:
        most = min(256, capabilities.invocations)
        length = _length(along)
        # A few long rows would wait on memory pass after pass, so they get larger teams.
        if hint(self.items) <= capabilities.parallelism and hint(length) > 8192:
            most = min(1024 if capabilities.registers >= 255 else 256, capabilities.invocations)
            length = hint(length)
        if not isinstance(length, int):
            joins_parts = self.kernel.columns and not self.sweeps_columns and not self.across
            # A few sums, as of a decoder's mask, are not worth a new plan as they get longer.
            idle = not self.kernel.columns and hint(self.items) <= _FEW_SUMS
            length = 4096 if idle or joins_parts or roughly(length) > 1024 else 256
        vectors = -(-length // lanes_in(along[-1].extent, self.column_width))
        size = _power_of_two(-(-vectors // _KEPT))
        # Enough rows keep the device busy without teams; but neighbours should read neighbours.
        if isinstance(self.items, int) and not self.sweeps_columns:
            wanted = _power_of_two(capabilities.parallelism * 1024 // self.items)
            size = min(size, max(wanted, 1 if self.across else 8))
        few = isinstance(self.items, int) and self.items < 4
        return min(size, most if few or not self.across else 16 if self.in_strips else 32)

    def build(self) -> ShaderContext:
        context, b = self.context, self.context.b
        context.use_subgroups()
        me = context.thread()
        team = Team(context, self.size, self.teams if self.across else 1)
        self.member = me // self.teams if self.across else me % self.size
        with context.workgroups(ceil_div(self.items, self.teams)) as group:
            item = group * self.teams + (me % self.teams if self.across else me // self.size)
            first = context.clamped(item, self.items) * self.row_width
            self.row_lanes = lanes_at(self.rows, first, self.row_width)
            for together in self._rounds():
                for statistic, partial in zip(together, self._partials(together), strict=True):
                    self.results[statistic] = team.reduce(statistic.data, statistic.type, partial)
            with b.when(context.below(item, self.items)):
                self._write()
        return context

    def _partials(self, together: Sequence[Expr]) -> list[list[Scalar]]:
        """This invocation's share of each reduction, for each of its rows."""
        b, binds = self.context.b, together[0].binds
        starts = [scalars.constant(b, ex.identity(x.data, x.type)) for x in together]
        sums = [[Accumulator(b, nothing) for _ in self.row_lanes] for nothing in starts]
        with self._sweep(self._in_order(binds)) as (emitter, live):
            for statistic, nothing, totals in zip(together, starts, sums, strict=True):
                body = substitute(statistic.args[0], statistic.binds, map(Index.of, binds))
                terms = zip(live, emitter(body), strict=True)
                values = [scalars.select(real, term, nothing) for real, term in terms]
                for row, total in enumerate(totals):
                    mine = values[row :: self.row_width]
                    total.set(combine_all(self.context, statistic, [total.get(), *mine]))
        return [[total.get() for total in totals] for totals in sums]

    def _write(self) -> None:
        context, kernel = self.context, self.kernel
        if not kernel.columns:
            with context.b.when(context.below(self.member, 1)):
                self._with_statistics(Emitter(context, self.row_lanes)).store(kernel)
            return
        with self._sweep(kernel.columns) as (emitter, live):
            values = emitter(kernel.value)
            for real in dict.fromkeys(live):
                lanes = [lane for lane, test in enumerate(live) if test is real]
                with context.b.when(real):
                    part = Emitter(context, [emitter.lanes[lane] for lane in lanes])
                    part.store(kernel, [values[lane] for lane in lanes])

    def _with_statistics(self, emitter: Emitter) -> Emitter:
        for statistic, values in self.results.items():
            emitter.values[statistic] = [*values] * (len(emitter.lanes) // self.row_width)
        return emitter

    @contextmanager
    def _sweep(self, variables: tuple[Var, ...]) -> Iterator[tuple[Emitter, list[Value]]]:
        """Runs the block over this invocation's part of a row, with which lanes are real."""
        context = self.context
        width = lanes_in(variables[-1].extent, self.column_width)
        vectors = _length(variables) // width
        if isinstance(vectors, int) and vectors <= _KEPT * self.size:
            if variables not in self.kept:
                self.kept[variables] = self._lanes(variables, Index.of(0), -(-vectors // self.size))
            emitter, live = self.kept[variables]
            yield self._with_statistics(emitter), live
            return
        # Several vectors to a pass, so that their loads are in flight together.
        each = _KEPT if self.in_strips else max(1, min(_KEPT, 16 // (width * self.row_width)))
        passes = ceil_div(vectors, self.size * each)
        with context.b.loop(context.size(passes)) as counter:
            start = context.hold(counter, passes) * (self.size * each)
            emitter, live = self._lanes(variables, start, each)
            yield self._with_statistics(emitter), live

    def _lanes(
        self, variables: Sequence[Var], start: Index, count: int
    ) -> tuple[Emitter, list[Value]]:
        context = self.context
        width = lanes_in(variables[-1].extent, self.column_width)
        vectors = _length(variables) // width
        lanes: list[Lane] = []
        live: list[Value] = []
        for step in range(count):
            vector = start + self.member + step * self.size
            first = context.clamped(vector, vectors) * width
            for column in lanes_at(variables, first, width):
                lanes += [row | column for row in self.row_lanes]
            live += [context.below(vector, vectors)] * (width * self.row_width)
        return Emitter(context, lanes), live
