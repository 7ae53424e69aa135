"""Time and check runners on workloads."""

import importlib
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from benchmarks.isolation import Failure, measure_each
from benchmarks.runners import Runner, Setting
from benchmarks.workloads import ERROR_LIMITS, WORKLOADS, Feeds, Run, Workload, relative_error

MIN_RUNS = 3
# The share of the timed period that is first spent on waking the GPU's clocks.
WARM_UP_SHARE = 0.3


@dataclass(frozen=True)
class Result:
    runner: str
    workload: str
    precision: str
    setting: Setting
    ms: float | None = None
    runs: int = 0
    error: float = float("inf")
    counters: dict[str, int] = field(default_factory=dict)
    failure: str | None = None
    profile: str = ""

    @property
    def right(self) -> bool:
        return self.error <= ERROR_LIMITS[self.precision]


def compare(
    runners: Sequence[Runner],
    workloads: Sequence[Workload],
    precisions: Sequence[str],
    folder: Path,
    seconds: float,
    jobs: int,
    timeout: float,
    profile: bool = False,
) -> Iterator[Result]:
    """Yield a result for each setting of each runner, as it is measured."""
    cells = [
        (runner.module, Result(runner.name, workload.name, precision, setting))
        for runner in runners
        for precision in precisions
        for workload in workloads
        for setting in runner.settings_for(workload, precision)
    ]
    tasks = [partial(_task, module, cell, folder, seconds, profile) for module, cell in cells]
    for outcome, (_, cell) in zip(measure_each(tasks, jobs, timeout), cells, strict=True):
        yield replace(cell, failure=outcome.reason) if isinstance(outcome, Failure) else outcome


def read_results(path: Path) -> list[Result]:
    """What `--json` saved, where the error of a failed run is null."""
    return [
        Result(**{name: value for name, value in result.items() if value is not None})
        for result in json.loads(path.read_bytes())["results"]
    ]


def best_settings(results: Sequence[Result]) -> dict[tuple[str, str, str], Result]:
    """For each runner, workload and precision, the fastest right result, else the least wrong."""
    best: dict[tuple[str, str, str], Result] = {}
    for result in results:
        key = result.runner, result.workload, result.precision
        best[key] = min(best.get(key, result), result, key=_rank)
    return best


def _rank(result: Result) -> tuple[float, float]:
    return 0 if result.right else result.error, result.ms or 0


def _task(
    module: str, cell: Result, folder: Path, seconds: float, profile: bool
) -> Iterator[Result | None]:
    workload = WORKLOADS[cell.workload]
    load = importlib.import_module(f"benchmarks.runners.{module}").load
    run = load(workload, folder, cell.precision, **cell.setting)
    # ncnn takes f32 whatever it computes in.
    given = "f32" if module == "ncnn" else cell.setting.get("file", cell.precision)
    feeds, decoy = workload.feeds(given), workload.feeds(given, seed=2)
    expected = workload.reference(folder)
    # Recording and capture see other inputs, so a replay that ignores its inputs is caught.
    for _ in range(3):
        run(decoy)
    first_error = relative_error(run(feeds), expected)
    yield None
    if module == "texelrt":
        run.with_device_to_itself(decoy)
    time_runs(run, feeds, WARM_UP_SHARE * seconds, 1)
    times = time_runs(run, feeds, seconds, MIN_RUNS)
    yield replace(
        cell,
        ms=1e3 * statistics.median(times),
        runs=len(times),
        error=max(first_error, relative_error(run(feeds), expected)),
        counters=run.counters() if module == "texelrt" else {},
        profile=run.profile(feeds) if profile and module == "texelrt" else "",
    )


def time_runs(run: Run, feeds: Feeds, seconds: float, at_least: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < end:
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    return times
