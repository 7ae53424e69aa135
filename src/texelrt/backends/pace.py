"""Cuts a long run into submits, since a system resets a GPU that is busy for about two seconds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import perf_counter

from texelrt.kernels.kernel import Capabilities
from texelrt.plan import work
from texelrt.plan.flat import FlatPlan

SUBMIT_SECONDS = 0.25


class Pace:
    """It starts as if the device were slow, and then goes by the speed that it sees."""

    def __init__(self, plan: FlatPlan, capabilities: Capabilities) -> None:
        self.is_long = False  # whether a run of this shape should go through `parts`
        self._least = work.dispatch_budget(capabilities) // (1 if capabilities.emulated else 16)
        self._budget = float(self._least)
        costs = [step.work for step in plan.steps]
        distinct = {cost: at for at, cost in enumerate(dict.fromkeys(costs))}  # layers repeat
        self._distinct = plan.sizes.function(list(distinct))
        self._positions = [distinct[cost] for cost in costs]
        self._costs: list[int] = []

    def resize(self, symbols: Sequence[int]) -> None:
        self._costs = list(map(self._distinct(symbols).__getitem__, self._positions))
        self.is_long = sum(self._costs) > self._least

    def parts(self) -> Iterator[range]:
        """The steps of each submit. The caller runs them, and waits, before it asks again."""
        costs, start, began = self._costs, 0, perf_counter()
        done = 0
        while start < len(costs):
            stop, load = len(costs), sum(costs[start:])
            while load > self._budget and stop > start + 1:
                stop -= 1
                load -= costs[stop]
            yield range(start, stop)
            start, done = stop, done + load
            self._budget = max(self._least, done * SUBMIT_SECONDS / (perf_counter() - began))
