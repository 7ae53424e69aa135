"""Hands a plan to a back end, and names the nodes when one of its kernels reports a fault."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.backends.base import Data, Engine
from texelrt.errors import TexelError
from texelrt.plan.flat import Reported
from texelrt.plan.flatten import flatten
from texelrt.plan.plan import Plan
from texelrt.plan.status import failure


class Loaded:
    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._steps, self.flat = plan.steps, flatten(plan)
        self._plans, self._inner = engine.plans, engine.load(self.flat)

    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        try:
            return self._inner.run(symbols, feeds, resident)
        except Reported as report:
            raise self._failure(report) from None

    def profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        try:
            return self._inner.profile(symbols, feeds)
        except Reported as report:
            raise self._failure(report) from None

    def close(self) -> None:
        self._plans.discard(self.flat)
        self._inner.close()

    def _failure(self, report: Reported) -> TexelError:
        return failure([self._steps[at] for at in report.codes], list(report.codes.values()))
