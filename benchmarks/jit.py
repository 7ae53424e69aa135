"""Plain array code under texelrt.jit, beside the ONNX export of the same code in PyTorch.

The code is a transformer block, and a chain of 60 elementwise ops that also runs without jit.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import texelrt
import texelrt.numpy as xp
from benchmarks import command
from benchmarks.report import table
from benchmarks.workloads import ERROR_LIMITS, relative_error

WIDTH, HEADS = 384, 12
MATRICES = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}  # in widths
ROUNDS = 5


def block(xp: Any, weights: dict[str, Any], x: Any) -> Any:
    """It uses only what NumPy, PyTorch and texelrt all spell alike."""
    batch, length, _ = x.shape

    def norm(x: Any) -> Any:
        x = x - x.mean(-1)[..., None]
        return x / xp.sqrt((x * x).mean(-1)[..., None] + 1e-5)

    qkv = (norm(x) @ weights["qkv"]).reshape(batch, length, 3, HEADS, WIDTH // HEADS)
    q, k, v = (qkv[:, :, at].swapaxes(1, 2) for at in range(3))
    scores = q @ k.mT * (WIDTH // HEADS) ** -0.5
    shares = torch.softmax(scores, -1) if xp is torch else texelrt.functional.softmax(scores)
    x = x + (shares @ v).swapaxes(1, 2).reshape(batch, length, WIDTH) @ weights["out"]
    hidden = norm(x) @ weights["up"]
    return x + (hidden / (1 + xp.exp(-hidden))) @ weights["down"]


def chain(xp: Any, weights: dict[str, Any], x: Any) -> Any:
    for _ in range(20):
        x = xp.abs(x * 0.75) - 0.5
    return x


class Module(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], weights: dict[str, Any]) -> None:
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterDict({k: torch.from_numpy(x) for k, x in weights.items()})

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(torch, self.weights, x)


def median_ms(calls: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """The calls take turns, so that a change of the device's clocks touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            end = time.perf_counter() + seconds / ROUNDS
            while (start := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def compare(
    function: Callable[..., Any], shape: tuple[int, int], seconds: float, **options: Any
) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    weights = {
        name: random.standard_normal((rows * WIDTH, columns * WIDTH), np.float32)
        * (rows * WIDTH) ** -0.5
        for name, (rows, columns) in MATRICES.items()
    }
    x = random.standard_normal((*shape, WIDTH), np.float32)
    module = Module(function, weights).eval().requires_grad_(False)
    expected = module(torch.from_numpy(x)).numpy()
    sizes = [{0: "batch", 1: "length"}]
    session = texelrt.from_torch(module, torch.ones(2, 8, WIDTH), sizes, **options).session
    jitted = texelrt.jit(partial(function, xp, weights), **options)

    def op_by_op() -> Any:
        with texelrt.functional.using(**options):
            return function(xp, weights, texelrt.Tensor(x)).numpy()

    feeds = {session.get_inputs()[0].name: x}
    calls = {"ONNX": lambda: session.run(None, feeds)[0], "jit": partial(jitted.numpy, x)}
    calls |= {"op by op": op_by_op} if function is chain else {}
    errors = {name: relative_error(call(), expected) for name, call in calls.items()}
    dispatches = {"ONNX": session.stats.dispatches, "jit": jitted.stats.dispatches}
    case = f"{function.__name__}, {shape[0]}x{shape[1]}"
    return [
        {"case": case, "way": way, "ms": ms, "dispatches": dispatches.get(way, "")}
        | {"error": errors[way]}
        for way, ms in median_ms(calls, seconds).items()
    ]


def main() -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--precision", choices=ERROR_LIMITS, default="f16")
    parser.add_argument("--seconds", type=float, default=1, help="for each figure")
    args = parser.parse_args()
    options = {"backend": args.backend, "precision": args.precision, "strict": True}
    cases = (block, (1, 16)), (block, (8, 128)), (chain, (1, 16))
    records = [record for case in cases for record in compare(*case, args.seconds, **options)]
    cells = [[f"{x:.3g}" if isinstance(x, float) else str(x) for x in r.values()] for r in records]
    print(table([list(records[0]), *cells]))
    command.write_json(args.json, records)
    if wrong := sum(record["error"] > ERROR_LIMITS[args.precision] for record in records):
        print(f"\ntexelrt missed its error limit in {wrong} rows")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
