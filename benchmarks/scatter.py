"""ScatterND of 450 rows into [30, 28, 512] on GL, against a plain scan of unpacked textures."""

import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from benchmarks import command
from benchmarks.isolation import Failure, measure_each
from benchmarks.report import table
from benchmarks.workloads import ERROR_LIMITS, Array, Feeds, relative_error
from texelrt import InferenceSession
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.sizes.index import Index

SHAPE, UPDATES = (30, 28, 512), 450
REDUCTIONS = ("none", "add")
DOMAIN = "benchmarks"
REPEATS = 5
# The op's domain, and the session's settings.
WAYS: dict[str, tuple[str, dict[str, Any]]] = {
    "plain scan": (DOMAIN, {"backend": "gl", "pack": False}),
    "gl": ("", {"backend": "gl"}),
    "gl unpacked": ("", {"backend": "gl", "pack": False}),
    "vulkan": ("", {"backend": "vulkan"}),
    "webgpu": ("", {"backend": "webgpu"}),
}
Record = dict[str, Any]


@op("ScatterND", domain=DOMAIN)
def plain_scan(call: Call, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The baseline. Each element reads every index, and an update only where it matches."""
    adds = call.attribute("reduction") == "add"

    def element(sentence: Index, word: Index, column: Index) -> Expr:
        def step(at: Index, value: Expr) -> Expr:
            def apply(_: Index, old: Expr) -> Expr:
                return old + updates[at, column] if adds else updates[at, column]

            hit = indices[at, 0].cast("i32").eq(sentence) & indices[at, 1].cast("i32").eq(word)
            return ex.fold(1, value, apply, hit.cast("i32"))  # once or never: a branch

        return ex.fold(indices.shape[0], data[sentence, word, column], step)

    return tensor(data.shape, data.dtype, element)


def make_case(reduction: str) -> tuple[Feeds, Array]:
    """The inputs and the exact result. Only sums have duplicate indices."""
    rng = np.random.default_rng(0)
    rows = rng.choice(SHAPE[0] * SHAPE[1], UPDATES, replace=reduction == "add")
    where = np.unravel_index(rows, SHAPE[:2])
    data, updates = (rng.standard_normal(s, np.float32) for s in (SHAPE, (UPDATES, SHAPE[2])))
    expected = data.astype(np.float64)
    if reduction == "add":
        np.add.at(expected, where, updates)
    else:
        expected[where] = updates
    return {"data": data, "indices": np.stack(where, axis=1), "updates": updates}, expected


def make_model(domain: str, reduction: str, feeds: Feeds) -> bytes:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node("ScatterND", list(feeds), ["y"], domain=domain, reduction=reduction)
    output = helper.make_value_info("y", inputs[0].type)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, 1)]
    graph = helper.make_graph([node], "scatter", inputs, [output])
    return bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())


def measure(way: str, reduction: str) -> Iterator[Record | None]:
    (domain, settings), (feeds, expected) = WAYS[way], make_case(reduction)
    session = InferenceSession(make_model(domain, reduction, feeds), strict=True, **settings)
    error = relative_error(session.run(None, feeds)[0], expected)
    yield None
    runs = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        session.run(None, feeds)
        runs.append(time.perf_counter() - start)
    # llvmpipe's timer queries miss most of the time that a pass takes.
    kernels = [] if session.device.kind == "software" else session.profile(feeds).kernels
    yield {
        "device_seconds": sum(kernel.seconds for kernel in kernels),
        "run_seconds": statistics.median(runs),
        "error": error,
        "right": error <= ERROR_LIMITS["f32"],
        "kernels": [(kernel.key, kernel.seconds) for kernel in kernels],
    }


def row(name: str, record: Record, baseline: Record | None) -> list[str]:
    cells = [name]
    for clock in ("device_seconds", "run_seconds"):
        cells.append(f"{1e3 * record[clock]:.3f}" if record[clock] else "")
        comparable = baseline and baseline["right"] and record["right"] and record[clock]
        cells.append(f"{baseline[clock] / record[clock]:.1f}" if baseline and comparable else "")
    return [*cells, f"{record['error']:.1e}{'' if record['right'] else '!'}"]


def main() -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--jobs", type=int, default=command.JOBS, help="models on the GPU at once")
    args = parser.parse_args()
    cases = [(way, reduction) for reduction in REDUCTIONS for way in args.ways]
    outcomes = measure_each([partial(measure, *case) for case in cases], args.jobs, args.timeout)
    records: dict[str, Record] = {}
    rows = []
    for outcome, (way, reduction) in zip(outcomes, cases, strict=True):
        name = f"{reduction}, {way}"
        if isinstance(outcome, Failure):
            print(f"{name}: {outcome.reason}", file=sys.stderr)
        else:
            records[name] = outcome
            rows.append(row(name, outcome, records.get(f"{reduction}, plain scan")))
    header = ["", "device ms", "times faster", "NumPy to NumPy ms", "times faster", "error"]
    print(table([header, *rows]), flush=True)
    command.write_json(args.json, records)
    return int(len(records) < len(cases) or not all(r["right"] for r in records.values()))


if __name__ == "__main__":
    sys.exit(main())
