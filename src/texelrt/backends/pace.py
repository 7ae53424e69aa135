"""Cuts a long run into submits, since a system resets a GPU that is busy for about two seconds."""

from __future__ import annotations

from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from time import perf_counter

from texelrt.backends.order import Order
from texelrt.kernels.kernel import Capabilities
from texelrt.plan import work
from texelrt.plan.flat import FlatPlan

SUBMIT_SECONDS = 0.25
_MOST_DISPATCHES = 2**15  # in a submit, until a loop's speed is known


class Pace:
    """It starts as if the device were slow, and then goes by the speed that it sees."""

    def __init__(self, plan: FlatPlan, capabilities: Capabilities) -> None:
        self.is_long = False  # whether a run of this shape should go through `parts`
        self.order = Order(plan)
        self._least = work.dispatch_budget(capabilities) // (1 if capabilities.emulated else 16)
        self._budget = float(self._least)
        costs = [step.work for step in plan.steps]
        distinct = {cost: at for at, cost in enumerate(dict.fromkeys(costs))}  # layers repeat
        self._distinct = plan.sizes.function(list(distinct))
        self._positions = [distinct[cost] for cost in costs]
        self._counts = list(Counter(self._positions).values())
        self._costs: list[int] = []

    def resize(self, symbols: Sequence[int]) -> None:
        distinct = self._distinct(symbols)
        if not self.order.loops and sum(map(mul, distinct, self._counts)) <= self._least:
            self.is_long = False
            return
        costs = list(map(distinct.__getitem__, self._positions))
        if self.order.loops:
            self.order.resize(symbols)
            costs = [cost + self._least // _MOST_DISPATCHES for cost in costs]
            costs = list(map(costs.__getitem__, self.order.steps))
        self._costs, self.is_long = costs, sum(costs) > self._least

    def parts(self) -> Iterator[range]:
        """The places in `order.steps` of each submit, for which the caller waits."""
        totals, start, began = [0, *accumulate(self._costs)], 0, perf_counter()
        while start < len(self._costs):
            stop = max(start + 1, bisect(totals, totals[start] + self._budget) - 1)
            yield range(start, stop)
            speed, start = totals[stop] / (perf_counter() - began), stop
            self._budget = max(self._least, speed * SUBMIT_SECONDS)
