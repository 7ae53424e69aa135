"""The schedule for a matrix times a few vectors, whose time goes to reading the matrix.

An invocation takes whole runs of weights from a few rows, so a quantized block is loaded and scaled
once. The vectors pass through shared memory, where neighbours can read runs without conflict.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from texelrt.kernels.codes import shared_scaling, without_cast
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, Lane, lane_at
from texelrt.kernels.kernel import Capabilities, Kernel
from texelrt.kernels.maps import lanes_in
from texelrt.kernels.products import Product
from texelrt.kernels.rows import statistics
from texelrt.kernels.scalars import narrow
from texelrt.kernels.sums import Units
from texelrt.kernels.team import Team
from texelrt.kernels.tiles import Axis, Tile, pack, read_floats, runs_along_depth
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map
from texelrt.primitives.walk import loads, nodes, substitute
from texelrt.shader.builder import Variable
from texelrt.shader.ir import Value, is_buffer_load
from texelrt.sizes.index import Index, Var, unflatten
from texelrt.sizes.size import Dim, ceil_div, hint, is_multiple, roughly, same

_MOST_VECTORS = 8
_LITTLE_WORK = 2**28  # multiply-adds that take less time than a plan, whatever their schedule
_LEAST_DEPTH, _LEAST_ROWS = 128, 16
_AT_ONCE = 4  # sums that cross a team together, which bounds the shared memory for that
_MOST_SHARING_ROWS = 2**14  # of a part, so that a dispatch of several fits one axis of its grid


@dataclass(frozen=True)
class Sweep:
    rows: int  # of an invocation
    run: int  # weights in a row
    runs: int  # that an invocation has in flight
    size: int  # invocations in a team, which share their rows
    teams: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.run}x{self.runs}_by{self.teams}x{self.size}"

    @property
    def tile(self) -> Tile:
        """A pass's part of one vector, with a line for each run."""
        return Tile(self.size * self.runs, self.run, 4)


@dataclass(frozen=True)
class Dots:
    """A kernel's sums, which all run over `step`."""

    step: Var
    products: dict[Expr, tuple[Expr, Expr]]  # the factors of each: a value, and a weight
    norms: dict[Expr, Expr]  # the term of each sum that all the rows share
    rows: Axis
    vectors: Axis

    @staticmethod
    def of(kernel: Kernel) -> Dots | None:
        found = statistics(kernel)
        if kernel.columns or not kernel.variables or not all(map(_is_plain_sum, found)):
            return None
        matrix = max(loads(found), key=lambda load: hint(load.data.size), default=None)
        depths = {total.binds[0].extent for total in found}
        if matrix is None or len(depths) != 1 or kernel.variables[-1] not in matrix.free:
            return None
        rows = Axis(tuple(v for v in kernel.variables if v in matrix.free))
        vectors = Axis(tuple(v for v in kernel.variables if v not in matrix.free))
        sums = Dots(Var(depths.pop()), {}, {}, rows, vectors)
        return sums if all(map(sums._add, found)) and sums._suit() else None

    def _add(self, total: Expr) -> bool:
        term = substitute(total.args[0], total.binds, [Index.of(self.step)])
        if term.free.isdisjoint(self.rows.variables):
            self.norms[total] = term
            return True
        if term.op != "mul":
            return False
        value, weight = sorted(term.args, key=lambda x: not x.free.isdisjoint(self.rows.variables))
        self.products[total] = value, weight
        along = runs_along_depth(weight, self.rows, Axis((self.step,)))
        return (
            along
            and weight.free.isdisjoint(self.vectors.variables)
            and value.free.isdisjoint(self.rows.variables)
        )

    def _suit(self) -> bool:
        rows, values = self.rows.extent, {value for value, _ in self.products.values()}
        if self.norms and len(self.norms) > (self.vectors.extent == 1):
            return False
        if len(values) != 1 or not isinstance(rows, int) or rows < _LEAST_ROWS or self.depth % 8:
            return False
        work = hint(self.vectors.extent) * rows * self.depth
        return self.depth >= _LEAST_DEPTH and are_few(self.vectors.extent, _MOST_VECTORS, work)

    @property
    def depth(self) -> int:
        return int(self.step.extent)

    @property
    def weights(self) -> list[Expr]:
        return [weight for _, weight in self.products.values()]

    @property
    def count(self) -> int:
        """The vectors that an invocation takes."""
        extent = self.vectors.extent
        if isinstance(extent, int):
            return extent
        return next(n for n in (2, 4, 8) if roughly(extent) <= n)

    @property
    def batches(self) -> Dim:
        """Of `count` vectors. There are several only until a plan for more is ready."""
        extent = self.vectors.extent
        return 1 if roughly(extent) is extent or self.norms else ceil_div(extent, self.count)

    @property
    def is_narrow(self) -> bool:
        return same(self.batches, 1) and self.rows.extent <= _MOST_SHARING_ROWS

    @cached_property
    def rotates(self) -> bool:
        """Whether rows half an axis apart need each other's sums."""
        if not is_multiple(self.rows.variables[-1].extent, 4):
            return False
        item = Index.of(Var(self.rows.extent // 4))
        plain = self.rows.run(item * 4, 4)
        return len(_distinct(self, _far_pairs(self.rows, item))) < len(_distinct(self, plain))


def are_few(count: Dim, most: int, work: int) -> bool:
    """Whether it is at most `most`. The guard lets it grow while the work stays little."""
    return roughly(count) <= most and count <= max(most, _LITTLE_WORK * hint(count) // max(1, work))


def is_better(product: Product, units: Units) -> bool:
    """Than tiles, under a guard: for a large matrix of narrow weights, and very few rows."""
    depth, columns = product.depth, product.columns
    sizes = depth.extent, columns.extent, product.batch.extent
    if len(depth.variables) != 1 or not all(isinstance(size, int) for size in sizes):
        return False
    large = depth.extent * columns.extent >= 2**18 and depth.extent % 32 == 0 and sizes[2] == 1
    found = [load.data.source for load in loads([product.b])]
    most = _MOST_VECTORS // 2 if units.subgroup else _MOST_VECTORS
    work = hint(product.rows.extent * depth.extent * columns.extent)
    return large and any(map(_decodes, found)) and are_few(product.rows.extent, most, work)


def _decodes(source: object) -> bool:
    """Whether it decodes narrow weights, or is a view of what does."""
    if not isinstance(source, Map):
        return False
    return source.decodes or source.value.op == "load" and _decodes(source.value.data.source)


def _is_plain_sum(total: Expr) -> bool:
    simple = total.data == "add" and total.type == "f32" and len(total.binds) == 1
    inner = any(expr.binds or expr.op == "require" for expr in nodes(total.args))
    return simple and not inner and isinstance(total.binds[0].extent, int)


def choose(kernel: Kernel, sums: Dots, capabilities: Capabilities) -> Sweep:
    stored = max((load.data for load in loads(sums.weights)), key=lambda x: hint(x.size))
    quantized = stored.type != "f32" or stored.storage.bits < 16
    wanted = 32 if quantized else 128 // stored.storage.bits
    lengths = [n for n in (32, 16, 8, 4) if min(8, wanted) <= n <= wanted and sums.depth % n == 0]
    counts = [4] if sums.rotates else [lanes_in(kernel.variables[-1].extent, 2)]
    shares = list(
        itertools.product(counts + [1] * (kernel.out.storage.bits > 16 and counts == [2]), lengths)
    )
    fit = (share for share in shares if _registers(sums, *share) <= capabilities.registers)
    rows, run = next(fit, shares[-1])
    runs = 1 if quantized or sums.depth <= 128 * run else 2
    threads = min(capabilities.invocations, 256)
    room = min(capabilities.shared_for(threads), 2**14) - 4 * (_AT_ONCE + 1) * threads
    sweeps = [Sweep(rows, run, runs, size, threads // size) for size in (4, 8, 16, 32, 64, 128)]
    fitting = [x for x in sweeps if 16 * x.tile.size * sums.count <= room]
    fitting = [x for x in fitting if x.size * runs * run < 2 * sums.depth]  # or half would idle
    return min(fitting or sweeps[:1], key=lambda sweep: _time(sums, sweep, capabilities))


def _registers(sums: Dots, rows: int, run: int) -> int:
    each = sum(run // 4 + 2 * len(loads([weight])) + 2 * sums.count for weight in sums.weights)
    return rows * each // (1 + sums.rotates) + 4 * sums.count + 24


def _time(sums: Dots, sweep: Sweep, capabilities: Capabilities) -> float:
    """Only the ranking has a meaning. Each pass waits for memory, and so does a workgroup's end."""
    groups = math.ceil(hint(sums.rows.extent) / (sweep.rows * sweep.teams))
    passes = math.ceil(sums.depth / (sweep.size * sweep.runs * sweep.run))
    return max(1, groups / (4 * capabilities.parallelism)) * (passes + 0.5) * (1 + 4 / sweep.size)


def _distinct(sums: Dots, rows: Sequence[Lane]) -> dict[Expr, list[tuple[Expr, int]]]:
    """Groups each product of each row with those that have the same weights."""
    found: dict[Expr, list[tuple[Expr, int]]] = {}
    for (total, (_, weight)), (at, row) in itertools.product(
        sums.products.items(), enumerate(rows)
    ):
        found.setdefault(substitute(weight, [*row], row.values()), []).append((total, at))
    return found


def _far_pairs(rows: Axis, item: Index) -> list[dict[Var, Index]]:
    """Two neighbours, and those half way along the last axis, as a rotary embedding pairs them."""
    *outer, last = rows.variables
    before, pair = unflatten(item, [rows.extent // last.extent, last.extent // 4])
    places = (pair * 2 + half + i for half in (0, last.extent // 2) for i in range(2))
    return [lane_at(outer, before) | {last: place} for place in places]


@dataclass(frozen=True)
class Part:
    """A kernel, and how its workgroups go about it. A dispatch may hold several."""

    kernel: Kernel
    sums: Dots
    sweep: Sweep

    @property
    def groups(self) -> Dim:
        """For each batch of vectors."""
        return ceil_div(self.sums.rows.extent // self.sweep.rows, self.sweep.teams)


class _Scratch:
    """Shared memory, which serves whichever part a workgroup takes."""

    def __init__(self, context: ShaderContext) -> None:
        self.vectors = context.b.shared("u32x4", 0)
        self.team, self.workgroup = Team(context, 1), Team(context, context.b.workgroup)


def schedule(parts: Sequence[Part], capabilities: Capabilities) -> ShaderContext:
    context = ShaderContext(capabilities, parts[0].sweep.size * parts[0].sweep.teams)
    context.use_subgroups()
    scratch, counts = _Scratch(context), [part.sums.batches * part.groups for part in parts]
    with context.workgroups(sum(counts)) as number:
        if len(parts) == 1:
            _run(context, parts[0], scratch, number)
            return context
        for part, count, end in zip(parts, counts, itertools.accumulate(counts), strict=True):
            mine = context.index(number - (end - count))
            with context.branch((mine >= 0) & (mine < context.size(count))):
                _run(context, part, scratch, context.hold(mine, count))
    return context


def _run(context: ShaderContext, part: Part, scratch: _Scratch, number: Index) -> None:
    sums, sweep, groups = part.sums, part.sweep, part.groups
    items = sums.rows.extent // sweep.rows
    batch, group = (
        (Index.of(0), number) if same(sums.batches, 1) else (number // groups, number % groups)
    )
    item = group * sweep.teams + context.thread() // sweep.size
    team = _Team(context, part, scratch, context.clamped(item, items), batch * sums.count)
    passes = ceil_div(sums.depth, sweep.tile.rows * sweep.run)
    with context.b.loop(int(passes), hint="rolled") as counter:
        team.add(context.hold(counter, passes) * sweep.tile.rows, passes > 1)
    team.finish(part.kernel, context.below(item, items))


class _Team:
    """The invocations that share some rows."""

    def __init__(
        self, context: ShaderContext, part: Part, scratch: _Scratch, item: Index, first: Index
    ) -> None:
        sums, sweep, self.scratch = part.sums, part.sweep, scratch
        self.context, self.b, self.sums, self.sweep = context, context.b, sums, sweep
        self.member = context.thread() % sweep.size
        self.rows = sums.rows.run(item * sweep.rows, sweep.rows)
        if sums.rotates:
            self.rows = _far_pairs(sums.rows, item)
        self.groups = list(_distinct(sums, self.rows).values())
        self.first = first  # of its vectors
        places = (context.clamped(first + at, sums.vectors.extent) for at in range(sums.count))
        self.vectors = list(map(sums.vectors.at, places))
        self.tiles = [sweep.tile.moved(at * sweep.tile.size) for at in range(sums.count)]
        self.memory = scratch.vectors
        self.memory.length = max(self.memory.length, self.tiles[-1].end)
        zero = self.b.const(0, "f32")
        self.totals, self.norms = (
            [[self.b.variable(zero) for _ in each] for _ in self.vectors]
            for each in (self.groups, sums.norms)
        )

    def add(self, first: Index, repeats: bool) -> None:
        """Takes a tile's worth of runs. The weights are on their way while it is filled."""
        b, start = self.b, self.b.mark()
        self._fill(first, repeats)
        filling, steps = b.since(start), list[Value]()
        for at in range(self.sweep.runs):
            steps += self._add_run(first, self.member + at * self.sweep.size)
        weights = (x for x in b.since(start + len(filling)) if is_buffer_load(x))
        b.reorder(start, [*weights, *filling, *steps])

    def _fill(self, first: Index, repeats: bool) -> None:
        context, b, sums, run = self.context, self.b, self.sums, self.sweep.run
        ((value, _), *_), count = sums.products.values(), self.sweep.tile.rows * run // 4
        stores = []
        for vector, tile, norms in zip(self.vectors, self.tiles, self.norms, strict=True):
            for share in (context.thread() + at for at in range(0, count, b.workgroup)):
                place, mine = first * (run // 4) + share, context.below(share, count)
                steps = [context.clamped(place, sums.depth // 4) * 4 + i for i in range(4)]
                emitter = Emitter(context, [{**vector, sums.step: step} for step in steps])
                at = context.index(tile.at(share * 4 // run, share * 4 % run))
                stores.append((mine, at, pack(context, emitter.floats(value))))
                real = mine & context.below(place, sums.depth // 4)
                for variable, term in zip(norms, sums.norms.values(), strict=True):
                    before = variable.get()
                    after = reduce(b.accumulate, emitter.floats(term), before)
                    variable.set(b.select(real, after, before))
        if repeats:
            b.barrier()
        for mine, at, packed in stores:
            with b.when(mine):
                b.store(self.memory, at, packed)
        b.barrier()

    def _add_run(self, first: Index, line: Index) -> list[Value]:
        """Gives its steps, in an order that needs few registers."""
        context, sums, run = self.context, self.sums, self.sweep.run
        start = context.clamped(first + line, sums.depth // run) * run
        weights = [
            Emitter(
                context, [self.rows[row] | {sums.step: start + at} for at in range(run)]
            ).floats(sums.products[total][1])
            for (total, row), *_ in self.groups
        ]
        places = [[tile.at(line, at) for at in range(0, run, 4)] for tile in self.tiles]
        values = [
            [x for at in some for x in read_floats(context, self.memory, at)] for some in places
        ]
        variables = [variable for some in self.totals for variable in some]
        before = [variable.get() for variable in variables]
        after, steps = _dots(context, before, values, weights)
        real = context.below(first + line, sums.depth // run)
        mark = self.b.mark()
        for variable, new, old in zip(variables, after, before, strict=True):
            variable.set(self.b.select(real, new, old))
        return steps + self.b.since(mark)

    def finish(self, kernel: Kernel, real: Value) -> None:
        context, b, sums = self.context, self.b, self.sums
        self.scratch.team.count = self.sweep.size
        totals = _summed(self.scratch.team, self.totals)
        norms = _summed(self.scratch.workgroup, self.norms)
        for at, vector in enumerate(self.vectors):
            found = {
                key: x for keys, x in zip(self.groups, totals[at], strict=True) for key in keys
            }
            emitter, rows = Emitter(context, [vector | row for row in self.rows]), len(self.rows)
            emitter.values = {x: [found[x, row] for row in range(rows)] for x in sums.products}
            emitter.values |= {x: [y] * rows for x, y in zip(sums.norms, norms[at], strict=True)}
            exists = context.below(self.first + at, sums.vectors.extent)
            with b.when(real & exists & context.below(self.member, 1)):
                emitter.store(kernel)


def _summed(team: Team, variables: list[list[Variable]]) -> list[list[Value]]:
    values = [variable.get() for some in variables for variable in some]
    runs = (values[at : at + _AT_ONCE] for at in range(0, len(values), _AT_ONCE))
    results = iter([narrow(x) for run in runs for x in team.reduce("add", "f32", run)])
    return [[next(results) for _ in some] for some in variables]


def _dots(
    context: ShaderContext, totals: list[Value], vectors: list[list[Value]], rows: list[list[Value]]
) -> tuple[list[Value], list[Value]]:
    """Adds values times weights to each total. A scale that neighbours share is applied once.

    So is an offset, to the sum of the values, where fewer vectors than rows need such a sum.
    """
    b, totals, steps = context.b, list(totals), list[Value]()
    pairs, length = list(itertools.product(vectors, rows)), len(rows[0])
    for start in range(0, length, 16):
        scales = [shared_scaling(weights[start : start + 16]) for _, weights in pairs]
        scales = [x if len(x) < 2 or len(vectors) < len(rows) else () for x in scales]
        sums = [b.const(0, "f32") if s else x for s, x in zip(scales, totals, strict=True)]
        for step, (at, (values, weights)) in itertools.product(
            range(start, min(start + 16, length)), enumerate(pairs)
        ):
            code = weights[step].args[0] if scales[at] else weights[step]
            sums[at] = b.apply("fma", values[step], without_cast(context, code), sums[at])
            steps.append(sums[at])
        for at, ((values, _), scaling) in enumerate(zip(pairs, scales, strict=True)):
            totals[at] = b.apply("fma", sums[at], scaling[0], totals[at]) if scaling else sums[at]
            for offset in scaling[1:]:
                plain = reduce(operator.add, values[start : start + 16])
                totals[at] = b.apply("fma", plain, offset, totals[at])
            steps.append(totals[at])
    return totals, steps
