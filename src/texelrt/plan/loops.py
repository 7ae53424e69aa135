"""Plans a loop's assignments as writes in place, and puts the kernels of its turn side by side."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from texelrt.kernels.kernel import Kernel
from texelrt.kernels.storage import Linear
from texelrt.plan.updates import Updates, Write
from texelrt.primitives.loops import Loop
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.walk import ancestors


def needed(loops: Sequence[Loop], results: Collection[Tensor]) -> list[Loop]:
    """Those whose rows the results depend on."""
    found: list[Loop] = []
    read = set(ancestors(results)) if loops else set()
    for loop in reversed(loops):
        if loop.rows in read:
            found.insert(0, loop)
            read.update(ancestors(assigned([loop])))
    return found


def assigned(loops: Sequence[Loop]) -> list[Tensor]:
    return [each.value for loop in loops for each in (*loop.before, *loop.each_turn)]


def add_writes(updates: Updates, loops: Sequence[Loop]) -> None:
    """The writes come in an order in which nothing reads a value that one has replaced."""
    updates.loops += loops
    for loop in loops:
        for value, target, starts in (*loop.before, *loop.each_turn):
            target.storage = Linear(target.dtype)
            updates.writes[value] = Write(None, target, starts)


def ordered_by_loop(kernels: Sequence[Kernel], loops: Sequence[Loop]) -> dict[Kernel, Loop | None]:
    """Each kernel with the loop that repeats it. One is put off only until it can run."""
    owners: dict[Kernel, Loop | None] = dict.fromkeys(kernels)
    if not loops:
        return owners
    varying = {
        a.target: loop for loop in loops for a in loop.each_turn if a.target is not loop.rows
    }
    units: dict[Kernel | Loop, list[Kernel]] = {}
    for kernel in kernels:
        owner = owners[kernel] = next((varying[x] for x in kernel.reads if x in varying), None)
        if owner and kernel.out is not owner.rows:
            varying[kernel.out] = owner
        units[owner or kernel] = [*units.pop(owner or kernel, []), kernel]
    writers: dict[Tensor, set[Kernel | Loop]] = {}
    for kernel, owner in owners.items():
        writers.setdefault(kernel.out, set()).add(owner or kernel)
    waiting: dict[Kernel | Loop, set[Kernel | Loop]] = {}
    done: dict[Kernel | Loop, None] = {}
    for unit, members in units.items():
        waiting[unit] = {w for k in members for x in k.reads for w in writers.get(x, ())} - {unit}
        while ready := next((u for u, needs in waiting.items() if needs <= done.keys()), None):
            done[ready] = None
            del waiting[ready]
    assert not waiting
    return {kernel: owners[kernel] for unit in done for kernel in units[unit]}
