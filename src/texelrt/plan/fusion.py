"""Decides which tensors are stored. Every other tensor is computed inside the kernels that read it.

Tensors are taken from last to first, so all of a tensor's uses are known when its turn comes, in
the variables of the kernels that make them.
"""

from __future__ import annotations

import heapq
import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace

from texelrt.kernels.kernel import Kernel, Target, moving
from texelrt.plan import concats
from texelrt.plan.attention import find_attention
from texelrt.plan.drafts import Cost, Draft, Gate, Use, as_columns, cost_of, inverse_order, rows_of
from texelrt.plan.folding import ConstantFolder, foldable
from texelrt.plan.gates import find_gate
from texelrt.plan.masks import Masks
from texelrt.plan.outlining import Outliner, bindings_of
from texelrt.plan.updates import Updates, overwritten, writes_in_place
from texelrt.plan.vectors import is_small_product, with_its_norm
from texelrt.primitives.compose import elementwise
from texelrt.primitives.expr import Expr
from texelrt.primitives.sorting import LastPlaces
from texelrt.primitives.tensor import Attention, Contraction, Fed, Known, Map, Primitive, Tensor
from texelrt.primitives.walk import ancestors, definition, loads, reads, substitute
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import Size, exact_quotient, hint, product, roughly, same

_CHEAP = 16  # operations that are quicker to repeat than to store and load
_REACH = 8  # how many maps may stand between a statistic and its reader
_TRIFLE = 2**16  # repeats of a few operations
_FEW_PARTS = 3
_LEAST_PICKED = 64  # elements for each index, over which checking it again costs little
_MOST_NODES = 600  # beside a core or a loop, whose schedules emit them for many lanes
_MOST_PLAIN_NODES = 2000
_MOST_DEPTH = 320
# A walk takes up to four of Python's frames for each level. Beyond this depth, the 1,000 that
# Python allows by default would leave the caller too few.
_SHALLOW, _FRAMES = 100, 1000 + 4 * _MOST_DEPTH
_MOST_ATOMS = 200  # in a load's indices, which can double with each reshape that does not cancel
_MOST_EMULATED_KEYS = 4096  # which keeps attention within the loops that a software driver allows


class Fuser:
    """Without `merge`, only views are inlined, which is how fusion is checked against itself."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        target: Target,
        folder: ConstantFolder,
        outliner: Outliner,
        merge: bool,
        updates: Updates,
    ) -> None:
        self.outliner, self.masks = outliner, Masks(outliner)
        self.outputs, self.target, self.folder, self.merge = set(outputs), target, folder, merge
        tensors = ancestors(outputs)
        self.constant = foldable(tensors) - self.outputs
        self.overwritten = overwritten(tensors, updates)
        self.updates = updates
        self.started: dict[Tensor, int] = {}  # the place of each result's draft, from the last
        self.uses: dict[Tensor, dict[Use, Use]] = {tensor: {} for tensor in outputs}
        self.waiting = sorted((-tensor.serial, 0, tensor) for tensor in self.uses)
        self.arrivals = itertools.count(1)  # orders tensors that planning put in one place
        self.parts: set[Tensor] = set()  # of the concatenations that are written in place
        self.copies: dict[Tensor, Tensor] = {}  # of the parts that no kernel computes
        self.drafts: list[Draft] = []
        self.settled: set[tuple[Draft, Expr]] = set()

    def run(self) -> list[Kernel]:
        """The kernels in order, with their layouts still open."""
        while self.waiting:
            *_, tensor = heapq.heappop(self.waiting)
            uses = list(self.uses.pop(tensor).values())
            self.settled.update((use.draft, use.load) for use in uses)
            self._place(tensor, uses)
        return [draft.finish() for draft in reversed(self.drafts)]

    def _note(self, expr: Expr, within: Use) -> None:
        """Records the loads in an expression as uses of their tensors, which then get a turn."""
        for use in within.uses_in(expr):
            if (use.draft, use.load) in self.settled:
                continue  # an index from data, which comes back with each view that it goes through
            if use.depth > _SHALLOW and sys.getrecursionlimit() < _FRAMES:
                sys.setrecursionlimit(_FRAMES)
            tensor = use.load.data
            use.draft.reads.add(tensor)
            if tensor not in self.uses:
                self.uses[tensor] = {}
                heapq.heappush(self.waiting, (-tensor.serial, next(self.arrivals), tensor))
            same_use = self.uses[tensor].get(use, use)
            self.uses[tensor][use] = use if use.depth > same_use.depth else same_use

    def _place(self, tensor: Tensor, uses: list[Use]) -> None:
        if isinstance(tensor.source, Known) and tensor.source.definition:
            tensor.source = tensor.source.definition
        if isinstance(tensor.source, Known) and tensor.array is None:
            # It was found to hold sizes after these loads were written.
            variables = tuple(map(Var, tensor.shape))
            tensor.source = Map(variables, (tensor[list(map(Index.of, variables))],))
        if tensor in self.constant and isinstance(tensor.source, Map):
            if tensor.order or tensor.source.value.op != "load":
                self.folder.fold(tensor)
        if isinstance(tensor.source, Primitive):
            source = self._schedulable(tensor, tensor.source)
            if isinstance(source, Map):
                self._place_map(tensor, source, uses)
            else:
                self._place_core(tensor, source, uses)

    def _schedulable(self, tensor: Tensor, source: Primitive) -> Primitive:
        if isinstance(source, LastPlaces):
            self.outliner.made.add(tensor)
            if self.target.cooperates:
                return source
            tensor.source = source = source.searched(tensor)
        attention = (
            find_attention(source) if self.merge and isinstance(source, Contraction) else None
        )
        if attention and self._fits(attention) and self.target.has_schedule(tensor, attention):
            if tensor.rank == 4:
                tensor.order = (0, 2, 1, 3)  # heads side by side, as the next product reads them
            bounded = self.masks.bounded(tensor, attention)
            return bounded if self._fits(bounded) else attention
        source = self.outliner.fit(tensor, source)
        if isinstance(source, Contraction) and not self.target.has_schedule(tensor, source):
            merged = with_its_norm(source) if self._is_small_product(tensor) else None
            return (
                merged if merged and self._can_read(bindings_of(merged.exprs)) else source.as_map()
            )
        return source

    def _can_read(self, tensors: set[Tensor | None]) -> bool:
        has_room = len(tensors) + 1 < self.target.capabilities.bindings
        return has_room and tensors.isdisjoint(self.overwritten)

    def _is_small_product(self, tensor: Tensor) -> bool:
        return (
            self.merge
            and self.target.cooperates
            and is_small_product(tensor, self.target.capabilities)
        )

    def _fits(self, source: Attention) -> bool:
        capabilities = self.target.capabilities
        if capabilities.emulated and source.loops[0].extent > _MOST_EMULATED_KEYS:
            return False
        return (
            len(bindings_of(source.exprs) - {None}) + _binds_status(source) < capabilities.bindings
        )

    def _must_store(self, tensor: Tensor) -> bool:
        return tensor in self.outputs or tensor in self.outliner.made or tensor in self.parts

    def _comes_too_late(self, tensor: Tensor, uses: list[Use]) -> bool:
        """Whether a reader of this view would find the memory written, or be the one to write."""
        written = self.overwritten.get(tensor)
        if written is None or written not in self.started:
            return False
        places = [self.started[use.draft.out] - self.started[written] for use in uses]
        return 0 in places if self.updates.writes[written].appends else min(places) <= 0

    def _start(self, tensor: Tensor, variables: tuple[Var, ...], value: Expr) -> Use:
        draft = Draft(tensor, variables, value)
        self.started[tensor] = len(self.drafts)
        self.drafts.append(draft)
        return Use(draft, value, moving(variables))

    def _place_map(self, tensor: Tensor, source: Map, uses: list[Use]) -> None:
        cost, multiplies = cost_of(source.value), isinstance(tensor.source, Contraction)
        stored = self._must_store(tensor) or self._comes_too_late(tensor, uses)
        stored = stored or not self._inlines(tensor, source, cost, uses)
        if source.joins and self._joins_in_place(tensor, source, stored):
            return
        if stored:
            root = self._start(tensor, source.variables, source.value)
            root.draft.add(tensor, cost)
            if cost.loops:
                shares = self.target.cooperates
                root.draft.rows = rows_of(source.value, root.space) if shares else set(root.space)
            self._note(source.value, replace(root, operand=multiplies))
            return
        for use in uses:
            draft = use.draft
            if use.load not in draft.inlined:
                if cost.loops:
                    draft.groups = draft.with_groups_of(use.load).groups
                load = draft.grouped(use.load) if cost.loops else use.load
                value = substitute(source.value, source.variables, load.indices)
                if cost.loops:
                    draft.rows = set(load.free)
                    shared = as_columns(value, draft.columns)
                    value = value if shared is None else shared
                draft.inlined[use.load] = value
                draft.add(tensor, cost)
            draft.reads.discard(tensor)
            inside = replace(use, operand=use.operand or multiplies, depth=use.depth + 1)
            self._note(draft.inlined[use.load], inside)

    def _joins_in_place(self, tensor: Tensor, source: Map, stored: bool) -> bool:
        """A reader can choose among a few parts itself. It loads them all for each element."""
        if not self.merge or self.updates.writes or not writes_in_place(self.target):
            return False
        parts = concats.parts_of(tensor)
        if not (stored or len(parts) > _FEW_PARTS):
            return False
        if not concats.saves_a_copy(parts, self.constant, tensor in self.outputs):
            return False
        parts = [self._with_a_kernel(part, tensor) for part in parts]
        root = self._start(tensor, source.variables, concats.stand_in(tensor, parts))
        root.draft.add(tensor, Cost())
        root.draft.joined = tuple(parts)
        for part in parts:
            self._note(part[[Index.of(Var(dim)) for dim in part.shape]], root)
        return True

    def _with_a_kernel(self, part: Tensor, whole: Tensor) -> Tensor:
        source = part.source
        is_given = not isinstance(source, Primitive) or part in self.constant
        if is_given or (isinstance(source, Map) and source.decodes):
            if part not in self.copies:
                copy = self.copies[part] = elementwise(lambda value: value, part)
                copy.serial, copy.origin = part.serial + 0.25, whole.origin
                copy.may_be_half = whole.may_be_half
            part = self.copies[part]
        self.parts.add(part)
        return part

    def _inlines(self, tensor: Tensor, source: Map, cost: Cost, uses: list[Use]) -> bool:
        sources = reads(source.exprs)
        if not all(self._has_room(use, tensor, sources, cost) for use in uses):
            return False
        if tensor.order and any(isinstance(other.source, Fed) for other in sources):
            return False  # it is here to bring an input into the layout that a kernel wants
        is_only_reader = self.merge and self.uses.keys().isdisjoint(sources)
        if (
            is_only_reader
            and any(use.operand for use in uses)
            and _scales_a_stored_map(tensor, source)
        ):
            return False
        if source.decodes or not (cost.operations or cost.loops):
            return True
        if self.merge and self._picks_weights(tensor, source, cost, uses):
            return True
        if not self.merge or any(use.operand for use in uses):
            return False
        if len({use.draft for use in uses}) > 1:
            return _is_trifle(tensor, cost, uses)
        if cost.loops:
            return self._joins_rows(tensor, source, uses)
        if any(use.loops for use in uses) and self._ends_a_norm(tensor, source, uses):
            return False
        distinct = {use.load: use for use in uses}.values()
        if len(distinct) == 1 and _repeats(tensor, uses[0]) <= 1:
            return True
        in_window = any(
            use.load.free & use.loops
            and _repeats(tensor, use) > 1
            and (use.draft.groups or not use.loops <= set(use.draft.columns))
            for use in distinct
        )
        is_cheap = cost.operations * len(distinct) <= _CHEAP
        return not in_window and (is_cheap or self._follows_rows(tensor, uses))

    def _ends_a_norm(self, tensor: Tensor, source: Map, uses: list[Use]) -> bool:
        """Inside a sum across its rows, the norm would fall apart, and store as much anyway."""
        found = [load for load in loads(source.exprs) if load.data.array is None]
        if not self.target.cooperates or len(found) != 2 or len(uses) != 1:
            return False
        small, large = sorted(found, key=lambda load: hint(load.data.size))
        inner, statistic = large.data.source, _statistic_behind(small.data, small)
        if statistic is None or small.free >= large.free or not same(large.data.size, tensor.size):
            return False
        rows = substitute(small, source.variables, uses[0].load.indices).free
        is_computed = isinstance(inner, Map) and cost_of(inner.value).operations > 0
        return is_computed and not rows.isdisjoint(uses[0].loops)

    def _follows_rows(self, tensor: Tensor, uses: list[Use]) -> bool:
        """Whether it is a function of a statistic that its reader can compute, once for a row."""
        found = _statistic_behind(tensor, uses[0].load)
        if found is None or len({use.load for use in uses}) > 1:
            return False
        inner = [replace(use, load=found) for use in uses]
        return self._joins_rows(found.data, found.data.source, inner)

    def _picks_weights(self, tensor: Tensor, source: Map, cost: Cost, uses: list[Use]) -> bool:
        """Whether a few indices choose whole rows or matrices of a product, as of some experts."""
        load = source.value
        if load.op != "load" or cost.loops or not all(use.operand for use in uses):
            return False
        held = load.data.source
        lies_ready = not isinstance(held, Primitive) or load.data in self.constant
        if not (lies_ready or (isinstance(held, Map) and held.decodes)):
            return False
        choices = {
            v
            for index in load.indices
            for x in index.leaves()
            if not isinstance(x, Var)
            for v in x.free
        }
        return hint(tensor.size) >= _LEAST_PICKED * hint(product(v.extent for v in choices))

    def _has_room(self, use: Use, tensor: Tensor, sources: list[Tensor], cost: Cost) -> bool:
        draft = use.draft
        bindings = len(draft.reads - {tensor} | set(sources)) + 1 + (draft.checks or cost.checks)
        is_plain = isinstance(tensor.source, Map) and not (draft.core or cost.loops or use.loops)
        most = _MOST_PLAIN_NODES if is_plain and draft.rows is None else _MOST_NODES
        return (
            bindings <= self.target.capabilities.bindings
            and draft.nodes + cost.nodes <= most
            and use.depth + cost.depth <= _MOST_DEPTH
            and sum(1 for index in use.load.indices for _ in index.leaves()) <= _MOST_ATOMS
        )

    def _joins_rows(self, tensor: Tensor, source: Map, uses: list[Use]) -> bool:
        """Whether a tensor with reductions can be computed once for each row of its one reader."""
        draft = uses[0].draft.with_groups_of(uses[0].load)
        load, *others = dict.fromkeys(draft.grouped(use.load) for use in uses)
        rows = set(load.free)
        if draft.core or any(x.free != rows for x in others) or any(use.masked for use in uses):
            return False
        if others:  # as when a rotary embedding reads two sums
            return self._joins_twice(tensor, uses)
        if not rows <= set(draft.space) or draft.rows not in (None, rows):
            return False
        if hint(product(v.extent for v in rows)) > hint(tensor.size):
            return False
        columns = [variable for variable in draft.space if variable not in rows]
        if not columns:  # a fragment would run this loop again for each term of one around it
            return self.target.cooperates or not any(use.loops for use in uses)
        # One workgroup to a row would leave the device idle if there are few long ones.
        longest = 2**16 if draft.groups else 2**15
        idle = hint(tensor.size) < 64 and hint(product(v.extent for v in columns)) > longest
        return self.target.cooperates and not idle and as_columns(source.value, columns) is not None

    def _joins_twice(self, tensor: Tensor, uses: list[Use]) -> bool:
        """Whether a small product with a vector can be computed at two places by its reader."""
        draft, rows = uses[0].draft, set(uses[0].load.free)
        whole = rows == set(moving(draft.variables)) and draft.rows in (None, rows)
        once = hint(draft.out.size) <= hint(tensor.size) and not any(use.loops for use in uses)
        return (
            whole
            and once
            and len({use.load for use in uses}) == 2
            and self._is_small_product(tensor)
        )

    def _place_core(self, tensor: Tensor, source: Primitive, uses: list[Use]) -> None:
        order, gate = self._as_core(tensor, source, uses)
        if gate:
            source, uses[0].draft.gate = gate.source, gate
            uses = [replace(uses[0], load=gate.first)]
        if order is None:
            whole = tensor[[Index.of(variable) for variable in source.variables]]
            use = self._start(tensor, source.variables, whole)
            order = tensor.order or tuple(range(tensor.rank))
        else:
            use = uses[0]
            use.draft.reads.discard(tensor)
        draft = use.draft
        draft.take_core(tensor, source, use.load, order)
        draft.checks |= _binds_status(source)
        space = moving((*source.variables, *source.loops))
        for expr in source.exprs:
            is_score = isinstance(source, Attention) and expr in (source.score, source.plain_score)
            scores = moving((*source.variables[:-1], source.loops[0]))
            self._note(expr, Use(draft, expr, scores if is_score else space, operand=not is_score))

    def _as_core(
        self, tensor: Tensor, source: Primitive, uses: list[Use]
    ) -> tuple[tuple[int, ...] | None, Gate | None]:
        """The layout in which its one reader is an epilogue of `tensor`, if it can be."""
        if self._must_store(tensor) or not self.merge or not self._may_follow(tensor, source, uses):
            return None, None
        if all(use.load is uses[0].load for use in uses):
            return inverse_order(uses[0].load, uses[0].draft.variables), None
        gate = find_gate(tensor, source, uses) if isinstance(source, Contraction) else None
        return (gate.order, gate) if gate else (None, None)

    def _may_follow(self, tensor: Tensor, source: Primitive, uses: list[Use]) -> bool:
        draft = uses[0].draft
        if any(use.draft is not draft or use.masked or use.loops for use in uses):
            return False
        if draft.core or draft.rows is not None:
            return False
        cost = Cost(checks=_binds_status(source))
        return self._has_room(uses[0], tensor, reads(source.exprs), cost)


def _is_trifle(tensor: Tensor, cost: Cost, uses: list[Use]) -> bool:
    """Whether each reader can compute it from an input in less time than a dispatch would take."""
    if cost.loops or cost.checks or cost.operations > 2 * _CHEAP:
        return False
    counts = [product(variable.extent for variable in use.space) for use in uses]
    if max(map(hint, counts)) > _TRIFLE or not _is_near_an_input(tensor):
        return False
    return all(roughly(count) <= _TRIFLE for count in counts)


def _is_near_an_input(tensor: Tensor) -> bool:
    for _ in range(_REACH):
        source = tensor.source
        if not isinstance(source, Map) or cost_of(source.value).loops:
            return tensor.input_name is not None
        if len(found := reads(source.exprs)) != 1:
            return False
        (tensor,) = found
    return False


def _statistic_behind(tensor: Tensor, load: Expr) -> Expr | None:
    """The load of a reduction, from which a chain of maps of one size leads to this load."""
    for _ in range(_REACH):
        if not isinstance(load.data.source, Map) or not same(load.data.size, tensor.size):
            return None
        if (value := definition(load)) is None:
            return load
        found = [x for x in loads([value]) if x.data.array is None]
        if len(found) != 1 or found[0].free != load.free:
            return None
        (load,) = found
    return None


def _scales_a_stored_map(tensor: Tensor, source: Map) -> bool:
    """Then it can be stored in that map's place, and a product need not repeat the scaling."""
    found = reads(source.exprs)
    if source.value.op != "mul" or source.decodes or len(found) != 1:
        return False
    inner = found[0].source
    if not isinstance(inner, Map) or inner.decodes or inner.softmax_of is not None:
        return False
    return same(found[0].size, tensor.size) and cost_of(inner.value).operations > 0


def _binds_status(source: Primitive) -> bool:
    """Its kernel needs the status word for a failed check, or for a factor's overflow."""
    return source.halves or None in bindings_of(source.exprs)


def _repeats(tensor: Tensor, use: Use) -> float:
    """About how many times a use would compute each element."""
    count = product(variable.extent for variable in use.space)
    ratio = exact_quotient(count, tensor.size)
    if ratio is None:
        return hint(count) / hint(tensor.size)
    return float("inf") if isinstance(ratio, Size) else ratio
