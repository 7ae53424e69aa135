"""Turns updates into writes to the memory of an input.

A write is planned as a tensor of its own, so whatever computes it fuses as usual. Its kernel is
then pointed at the input. After the write, the input is another tensor with the same name.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from texelrt.kernels import scatters
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.kernel import Kernel, Target, moving
from texelrt.kernels.storage import Linear
from texelrt.plan.images import ImageTarget
from texelrt.primitives import types
from texelrt.primitives.compose import elementwise
from texelrt.primitives.loops import Loop
from texelrt.primitives.tensor import Fed, Map, Tensor, Update, renumber, tensor
from texelrt.primitives.walk import ancestors, reads
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import Dim, guard_multiple, hint


@dataclass(frozen=True, eq=False)
class Write:
    before: Tensor | None  # if anything could read it too late
    after: Tensor
    starts: tuple[Dim | Index, ...]
    # Whether it goes where `before` holds nothing yet, so that reading that stays right.
    appends: bool = False


@dataclass
class Updates:
    writes: dict[Tensor, Write] = field(default_factory=dict)  # by the tensor that is written
    checks: dict[Tensor, None] = field(default_factory=dict)  # computed only to see if they fail
    loops: list[Loop] = field(default_factory=list)  # whose assignments are among the writes
    repeatable: bool = True  # whether a second run would give what the first did

    @property
    def roots(self) -> list[Tensor]:
        return [*self.writes, *self.checks]


def writes_in_place(target: Target) -> bool:
    """A fragment cannot, and a kernel that reads a texture would miss the write."""
    return isinstance(target, ComputeTarget) and not isinstance(target, ImageTarget)


def plan_updates(results: Collection[Tensor], target: Target, room: Iterable[Tensor]) -> Updates:
    """Redefines the results that can be updated in place. `room` are the inputs that may grow."""
    updates, room = Updates(), set(room)
    if not writes_in_place(target) or not any(isinstance(t.source, Update) for t in results):
        return updates
    ordered = []
    for each in ancestors(results):
        source = each.source
        if isinstance(source, Update) and source.in_place and _suits(source.base, source, target):
            ordered.append(_write(updates, source, source.base, each))
            each.source, each.storage = source.base.source, source.base.storage
        elif isinstance(source, Update) and source.base in room and each in results:
            ordered += _append(updates, each, source, target)
            room.remove(source.base)
        ordered.append(each)
    renumber(ordered)
    read = set(ancestors([*results, *updates.roots]))
    updates.repeatable = all(w.appends or w.before not in read for w in updates.writes.values())
    return updates


def _suits(whole: Tensor, update: Update, target: Target) -> bool:
    """Under guards. Kernels write whole words, so halves go in aligned pairs."""
    storage, rows = whole.storage, update.rows
    if not isinstance(whole.source, Fed) or not isinstance(storage, Linear):
        return False
    if 4 * rows.size > target.capabilities.binding_bytes:
        return False
    if storage.dtype != types.FLOAT16:
        return storage.bits >= 32
    last = whole.shape[-1:], rows.shape[-1:], update.starts[-1:]
    return all(dims and guard_multiple(dims[0], 2) for dims in last)


def _write(
    updates: Updates, update: Update, before: Tensor, after: Tensor, appends: bool = False
) -> Tensor:
    written = elementwise(lambda value: value, update.rows)
    written.origin = after.origin
    updates.writes[written] = Write(before, after, update.starts, appends)
    return written


def _append(updates: Updates, result: Tensor, update: Update, target: Target) -> list[Tensor]:
    """The base is the first part of an input, and `result` becomes a longer part of it."""
    assert isinstance(update.base.source, Map)
    (before,) = reads(update.base.source.exprs)
    fits = result.size * (before.storage.bits // 8) <= target.capabilities.binding_bytes
    if not (fits and _suits(before, update, target)):
        return []
    after = Tensor(before.shape, before.dtype, before.source)
    after.storage, after.origin = before.storage, result.origin
    made = [_write(updates, update, before, after, appends=True), after]
    result.source = tensor(result.shape, result.dtype, lambda *at: after[at]).source
    result.order = None
    if update.check:
        updates.checks[update.check] = None
    return made


def overwritten(ordered: Iterable[Tensor], updates: Updates) -> dict[Tensor, Tensor]:
    """For each view of memory that a write changes, the tensor that is written."""
    found = {write.before: written for written, write in updates.writes.items() if write.before}
    for each in ordered if found else ():
        if isinstance(each.source, Map):
            for source in filter(found.__contains__, reads(each.source.exprs)):
                is_view = each.source.value.op == "load" and hint(each.size) <= hint(source.size)
                if is_view or isinstance(source.source, Fed):
                    found[each] = found[source]
    return found


def write_in_place(kernels: Sequence[Kernel], updates: Updates, target: Target) -> list[Kernel]:
    """A kernel that cannot write there keeps its result, and another copies that."""
    done = []
    for kernel in kernels:
        if write := updates.writes.get(kernel.out):
            if not _can_move(kernel, target, write):
                done.append(kernel)
                kernel = _copy(kernel.out)
            position = tuple(map(Index.__add__, kernel.position, write.starts))
            kernel = replace(kernel, out=write.after, position=position)
        done.append(kernel)
    return done


def _can_move(kernel: Kernel, target: Target, write: Write) -> bool:
    assert isinstance(target, ComputeTarget)
    if kernel.core is None and scatters.suits(kernel):
        return False
    return write.after.storage.bits >= 32 or target.writes_pairs(kernel)


def _copy(written: Tensor) -> Kernel:
    variables = tuple(map(Var, written.shape))
    position = tuple(map(Index.of, variables))
    return Kernel(written, moving(variables), position, written[position], fused={written: False})
