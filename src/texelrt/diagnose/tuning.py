"""Times each product and attention kernel under several schedules, and keeps the fastest."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from texelrt.backends.base import Device
from texelrt.diagnose.profile import time_stage
from texelrt.errors import UnsupportedError
from texelrt.kernels.compute import ComputeTarget
from texelrt.runtime.context import Context
from texelrt.runtime.program import Watch
from texelrt.runtime.stage import Stage
from texelrt.runtime.winners import saved_winners, winners_key

_NOISE = 0.98  # a schedule must beat the default by more than this


@dataclass(frozen=True)
class Tuning:
    """The device's time for a run, in seconds."""

    default_seconds: float
    tuned_seconds: float
    kernels_changed: int


def tune(
    context: Context, device: Device, run_afresh: Callable[[Watch], None], tries: int
) -> Tuning:
    """Each try plans the whole model again, so kernels are timed among their real neighbours."""
    target = context.engine.target if context.engine else None
    if not isinstance(target, ComputeTarget):
        raise UnsupportedError(f"the {device.backend} back end has no schedules to choose among")
    times: dict[str, dict[str, float]] = defaultdict(dict)  # by kernel, then by schedule

    def measure() -> dict[tuple[str, str], float]:
        """A GPU's clock drifts between tries, and the kernels that have no choice show how far."""
        totals = _measure(target, run_afresh)
        steady = totals.get(("", ""))
        scale = times[""].setdefault("", steady) / steady if steady else 1
        return {name: seconds * scale for name, seconds in totals.items()}

    try:
        for rank in range(tries):
            target.trial = rank
            for (kernel, choice), seconds in measure().items():
                times[kernel].setdefault(choice, seconds)
    finally:
        target.trial = None
    defaults = {kernel: next(iter(tried.values())) for kernel, tried in times.items()}
    winners = {
        kernel: min(tried, key=tried.__getitem__)
        for kernel, tried in times.items()
        if min(tried.values()) < _NOISE * defaults[kernel] and kernel
    }
    cache, key = context.options.cache, winners_key(device, target)
    others = {
        k: v for k, v in (target.winners | saved_winners(cache, key)).items() if k not in times
    }
    target.winners = others | winners
    cache.put(key, json.dumps(target.winners).encode())
    return Tuning(sum(defaults.values()), sum(measure().values()), len(winners))


def _measure(
    target: ComputeTarget, run_afresh: Callable[[Watch], None]
) -> dict[tuple[str, str], float]:
    """Seconds by kernel and schedule. Kernels that have no choice count under empty names."""
    totals: dict[tuple[str, str], float] = defaultdict(float)

    def watch(stage: Stage, symbols: list[int], values: Mapping[str, Any]) -> None:
        steps = stage.plan.steps if stage.plan else []
        for step, timed in zip(steps, time_stage(stage, symbols, values), strict=True):
            kernel = step.kernel
            name = (
                (target.tuning_key(kernel), str(target.choose(kernel))) if kernel.core else ("", "")
            )
            totals[name] += timed.seconds

    run_afresh(watch)
    return totals
