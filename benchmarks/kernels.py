"""GPU time of single large kernels, against the device's copy bandwidth."""

import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from benchmarks import command
from benchmarks.isolation import Failure, measure_each
from benchmarks.report import table
from benchmarks.runners import has_cuda_driver
from benchmarks.workloads import DTYPES, ERROR_LIMITS, Array, relative_error

KERNELS: tuple[str, ...] = ("matmul", "copy", "add", "layer_norm", "softmax", "transpose")
KERNELS += tuple(f"{form}-{size}" for form in ("attention", "causal") for size in (64, 128))
TOKENS = 2048
ROW_LENGTH = 1024
SAMPLED_ROWS = 64
REPEATS = 5
Record = dict[str, Any]


@dataclass(frozen=True)
class Case:
    op: str
    inputs: dict[str, Array]
    # The exact values of the given rows of the output.
    expected: Callable[[Array], Array]
    constants: dict[str, Array] = field(default_factory=dict)
    flops: int = 0
    attributes: dict[str, int] = field(default_factory=dict)

    def model(self) -> bytes:
        element = helper.np_dtype_to_tensor_dtype(self.inputs["x"].dtype)
        graph = helper.make_graph(
            [
                helper.make_node(
                    self.op, [*self.inputs, *self.constants], ["output"], **self.attributes
                )
            ],
            self.op,
            [helper.make_tensor_value_info(n, element, x.shape) for n, x in self.inputs.items()],
            [helper.make_tensor_value_info("output", element, None)],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items()],
        )
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
        return bytes(model.SerializeToString())


def make_case(kernel: str, precision: str, side: int, mebibytes: int) -> Case:
    rng = np.random.default_rng(0)
    dtype = np.dtype(DTYPES[precision])

    def random(*shape: int) -> Array:
        return (4 * rng.random(shape, np.float32) - 2).astype(dtype, copy=False)

    if "-" in kernel:
        form, size = kernel.split("-")
        return attention_case(precision, int(size), TOKENS, TOKENS, form == "causal")
    if kernel == "matmul":
        x, w = random(side, side), random(side, side)
        return Case("MatMul", {"x": x}, lambda r: _exact(x[r]) @ _exact(w), {"w": w}, 2 * side**3)
    x = random(mebibytes * 2**20 // dtype.itemsize // ROW_LENGTH, ROW_LENGTH)
    if kernel == "copy":
        # Dropping a row forces a real copy, where an Identity could hand its input back.
        bounds = {"starts": np.array([1], np.int64), "ends": np.array([len(x)], np.int64)}
        return Case("Slice", {"x": x}, lambda r: x[r + 1], bounds)
    if kernel == "add":
        y = np.roll(x, 1)
        return Case("Add", {"x": x, "y": y}, lambda r: _exact(x[r]) + y[r])
    if kernel == "layer_norm":
        scale, bias = random(ROW_LENGTH), random(ROW_LENGTH)
        weights = {"scale": scale, "bias": bias}
        return Case("LayerNormalization", {"x": x}, lambda r: _norm(x[r]) * scale + bias, weights)
    if kernel == "softmax":
        return Case("Softmax", {"x": x}, lambda r: _softmax(x[r]))
    return Case("Transpose", {"x": x}, lambda r: x.T[r])


def attention_case(precision: str, size: int, keys: int, queries: int, causal: bool) -> Case:
    """Heads that are 4,096 wide together. The rows of the output are the queries of each head."""
    rng, heads = np.random.default_rng(0), 4096 // size
    q, k, v = (
        rng.standard_normal((1, heads, length, size), np.float32).astype(DTYPES[precision])
        for length in (queries, keys, keys)
    )

    def row(head: int, query: int) -> Array:
        seen = slice(query + 1 if causal else keys)
        scores = _exact(q[0, head, query : query + 1]) @ k[0, head, seen].T / np.sqrt(size)
        return np.asarray(_softmax(scores)[0] @ v[0, head, seen])

    return Case(
        "Attention",
        {"x": q, "k": k, "v": v},
        lambda rows: np.array([row(*divmod(at, queries)) for at in rows]),
        flops=4 * heads * queries * keys * size,
        attributes={"is_causal": int(causal)},
    )


def _exact(x: Array) -> Array:
    return x.astype(np.float64)


def _norm(x: Array) -> Array:
    x = _exact(x)
    return np.asarray((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5))


def _softmax(x: Array) -> Array:
    powers = np.exp(_exact(x))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def profile(
    kernel: str, precision: str, side: int, mebibytes: int, backend: str
) -> Iterator[Record | None]:
    from benchmarks.runners.texelrt import Session

    case = make_case(kernel, precision, side, mebibytes)
    run = Session(case.model(), precision, backend=backend)
    output = run(case.inputs)
    output = output.reshape(-1, output.shape[-1])
    rows = np.linspace(0, len(output) - 1, SAMPLED_ROWS).astype(int)
    error = relative_error(output[rows], case.expected(rows))
    yield None
    profiles = [run.session.profile(case.inputs).kernels for _ in range(REPEATS)]
    yield {
        # Every kernel that the op needs counts, and only the bytes that it must move.
        "seconds": statistics.median(sum(k.seconds for k in kernels) for kernels in profiles),
        "flops": case.flops,
        "bytes": sum(x.nbytes for x in (*case.inputs.values(), *case.constants.values(), output)),
        "error": error,
        "right": error <= ERROR_LIMITS[precision],
        "kernels": [(k.key, k.seconds) for k in profiles[-1]],
    }


def cuda_copy(mebibytes: int) -> Iterator[Record | None]:
    import torch

    source = torch.rand(mebibytes * 2**18, device="cuda")
    target = source.clone()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    yield None
    copies, times = 20, []
    for _ in range(REPEATS):
        start.record()
        for _ in range(copies):
            target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / copies)
    yield {"seconds": statistics.median(times), "flops": 0, "bytes": 2 * source.nbytes}


def row(name: str, record: Record, ceiling: float | None) -> list[str]:
    seconds = record["seconds"]
    bandwidth = record["bytes"] / seconds
    if record["flops"]:
        rate, share = f"{record['flops'] / seconds / 1e12:.4g} TFLOP/s", ""
    else:
        rate, share = f"{bandwidth / 1e9:.4g} GB/s", f"{bandwidth / ceiling:.0%}" if ceiling else ""
    error = f"{record['error']:.1e}{'' if record['right'] else '!'}" if "error" in record else ""
    parts = (f"{key[:24]} {1e6 * time:.0f}" for key, time in record.get("kernels", ()))
    return [name, f"{1e6 * seconds:.1f}", rate, share, error, ", ".join(parts)]


def main() -> int:
    parser = command.parser(__doc__)
    add = parser.add_argument
    add("--backend", default="vulkan")
    add("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    add("--precisions", nargs="+", choices=DTYPES, default=list(DTYPES))
    add("--side", type=int, default=4096, help="of the product's matrices")
    add("--mebibytes", type=int, default=128, help="in each tensor of the other kernels")
    add("--jobs", type=int, default=command.JOBS, help="models on the GPU at once")
    args = parser.parse_args()
    tasks = {
        f"{precision} {kernel}": partial(
            profile, kernel, precision, args.side, args.mebibytes, args.backend
        )
        for precision in args.precisions
        for kernel in args.kernels
    }
    ours = list(tasks)
    if has_cuda_driver() and set(args.kernels) != {"matmul"}:
        tasks["CUDA copy"] = partial(cuda_copy, args.mebibytes)
    records = {}
    outcomes = measure_each(list(tasks.values()), args.jobs, args.timeout)
    for outcome, name in zip(outcomes, tasks, strict=True):
        if isinstance(outcome, Failure):
            print(f"{name}: {outcome.reason}", file=sys.stderr)
        else:
            records[name] = outcome
    copies = [r["bytes"] / r["seconds"] for name, r in records.items() if name.endswith("copy")]
    rows = [row(name, record, max(copies, default=None)) for name, record in records.items()]
    header = ["", "µs", "rate", "of the best copy", "error", "kernels, µs"]
    print(table([header, *rows]), flush=True)
    command.write_json(args.json, records)
    return int(not all(name in records and records[name]["right"] for name in ours))


if __name__ == "__main__":
    sys.exit(main())
