"""What a new input shape costs MiniLM, with sizes as uniforms and with sizes in the shaders."""

import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import command
from benchmarks.build import CORES, ensure_built
from benchmarks.isolation import Failure, measure_each
from benchmarks.report import table
from benchmarks.workloads import (
    DTYPES,
    ERROR_LIMITS,
    VOCABULARY,
    WORKLOADS,
    Array,
    Feeds,
    pad,
    relative_error,
)

MINILM = WORKLOADS["minilm-1x16"]
Case = tuple[Feeds, Array]
Record = dict[str, Any]


def make_cases(folder: Path, count: int, max_batch: int, max_length: int) -> list[Case]:
    """Inputs and answers for the largest shape, and then for `count` different random ones.

    A sentence's embedding depends on neither its padding nor its neighbours, so one sentence of
    each length, embedded once on the CPU, gives the answer for every batch.
    """
    from benchmarks.runners.onnxruntime import cpu_session

    rng = np.random.default_rng(0)
    sentences = [rng.integers(1, VOCABULARY, length) for length in range(1, max_length + 1)]
    session = cpu_session(MINILM.model_path(folder), threads=1)
    with ThreadPoolExecutor(CORES) as pool:
        outputs = pool.map(lambda s: session.run(None, pad([s], len(s)))[0], sentences)
        embeddings = np.concatenate(list(outputs))

    *others, largest = ((b, n) for b in range(1, max_batch + 1) for n in range(2, max_length + 1))
    cases = []
    for batch, length in [largest, *rng.permutation(others)[:count]]:
        chosen = [length - 1, *rng.integers(0, length, batch - 1)]
        cases.append((pad([sentences[i] for i in chosen], length), embeddings[chosen]))
    return cases


def sweep(
    cases: list[Case], folder: Path, precision: str, backend: str, uniforms: bool
) -> Iterator[Record | None]:
    from benchmarks.runners.texelrt import load

    # Without the disk cache, every shader that is needed counts as compiled.
    run = load(MINILM, folder, precision, backend=backend, shape_uniforms=uniforms, cache_dir="")
    errors = []

    def timed(feeds: Feeds, expected: Array) -> float:
        start = time.perf_counter()
        output = run(feeds)
        ms = 1e3 * (time.perf_counter() - start)
        errors.append(relative_error(output, expected))
        return ms

    timed(*cases[0])
    before = run.counters()
    yield None
    pairs = [(timed(*case), timed(*case)) for case in cases[1:]]
    after = run.counters()
    yield {
        "shapes": len(pairs),
        "first shaders": before["shaders_compiled"],
        "more shaders": after["shaders_compiled"] - before["shaders_compiled"],
        "more plans": after["plans_built"] - before["plans_built"],
        "more recordings": after["recordings"] - before["recordings"],
        "median repeat, ms": statistics.median(repeat for _, repeat in pairs),
        "median first - repeat, ms": statistics.median(first - repeat for first, repeat in pairs),
        "worst first - repeat, ms": max(first - repeat for first, repeat in pairs),
        "worst error": max(errors),
    }


def main() -> int:
    parser = command.parser(__doc__)
    add = parser.add_argument
    add("--backend", default="vulkan")
    add("--precision", choices=DTYPES, default="f32")
    add("--shapes", type=int, default=200, help="how many new shapes")
    add("--specialized", type=int, default=5, help="how many with shape_uniforms=False")
    add("--max-batch", type=int, default=32, help="of the first run, and of any shape")
    add("--max-length", type=int, default=256, help="likewise")
    args = parser.parse_args()
    ensure_built([MINILM], args.models)
    counts = {True: args.shapes, False: args.specialized}
    counts = {uniforms: count for uniforms, count in counts.items() if count}
    cases = make_cases(args.models, max(counts.values()), args.max_batch, args.max_length)
    tasks = [
        partial(sweep, cases[: count + 1], args.models, args.precision, args.backend, uniforms)
        for uniforms, count in counts.items()
    ]
    records = {}
    for outcome, uniforms in zip(measure_each(tasks, 2, args.timeout), counts, strict=True):
        if isinstance(outcome, Failure):
            print(f"shape_uniforms={uniforms}: {outcome.reason}", file=sys.stderr)
        else:
            records[f"shape_uniforms={uniforms}"] = outcome
    keys = next(iter(records.values()), {})
    rows = [[key, *(f"{record[key]:.4g}" for record in records.values())] for key in keys]
    print(table([[args.precision, *records], *rows]), flush=True)
    command.write_json(args.json, records)
    right = sum(r["worst error"] <= ERROR_LIMITS[args.precision] for r in records.values())
    if right < len(tasks):
        print("\ntexelrt failed or missed its error limit")
    return int(right < len(tasks))


if __name__ == "__main__":
    sys.exit(main())
