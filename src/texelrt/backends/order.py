"""The order in which a run takes a plan's steps, of which a loop repeats some."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.plan.flat import FlatPlan


class Order:
    def __init__(self, plan: FlatPlan) -> None:
        spans = plan.spans
        self.loops = any(turns != plan.one for _, turns in spans)
        self.spans = [(steps, 1) for steps, _ in spans]  # each with its number of turns
        self.steps: Sequence[int] = range(len(plan.steps))
        self._turns = plan.sizes.function([turns for _, turns in spans])

    def resize(self, symbols: Sequence[int]) -> None:
        if self.loops:
            ranges = [steps for steps, _ in self.spans]
            self.spans = list(zip(ranges, self._turns(symbols), strict=True))
            order: list[int] = []
            for steps, turns in self.spans:
                order += list(steps) * turns
            self.steps = order
