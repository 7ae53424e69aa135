"""Models that onnxruntime's tools made int8, beside their copies in floats."""

import logging
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import command
from benchmarks.build import CORES, ensure_built
from benchmarks.compare import time_runs
from benchmarks.isolation import Failure, measure_each
from benchmarks.report import table
from benchmarks.workloads import ERROR_LIMITS, LIGHT, WORKLOADS, Array, Workload, relative_error

# Each file with a precision to run it in.
COLUMNS = [("f32", "f32"), ("f16", "f16"), ("int8", "f32"), ("int8", "f16")]


def quantize(workload: Workload, folder: Path) -> Iterator[Any]:
    """Dynamically for sentences, and with calibrated QDQ nodes for pictures. Gives the answer."""
    from benchmarks.runners.onnxruntime import cpu_session

    source, path = workload.model_path(folder), workload.model_path(folder, "int8")
    if not path.exists():
        _write(workload, source, path)
    yield None
    yield cpu_session(path, min(CORES, 8)).run(None, workload.feeds())[0]


def _write(workload: Workload, source: Path, path: Path) -> None:
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = (workload.small().feeds(seed=seed) for seed in range(8))

        def get_next(self) -> Any:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    # With weights of 7 bits, no CPU's sums saturate, so any can give the reference.
    if workload.length:
        quantization.quantize_dynamic(source, path, reduce_range=True)
    else:
        quantization.quantize_static(source, path, Samples(), per_channel=True, reduce_range=True)


def measure(
    workload: Workload, folder: Path, file: str, precision: str, answer: Array, profile: bool
) -> Iterator[Any]:
    from benchmarks.runners.texelrt import Session

    run, floats = Session(workload.model_path(folder, file), precision), workload.reference(folder)
    feeds = workload.feeds("f16" if file == "f16" else "f32")
    error = relative_error(run(feeds), answer if file == "int8" else floats)
    # A last digit can turn a code, so two right int8 runs drift apart as they do from the floats.
    limit = 1.5 * relative_error(answer, floats) if file == "int8" else ERROR_LIMITS[precision]
    yield None
    time_runs(run, feeds, 0.1, 1)
    ms = 1e3 * statistics.median(time_runs(run, feeds, 0.3, 3))
    yield {"ms": ms, "error": error, "limit": limit}, run.profile(feeds) if profile else ""


def main() -> int:
    parser = command.parser(__doc__)
    default = ["minilm-1x16", "minilm-30x128", "resnet50-b1", "resnet50-b32"]
    parser.add_argument("--workloads", nargs="+", choices=LIGHT, default=default)
    parser.add_argument("--profile", action="store_true", help="print the int8 models' kernels")
    args = parser.parse_args()
    workloads = [WORKLOADS[name] for name in args.workloads]
    ensure_built(workloads, args.models)
    answers = measure_each([partial(quantize, w, args.models) for w in workloads], 1, args.timeout)
    cells, tasks = [], []
    for workload, answer in zip(workloads, list(answers), strict=True):
        if isinstance(answer, Failure):
            sys.exit(f"Quantizing {workload.name} {answer.reason}")
        for file, precision in COLUMNS:
            profile = args.profile and file == "int8"
            cells.append(f"{workload.name}, {file} in {precision}")
            tasks.append(partial(measure, workload, args.models, file, precision, answer, profile))
    records: dict[str, dict[str, float]] = {}
    for cell, outcome in zip(cells, measure_each(tasks, command.JOBS, args.timeout), strict=True):
        if isinstance(outcome, Failure):
            print(f"{cell}: {outcome.reason}", file=sys.stderr)
            continue
        records[cell], kernels = outcome
        if kernels:
            print(f"{cell}\n{kernels}\n")
    rows = [[name, *(f"{x:.4g}" for x in record.values())] for name, record in records.items()]
    print(table([["", "ms", "error", "limit"], *rows]))
    command.write_json(args.json, records)
    return int(sum(x["error"] <= x["limit"] for x in records.values()) < len(cells))


if __name__ == "__main__":
    sys.exit(main())
