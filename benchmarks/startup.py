"""Time from before the imports to a session's first result, each in a fresh process."""

import compileall
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import command
from benchmarks.build import ensure_built
from benchmarks.isolation import Failure, measure_each
from benchmarks.report import table
from benchmarks.runners import RUNNERS, Runner
from benchmarks.workloads import DTYPES, ERROR_LIMITS, WORKLOADS, Workload, relative_error

Record = dict[str, Any]


def first_result(
    runner: Runner, workload: Workload, precision: str, folder: Path, caches: Path
) -> Iterator[Record | None]:
    for name in ("TEXELRT_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"):
        (caches / name).mkdir(exist_ok=True)
        os.environ[name] = str(caches / name)
    feeds = workload.feeds(precision)
    # No runner should pay for being the first to read the file from disk.
    workload.model_path(folder, precision).read_bytes()
    yield None
    start = time.perf_counter()
    module = importlib.import_module(f"benchmarks.runners.{runner.module}")
    imported = time.perf_counter()
    run = module.load(workload, folder, precision, **runner.settings[0])
    loaded = time.perf_counter()
    output = run(feeds)
    end = time.perf_counter()
    counters = run.counters() if runner.ours else {}
    if runner.ours:
        run.session.close()
    yield {
        "import_s": imported - start,
        "session_s": loaded - imported,
        "first_run_s": end - loaded,
        "total_s": end - start,
        "error": relative_error(output, workload.reference(folder)),
        **counters,
    }


def cold_then_warm(
    runner: Runner, workload: Workload, precision: str, folder: Path, timeout: float
) -> Iterator[Record]:
    """Two processes share folders that start empty, for our cache and for the driver's."""
    with tempfile.TemporaryDirectory() as caches:
        task = partial(first_result, runner, workload, precision, folder, Path(caches))
        outcomes = measure_each([task, task], 1, timeout, exit_normally=True)
        for outcome, cache in zip(outcomes, ("cold", "warm"), strict=True):
            label = f"{precision} {workload.name} {runner.name} {cache}"
            if isinstance(outcome, Failure):
                print(f"{label}: {outcome.reason}", file=sys.stderr)
                yield {"case": label, "passed": not runner.ours, "failure": outcome.reason}
            else:
                right = outcome["error"] <= ERROR_LIMITS[precision]
                yield {"case": label, "passed": right or not runner.ours, **outcome}


def row(record: Record) -> list[str]:
    if "failure" in record:
        return [record["case"], "failed", *[""] * 5]
    times = (f"{record[key]:.3f}" for key in ("total_s", "session_s", "first_run_s", "import_s"))
    error = f"{record['error']:.1e}{'' if record['passed'] else '!'}"
    return [record["case"], *times, str(record.get("shaders_compiled", "")), error]


def main() -> int:
    parser = command.parser(__doc__)
    add = parser.add_argument
    usual = [name for name in ("texelrt", "ort-webgpu") if RUNNERS[name].installed()]
    add("--runners", nargs="+", choices=[*usual, "texelrt-webgpu", "texelrt-gl"], default=usual)
    add("--workloads", nargs="+", choices=WORKLOADS, default=["minilm-1x16", "resnet50-b1"])
    add("--precisions", nargs="+", choices=DTYPES, default=["f32"])
    args = parser.parse_args()
    workloads = [WORKLOADS[name] for name in args.workloads]
    ensure_built(workloads, args.models)
    # An install has bytecode, as the peer's does. A checkout may have none.
    compileall.compile_dir(Path(find_spec("texelrt").origin).parent, quiet=2)
    records = [
        record
        for precision in args.precisions
        for workload in workloads
        for name in args.runners
        for record in cold_then_warm(RUNNERS[name], workload, precision, args.models, args.timeout)
    ]
    header = ["seconds", "to first result", "session", "first run", "imports", "compiled", "error"]
    print(table([header, *map(row, records)]), flush=True)
    command.write_json(args.json, records)
    return int(not all(record["passed"] for record in records))


if __name__ == "__main__":
    sys.exit(main())
