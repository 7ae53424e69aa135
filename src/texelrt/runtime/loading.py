"""Hands a plan to a back end, and names the nodes when one of its kernels reports a fault."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt import pauses
from texelrt.backends.base import Data, Engine
from texelrt.errors import TexelError
from texelrt.plan.flat import Reported
from texelrt.plan.flatten import flatten
from texelrt.plan.plan import Plan
from texelrt.plan.status import failure
from texelrt.shader.saved import SavedShader, save


class Loaded:
    """A plan that is made in the background is only compiled there. Its first user loads it."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._steps, self.flat = plan.steps, flatten(plan)
        self._engine = engine
        if pauses.in_background():
            engine.compile(self.flat)
        else:
            self.load()

    def load(self) -> None:
        self._inner = self._engine.load(self.flat)

    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        try:
            return self._inner.run(symbols, feeds, resident)
        except Reported as report:
            if not self._steps:
                raise
            raise self._failure(report) from None

    def profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        try:
            return self._inner.profile(symbols, feeds)
        except Reported as report:
            raise self._failure(report) from None

    def forget_trace(self) -> None:
        self._steps = []
        shaders = {step.shader.key: step.shader for step in self.flat.steps}
        plain = {key: SavedShader(save(shader)) for key, shader in shaders.items()}
        for step in self.flat.steps:
            step.shader = plain[step.shader.key]

    def close(self) -> None:
        self._engine.plans.discard(self.flat)
        self._inner.close()

    def _failure(self, report: Reported) -> TexelError:
        return failure([self._steps[at] for at in report.codes], list(report.codes.values()))
