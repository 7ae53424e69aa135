"""Where a run's time on the device goes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from texelrt.runtime.stage import Stage


@dataclass(frozen=True)
class KernelTime:
    key: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int  # of the tensors that it reads and writes, each counted once


@dataclass
class Profile:
    kernels: list[KernelTime] = field(default_factory=list)


def time_stage(stage: Stage, symbols: list[int], values: Mapping[str, Any]) -> list[KernelTime]:
    if stage.plan is None or stage.executable is None:
        return []
    steps, scope = stage.plan.steps, stage.plan.scope
    seconds = stage.executable.profile(symbols, stage.feeds(values))
    flops = scope.function([step.flops for step in steps])(symbols)
    sizes = scope.function([sum(t.storage.bytes(t) for t in step.tensors) for step in steps])(
        symbols
    )
    return [
        KernelTime(step.program.shader.key, tuple(step.nodes), seconds[at], flops[at], sizes[at])
        for at, step in enumerate(steps)
    ]
