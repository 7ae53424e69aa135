"""Places tensors in memory, so that those that are never alive together share it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from texelrt.plan.flat import FlatPlan, Slot

ALIGNMENT = 256  # the most that Vulkan or WebGPU may ask of a binding's offset
_SMALL = 2**20
_FED = 2**30  # the first of the blocks that stand for inputs
# With more tensors alive than this, the oldest shares with none, which keeps planning linear.
_MOST_ALIVE = 128
_EVERY_TENSOR: list[Slot] = []  # what such a one counts as alive with
_MOST_UNORDERED = 64  # writes between two barriers, which keeps the search for them linear


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def grown(room: int, needed: int) -> int:
    """Room grows geometrically, so that ever larger shapes seldom move anything."""
    if needed <= room:
        return room
    return aligned(max(needed, room * 2 if room < _SMALL else room + room // 4))


@dataclass(slots=True)  # not frozen, which is slow to make, and each run may make many
class Place:
    block: int
    offset: int
    size: int

    def overlaps(self, other: Place) -> bool:
        return self.block == other.block and (
            self.offset < other.offset + other.size and other.offset < self.offset + self.size
        )


def block_sizes(places: Iterable[Place]) -> list[int]:
    ends: dict[int, int] = {}
    for place in places:
        ends[place.block] = max(ends.get(place.block, 0), place.offset + place.size)
    return [ends[block] for block in range(len(ends))]


def side_by_side(sizes: Iterable[int], block_bytes: int) -> list[Place]:
    places: list[Place] = []
    block = offset = 0
    for size in map(aligned, sizes):
        if offset and offset + size > block_bytes:
            block, offset = block + 1, 0
        places.append(Place(block, offset, size))
        offset += size
    return places


def _uses(plan: FlatPlan) -> list[list[Slot]]:
    """For each step. What a loop shares with other steps is in use all through it."""
    uses = [step.slots for step in plan.steps]
    for steps, turns in plan.spans:
        if turns != plan.one:
            outside = {x for tensors in uses[: steps.start] + uses[steps.stop :] for x in tensors}
            shared = [x for at in steps for x in uses[at] if x in outside]
            uses[steps[0]] += shared
            uses[steps[-1]] += shared
    return uses


def alive_with(plan: FlatPlan) -> dict[Slot, list[Slot]]:
    """For each computed tensor, the others that are alive at some time that it is."""
    uses = _uses(plan)
    last_use = {tensor: at for at, tensors in enumerate(uses) for tensor in tensors}
    last_use |= dict.fromkeys(plan.outputs, len(plan.steps))
    found: dict[Slot, list[Slot]] = {}
    alive: list[Slot] = []
    for at, tensors in enumerate(uses):
        alive = [tensor for tensor in alive if last_use[tensor] >= at]
        for tensor in tensors:
            if tensor.computed and tensor not in found:
                found[tensor] = list(alive)
                for other in alive:
                    found[other].append(tensor)
                alive.append(tensor)
                if len(alive) > _MOST_ALIVE:
                    found[alive.pop(0)] = _EVERY_TENSOR
    return found


def arrange(
    sizes: Mapping[Slot, int], beside: Mapping[Slot, Sequence[Slot]], block_bytes: int
) -> dict[Slot, Place]:
    """The largest first, each in the lowest gap left by those that are alive with it."""
    places: dict[Slot, Place] = {}
    alone = dict.fromkeys(tensor for tensor in beside if beside[tensor] is _EVERY_TENSOR)
    for tensor in sorted((t for t in beside if t not in alone), key=lambda t: -sizes[t]):
        size, block, offset = aligned(sizes[tensor]), 0, 0
        taken = [places[other] for other in beside[tensor] if other in places]
        for other in sorted(taken, key=lambda place: (place.block, place.offset)):
            if other.overlaps(Place(block, offset, size)):
                offset = other.offset + other.size
                if offset + size > block_bytes:
                    block, offset = block + 1, 0
        places[tensor] = Place(block, offset, size)
    first = len(block_sizes(places.values()))
    for tensor, place in zip(
        alone, side_by_side(map(sizes.__getitem__, alone), block_bytes), strict=True
    ):
        places[tensor] = Place(first + place.block, place.offset, place.size)
    return places


def barriers(plan: FlatPlan, places: Mapping[Slot, Place]) -> list[bool]:
    """Whether each step must wait, because it or an earlier one writes the other's memory."""
    read: list[Place] = []
    written: list[Place] = []
    waits = []
    # An input that is written in place is several tensors, which share its name.
    blocks: dict[str | None, Place] = {}
    places = dict(places)
    for tensor in plan.inputs:
        places[tensor] = blocks.setdefault(tensor.name, Place(_FED + len(blocks), 0, 1))
    starts = {steps.start for steps, turns in plan.spans if turns != plan.one}
    for at, step in enumerate(plan.steps):
        bound = zip(step.bound, step.shader.bindings, strict=True)
        mine = [
            (places[t], memory.writable) for t, memory in bound if t is not None and t in places
        ]
        waits.append(
            len(written) > _MOST_UNORDERED
            or at in starts  # of a turn, which follows the last one
            or any(
                place.overlaps(other)
                for place, writes in mine
                for other in (written + read if writes else written)
            )
        )
        if waits[-1]:
            read, written = [], []
        for place, writes in mine:
            (written if writes else read).append(place)
    return waits
