"""Cuts a run into phases, so that its first kernels work while the host writes later inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from texelrt.backends.base import Data
from texelrt.plan.flat import FlatPlan, Slot

LEAST_BYTES = 2**20  # take a few times as long to write as one more submit does
_MOST_CUTS = 4


class Phase(NamedTuple):
    inputs: list[int]  # the positions of those that must be written first
    steps: range


class Phases:
    def __init__(self, plan: FlatPlan) -> None:
        first: dict[Slot, int] = {}
        for at, step in reversed(list(enumerate(plan.steps))):
            first |= dict.fromkeys(step.slots, at)
        self._steps = len(plan.steps)
        self._first_reads = [first.get(slot, 0) for slot in plan.inputs]
        self._late = {at for at, step in enumerate(self._first_reads) if step}

    def are_worthwhile(self, feeds: Sequence[Data], copied: Sequence[int]) -> bool:
        """`copied` holds the positions of all that are on the host."""
        return sum([_host_bytes(feeds[at]) for at in copied if at in self._late]) >= LEAST_BYTES

    def cut(self, feeds: Sequence[Data]) -> list[Phase]:
        """Phases that write about as much as one another. They are right for any other feeds."""
        sizes = list(map(_host_bytes, feeds))
        share = max(LEAST_BYTES, sum(sizes[at] for at in self._late) // _MOST_CUTS)
        starts, waiting = {0}, 0
        for at in sorted(self._late, key=self._first_reads.__getitem__, reverse=True):
            waiting += sizes[at]
            if waiting >= share:
                starts.add(self._first_reads[at])
                waiting = 0
        edges = [*sorted(starts), self._steps]
        return [
            Phase([at for at, step in enumerate(self._first_reads) if step in steps], steps)
            for steps in map(range, edges, edges[1:])
        ]


def _host_bytes(feed: Data) -> int:
    return feed.nbytes if isinstance(feed, np.ndarray) else 0
