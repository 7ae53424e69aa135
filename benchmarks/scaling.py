"""Device memory against the peak of live tensors, and the cost of ten times the batch."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import command
from benchmarks.build import ensure_built
from benchmarks.compare import time_runs
from benchmarks.isolation import Failure, measure_each
from benchmarks.report import table
from benchmarks.workloads import DTYPES, ERROR_LIMITS, LIGHT, WORKLOADS, Workload, relative_error

Record = dict[str, float]


def planned_bytes(session: Any, feeds: Any) -> tuple[int, int]:
    """The weights, and the most that the other tensors ever hold at one time."""
    from texelrt.sizes.table import evaluator

    stages = []
    session._watch(feeds, lambda stage, symbols, _: stages.append((stage.plan, symbols)))
    ((plan, symbols),) = stages
    first: dict[Any, int] = dict.fromkeys(plan.inputs, 0)
    last = {tensor: at for at, step in enumerate(plan.steps) for tensor in step.tensors}
    for at, step in enumerate(plan.steps):
        first = dict.fromkeys(step.tensors, at) | first
    last |= dict.fromkeys(plan.outputs, len(plan.steps))
    evaluate = evaluator(plan.scope, [tensor.storage.bytes(tensor) for tensor in first])
    sizes = dict(zip(first, evaluate(symbols), strict=True))
    weights = sum(sizes.pop(tensor) for tensor in plan.constants)
    live = (
        sum(size for tensor, size in sizes.items() if first[tensor] <= at <= last[tensor])
        for at in range(len(plan.steps))
    )
    return weights, max(live)


def measure(workload: Workload, copies: int, folder: Path, precision: str) -> Iterator[Any]:
    from benchmarks.runners.texelrt import load

    run = load(workload, folder, precision)
    feeds = {name: np.concatenate([x] * copies) for name, x in workload.feeds(precision).items()}
    error = relative_error(run(feeds), np.concatenate([workload.reference(folder)] * copies))
    weights, peak = planned_bytes(run.session, feeds)
    yield None
    time_runs(run, feeds, 0.1, 1)
    ms = 1e3 * statistics.median(time_runs(run, feeds, 0.2, 3))
    working = run.counters()["device_bytes"] - weights
    yield {"ms": ms, "MiB": working / 2**20, "over the peak": working / peak, "error": error}


def main() -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--precision", choices=DTYPES, default="f16")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=LIGHT)
    args = parser.parse_args()
    ensure_built([WORKLOADS[name] for name in args.workloads], args.models)
    cells = [(name, copies) for name in args.workloads for copies in (1, 10)]
    tasks = [partial(measure, WORKLOADS[n], c, args.models, args.precision) for n, c in cells]
    records: dict[str, Record] = {}
    outcomes = measure_each(tasks, command.JOBS, args.timeout)
    for (name, copies), outcome in zip(cells, outcomes, strict=True):
        if isinstance(outcome, Failure):
            print(f"{name} x{copies}: {outcome.reason}", file=sys.stderr)
        else:
            records[f"{name} x{copies}"] = outcome
    rows = [[name, *(f"{x:.4g}" for x in record.values())] for name, record in records.items()]
    print(
        table([[args.precision, "ms", "MiB beyond the weights", "over the peak", "error"], *rows])
    )
    command.write_json(args.json, records)
    right = sum(record["error"] <= ERROR_LIMITS[args.precision] for record in records.values())
    return int(right < len(cells))


if __name__ == "__main__":
    sys.exit(main())
