"""Where a run's time on the device goes."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from texelrt.errors import OptionError
from texelrt.runtime.stage import Stage
from texelrt.sizes.table import evaluator

_MOST_NAMED = 2  # nodes in a row of the table


@dataclass(frozen=True)
class KernelTime:
    key: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int  # of the tensors that it reads and writes, each counted once


@dataclass
class Profile:
    """The kernels of one run, in order. Printing it gives a table, with the slowest first."""

    kernels: list[KernelTime] = field(default_factory=list)

    def __str__(self) -> str:
        total = sum(kernel.seconds for kernel in self.kernels)
        lines = [f"{'ms':>10} {'share':>6} {'GFLOP/s':>9} {'GB/s':>8}  kernel: nodes"]
        for k in sorted(self.kernels, key=lambda kernel: -kernel.seconds):
            nodes = ", ".join(k.nodes[:_MOST_NAMED])
            more = f" and {len(k.nodes) - _MOST_NAMED} more" * (len(k.nodes) > _MOST_NAMED)
            lines.append(
                f"{k.seconds * 1e3:10.4f} {_per(k.seconds, total):6.1%} "
                f"{_per(k.flops, k.seconds) / 1e9:9,.1f} {_per(k.bytes, k.seconds) / 1e9:8,.1f}  "
                f"{k.key}: {nodes}{more}"
            )
        return "\n".join([*lines, f"{total * 1e3:10.4f} in all, dispatches: {len(self.kernels)}"])

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes Chrome's trace format, which Perfetto opens, with the kernels end to end."""
        thread = {"pid": 1, "tid": 1}
        events: list[Any] = [{"name": "thread_name", "ph": "M", **thread, "args": {"name": "GPU"}}]
        start = 0
        for kernel in self.kernels:
            facts = {
                "nodes": kernel.nodes,
                "FLOP/s": _per(kernel.flops, kernel.seconds),
                "bytes/s": _per(kernel.bytes, kernel.seconds),
            }
            length = round(kernel.seconds * 1e9)  # whole nanoseconds, so that none overlap
            times = {"ts": start / 1e3, "dur": length / 1e3}
            events.append({"name": kernel.key, "ph": "X", **thread, **times, "args": facts})
            start += length
        try:
            Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
        except OSError as error:
            raise OptionError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None


def _per(amount: float, seconds: float) -> float:
    """A kernel can be quicker than the device's clock ticks."""
    return amount / seconds if seconds else 0.0


def time_stage(stage: Stage, symbols: list[int], values: Mapping[str, Any]) -> list[KernelTime]:
    if stage.plan is None or stage.executable is None:
        return []
    steps, scope = stage.plan.steps, stage.plan.scope
    seconds = stage.executable.profile(symbols, stage.feeds(stage.for_trial(values)))
    turns = evaluator(scope, [step.turns for step in steps])(symbols)
    seconds = [each * count for each, count in zip(seconds, turns, strict=True)]
    flops = evaluator(scope, [step.flops for step in steps])(symbols)
    sizes = evaluator(
        scope, [step.turns * sum(t.storage.bytes(t) for t in step.tensors) for step in steps]
    )(symbols)
    return [
        KernelTime(step.dispatch.shader.key, tuple(step.nodes), seconds[at], flops[at], sizes[at])
        for at, step in enumerate(steps)
    ]
