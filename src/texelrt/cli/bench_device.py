"""`texelrt bench` with no model: a page about one device, to paste into a bug report."""

from __future__ import annotations

import platform
import statistics
from dataclasses import fields
from typing import Any

import numpy as np
import typer

import texelrt
from texelrt import InferenceSession, flags
from texelrt.backends import choose_device
from texelrt.backends.base import Device
from texelrt.cli.display import DRIVER_ADVICE, device_line, milliseconds, say, table
from texelrt.cli.timing import timed
from texelrt.diagnose.workloads import Workload, workloads
from texelrt.errors import DeviceError
from texelrt.runtime import self_check
from texelrt.runtime.session import is_half

_SECONDS, _FEWEST_RUNS = 0.2, 3
_TOLERANCES = {"f32": 1e-4, "f16": 1e-2}
_HEADINGS = "workload", "precision", "first run", "warm run", "on the device", "rate", "error"


def bench_device(options: dict[str, Any], runs: int | None) -> None:
    """The exit status is 1 if anything was wrong."""
    precisions = [options.pop("precision")] if "precision" in options else list(_TOLERANCES)
    is_half(precisions[0])
    chosen = flags.among(options)
    device = choose_device(options["backend"], options["device"])
    say(f"texelrt {texelrt.__version__}, Python {platform.python_version()}, {platform.platform()}")
    say(device_line(device))
    say(f"Driver: {device.driver}")
    passed = True
    if device.backend != "host":
        passed = _show_verdicts(device, chosen)
    elif options["backend"] == "auto":
        say(DRIVER_ADVICE)
    options |= {"backend": device.backend, "device": device.index}
    rows: list[tuple[str, ...]] = []
    for workload in workloads(small=device.kind in ("software", "host")):
        for precision in precisions:
            with InferenceSession(workload.model, precision=precision, **options) as session:
                if not rows:
                    _show_facts(session)
                row, right = _measured(session, workload, runs, _TOLERANCES[precision])
            rows.append((workload.name, precision, *row))
            passed &= right
    print()
    table(_HEADINGS, rows)
    if not passed:
        raise typer.Exit(1)


def _show_verdicts(device: Device, chosen: flags.Flags) -> bool:
    if not chosen.self_check:
        say("Self check: skipped")
        return True
    verdict = self_check.verdict(device, chosen, afresh=True)
    print()
    table(("path", "self check"), self_check.outcomes(device, chosen, verdict).items())
    return not verdict.failed


def _show_facts(session: InferenceSession) -> None:
    if engine := session._context.engine:
        facts = engine.target.capabilities
        rows = [(row.name, getattr(facts, row.name)) for row in fields(facts)]
        print()
        table(("fact", "value"), [*rows, ("memory", session.device.memory or "unknown")])


def _measured(
    session: InferenceSession, workload: Workload, runs: int | None, tolerance: float
) -> tuple[list[str], bool]:
    def run() -> Any:
        return session.run(None, workload.feeds)[0]

    (first,) = timed(run, 1)
    warm = statistics.median(timed(run, runs) if runs else timed(run, _FEWEST_RUNS, _SECONDS))
    error = float(np.linalg.norm(run() - workload.answer) / np.linalg.norm(workload.answer))
    busy = _device_seconds(session, workload)
    rate = f"{workload.work / busy / 1e9:,.1f} {workload.unit}" if busy and workload.work else "-"
    times = [milliseconds(x) if x else "-" for x in (first, warm, busy)]
    right = error <= tolerance
    return [*times, rate, f"{error:.1e}" + ("" if right else " WRONG")], right


def _device_seconds(session: InferenceSession, workload: Workload) -> float:
    """0 where there is no timer."""
    try:
        profiles = [session.profile(workload.feeds) for _ in range(_FEWEST_RUNS)]
    except DeviceError:
        return 0.0
    return min(sum(kernel.seconds for kernel in profile.kernels) for profile in profiles)
