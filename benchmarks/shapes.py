"""What a service sees: the waits of random requests to MiniLM, and its warm times afterwards."""

import statistics
import sys
import time
from argparse import Namespace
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
_STALL = 50  # ms
Shape = tuple[int, int]
Record = dict[str, Any]


class Answers:
    """Inputs of any shape, with their results.

    A sentence's embedding depends on neither its padding nor its neighbours, so one sentence of
    each length, embedded once on the CPU, gives the answer for every batch.
    """

    def __init__(self, folder: Path, longest: int) -> None:
        from benchmarks.runners.onnxruntime import cpu_session

        rng = np.random.default_rng(0)
        self._sentences = [rng.integers(1, VOCABULARY, length + 1) for length in range(longest)]
        session = cpu_session(MINILM.model_path(folder), threads=1)
        with ThreadPoolExecutor(CORES) as pool:
            outputs = pool.map(lambda s: session.run(None, pad([s], len(s)))[0], self._sentences)
            self._embeddings = np.concatenate(list(outputs))

    def at(self, shape: Shape) -> tuple[Feeds, Array]:
        batch, length = shape
        chosen = [length - 1, *np.random.default_rng(shape).integers(0, length, batch - 1)]
        return pad([self._sentences[i] for i in chosen], length), self._embeddings[chosen]


class Client:
    """Times requests to a new session, and checks each result."""

    def __init__(self, args: Namespace, answers: Answers, first: Shape, **flags: bool) -> None:
        from benchmarks.runners.texelrt import load

        # Without the disk cache, every shader that is needed counts as compiled.
        self.run = load(
            MINILM, args.models, args.precision, backend=args.backend, cache_dir="", **flags
        )
        self._answers, self.error = answers, 0.0
        self.times(first)
        self.at_first = self.run.counters()

    def times(self, shape: Shape, count: int = 1, seconds: float = 0) -> list[float]:
        """In ms, of at least so many runs, which go on for at least so long."""
        feeds, expected = self._answers.at(shape)
        until, times = time.perf_counter() + seconds, list[float]()
        while len(times) < count or time.perf_counter() < until:
            start = time.perf_counter()
            output = self.run(feeds)
            times.append(1e3 * (time.perf_counter() - start))
        self.error = max(self.error, relative_error(output, expected))
        return times

    def warm(self, shape: Shape, seconds: float) -> float:
        """The median in the last quarter of that time."""
        self.times(shape, 1, 0.75 * seconds)
        return statistics.median(self.times(shape, 3, 0.25 * seconds))

    def since_first(self, counter: str) -> int:
        return self.run.counters()[counter] - self.at_first[counter]


def serve(
    args: Namespace, answers: Answers, first: Shape, count: int, **flags: bool
) -> Iterator[Record | None]:
    client = Client(args, answers, first, **flags)
    shapes = np.random.default_rng(0).integers(1, np.add(args.largest, 1), (count, 2))
    yield None
    waits = [client.times((batch, length))[0] for batch, length in shapes.tolist()]
    record = {
        "requests": count,
        "median wait, ms": statistics.median(waits),
        "worst wait, ms": max(waits),
        f"waits over {_STALL} ms": sum(wait > _STALL for wait in waits),
        "first shaders": client.at_first["shaders_compiled"],
        "more shaders": client.since_first("shaders_compiled"),
        "more plans": client.since_first("plans_built"),
    }
    for shape in () if flags else args.warm:
        record[f"{_name(shape)} at once, ms"] = statistics.median(client.times(shape, 3))
        record[f"{_name(shape)} warm, ms"] = client.warm(shape, args.seconds)
    yield record | {"worst error": client.error}


def fresh(args: Namespace, answers: Answers) -> Iterator[Record | None]:
    """A session for each shape, which sees no other."""
    clients = {shape: Client(args, answers, shape) for shape in args.warm}
    yield None
    record = {f"{_name(s)} warm, ms": x.warm(s, args.seconds / 4) for s, x in clients.items()}
    yield record | {"worst error": max(client.error for client in clients.values())}


def _shape(text: str) -> Shape:
    batch, length = map(int, text.split("x"))
    return batch, length


def _name(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _arguments() -> Namespace:
    parser = command.parser(__doc__)
    add = parser.add_argument
    add("--backend", default="vulkan")
    add("--precision", choices=DTYPES, default="f32")
    add("--shapes", type=int, default=1000, help="how many random requests")
    add("--specialized", type=int, default=5, help="how many with shape_uniforms=False")
    add("--largest", type=_shape, default=(32, 256), help="batch and length, as 32x256")
    firsts, warm = [(1, 1), (1, 16), (32, 256)], [(1, 8), (2, 40), (8, 128), (32, 200)]
    add("--first", type=_shape, nargs="+", default=firsts, help="a session starts with each")
    add("--warm", type=_shape, nargs="+", default=warm, help="repeated after the random ones")
    add("--seconds", type=float, default=5, help="of repeats: a background plan takes one or two")
    return parser.parse_args()


def _print(records: dict[str, Record], precision: str) -> None:
    for record in records.values() if "fresh" in records else ():
        ratios = [ms / records["fresh"][key] for key, ms in record.items() if "warm" in key]
        record |= {"worst warm / fresh": max(ratios)} if ratios else {}
    keys = dict.fromkeys(key for record in records.values() for key in record)
    rows = [[key, *(f"{x[key]:.4g}" if key in x else "" for x in records.values())] for key in keys]
    print(table([[precision, *records], *rows]), flush=True)


def main() -> int:
    args = _arguments()
    ensure_built([MINILM], args.models)
    longest = max(length for _, length in [args.largest, *args.first, *args.warm])
    given = args, Answers(args.models, longest)
    tasks = {f"after {_name(x)}": partial(serve, *given, x, args.shapes) for x in args.first}
    tasks["fresh"] = partial(fresh, *given)
    tasks["replan=False"] = partial(serve, *given, args.largest, args.shapes, replan=False)
    if args.specialized:
        literal = partial(serve, *given, args.largest, args.specialized, shape_uniforms=False)
        tasks["shape_uniforms=False"] = literal
    records = {}
    outcomes = measure_each(list(tasks.values()), command.JOBS, args.timeout)
    for outcome, name in zip(outcomes, tasks, strict=True):
        if isinstance(outcome, Failure):
            print(f"{name}: {outcome.reason}", file=sys.stderr)
        else:
            records[name] = outcome
    _print(records, args.precision)
    command.write_json(args.json, records)
    right = sum(r["worst error"] <= ERROR_LIMITS[args.precision] for r in records.values())
    if right < len(tasks):
        print("\ntexelrt failed or missed its error limit")
    return int(right < len(tasks))


if __name__ == "__main__":
    sys.exit(main())
