"""What AMD's and Intel's compilers make of our kernels. It needs no GPU, and times no kernel."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks import command, listings, mesa
from benchmarks.build import CORES, ensure_built
from benchmarks.kernels import attention_case, make_case
from benchmarks.report import table
from benchmarks.workloads import DTYPES, LIGHT, WORKLOADS, Feeds

MOST_SECONDS, LEAST_WAVES, LEAST_SUMS = 2.0, 3, 16
LARGE = 10**9  # operations in a large product
Record = dict[str, Any]
Model = tuple[Path | bytes, Feeds]


def _attention(size: int, queries: int, causal: bool, _: Path, precision: str) -> Model:
    case = attention_case(precision, size, 1024, queries, causal)
    return case.model(), case.inputs


def _product(_: Path, precision: str) -> Model:
    case = make_case("matmul", precision, 2048, 0)
    return case.model(), case.inputs


def _normed_products(kinds: dict[str, str]) -> tuple[list[Any], dict[str, Any]]:
    """The nodes and constants of a norm of x, and of its product with each of some matrices."""
    from texelrt.ops.blocks import KINDS

    nodes = [helper.make_node("RMSNormalization", ["x", "scale"], ["h"])]
    constants: dict[str, Any] = {"scale": np.arange(2048, dtype=np.float32)}
    for name, kind in kinds.items():
        rows = np.zeros((2048, 2048 // KINDS[kind].weights * sum(KINDS[kind].fields)), np.uint8)
        rows[0] = len(constants)  # a constant of one value would not be loaded
        constants[f"{name}s"], decode = rows, {"domain": "texelrt", "kind": kind}
        nodes.append(helper.make_node("DequantizeBlocks", [f"{name}s"], [f"{name}w"], **decode))
        nodes.append(helper.make_node("Transpose", [f"{name}w"], [f"{name}t"]))
        nodes.append(helper.make_node("MatMul", ["h", f"{name}t"], [name]))
    return nodes, constants


def _of_tokens(count: int, nodes: list[Any], constants: dict[str, Any], *outputs: str) -> Model:
    x = np.ones((1, count, 2048), np.float32)
    graph = helper.make_graph(
        nodes,
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    imports = [helper.make_opsetid("", 23), helper.make_opsetid("texelrt", 1)]
    return helper.make_model(graph, opset_imports=imports).SerializeToString(), {"x": x}


def _quantized(kind: str, count: int, _: Path, precision: str) -> Model:
    """A language model's gated projection, of `count` tokens."""
    nodes, constants = _normed_products({"gate": kind, "up": kind})
    nodes.append(helper.make_node("Mul", ["gate", "up"], ["y"]))
    return _of_tokens(count, nodes, constants, "y")


def _projections(kind: str, _: Path, precision: str) -> Model:
    """One token's queries, keys and values, which share a dispatch."""
    nodes, constants = _normed_products({"q": kind, "k": kind, "v": "Q6_K"})
    angles = np.arange(32, dtype=np.float32).reshape(1, 1, 32)
    constants |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    for x in "qk":
        nodes.append(helper.make_node("RotaryEmbedding", [x, "cos", "sin"], [2 * x], num_heads=32))
    return _of_tokens(1, nodes, constants, "qq", "kk", "v")


def _workload(name: str, folder: Path, precision: str) -> Model:
    return WORKLOADS[name].model_path(folder, precision), WORKLOADS[name].feeds(precision)


CASES: dict[str, Callable[[Path, str], Model]] = {
    **{name: partial(_workload, name) for name in LIGHT},
    **{
        f"{form}-{size}": partial(_attention, size, queries, causal)
        for form, queries, causal in [("attention", 1024, 0), ("causal", 1024, 1), ("query", 1, 0)]
        for size in (64, 128, 256)
    },
    **{
        f"{kind}-{count}": partial(_quantized, kind, count)
        for kind in ("Q4_0", "Q8_0", "Q4_K", "Q6_K")
        for count in (1, 8, 512)
    },
    **{f"projections-{kind}": partial(_projections, kind) for kind in ("Q4_0", "Q4_K")},
    "product": _product,
}


class _Planned(Exception):
    """Ends a run before it uploads anything."""


def compile_case(name: str, precision: str, folder: Path) -> Iterator[Record]:
    """A record for each distinct kernel of the plan."""
    from texelrt import InferenceSession
    from texelrt.backends.vulkan.statistics import spills, statistics
    from texelrt.sizes.size import hint

    model, feeds = CASES[name](folder, precision)
    settings = {"backend": "vulkan", "precision": precision, "cache_dir": "", "self_check": False}
    with InferenceSession(model, strict=True, **settings) as session:
        engine: Any = session._context.engine
        store, seconds, steps = engine._shaders, {}, {}
        compile = store._compile

        def timed(shader: Any) -> Any:
            start = time.thread_time()
            pipeline = compile(shader)
            seconds[shader.key] = time.thread_time() - start
            return pipeline

        def load(_: Any, plan: Any) -> None:
            steps.update((step.dispatch.shader.key, step) for step in plan.steps)
            store.prepare(step.dispatch.shader for step in plan.steps)
            raise _Planned

        store._compile = timed
        with suppress(_Planned), patch("texelrt.runtime.context.Loaded", load):
            session.run(None, feeds)
        for key, spent in seconds.items():
            record = {"case": f"{name} {precision}", "key": key, "seconds": spent}
            if key in steps:  # the others spilled, and gave way to these
                shader, pipeline = steps[key].dispatch.shader, store.compiled[key]
                figures = statistics(engine._gpu, pipeline.handle)
                record |= {"spills": spills(figures), "figures": figures}
                if steps[key].kernel.core and hint(steps[key].flops) >= LARGE:
                    record |= _sums(key, shader.workgroup)
                if name == "product" and steps[key].kernel.core:
                    record["loop"] = listings.inner_loop(listings.assembly(engine._gpu, shader))
            yield record


def _sums(key: str, invocations: int) -> Record:
    found = re.search(r"_(\d+)x(\d+)x\d+_by\d+x\d+x(\d+)", key)
    return {"sums": int(np.prod(list(map(int, found.groups())))) // invocations} if found else {}


def faults(record: Record) -> list[str]:
    waves = _waves(record)
    tests = {
        f"spills {record.get('spills')}": record.get("spills", 0) > 0,
        f"compiles for {record['seconds']:.1f} s": record["seconds"] > MOST_SECONDS,
        f"gets {waves} waves": waves is not None and waves < LEAST_WAVES,
        f"keeps {record.get('sums')} sums": record.get("sums", LEAST_SUMS) < LEAST_SUMS,
    }
    return [text for text, failed in tests.items() if failed]


def _waves(record: Record) -> int | None:
    waves: int | None = record.get("figures", {}).get("Subgroups per SIMD")
    return waves


def compile_for(gpu: str, cases: list[str], precisions: list[str], folder: Path) -> list[Record]:
    """The stand-in for the kernel must be there when a process starts."""
    words = [sys.executable, "-m", __spec__.name, "--inside", "--models", str(folder)]
    words += ["--cases", *cases, "--precisions", *precisions]
    settings = mesa.environment(gpu, folder / "mesa")
    done = subprocess.run(words, env=settings, stdout=subprocess.PIPE, check=True)
    return list(json.loads(done.stdout))


def summary(gpu: str, records: list[Record]) -> list[str]:
    kept = [record for record in records if "spills" in record]
    loops = {r["case"][-3:]: r["loop"] for r in kept if "loop" in r}
    return [
        gpu,
        str(len(kept)),
        str(sum(record["spills"] > 0 for record in kept)),
        str(len(records) - len(kept)),
        f"{max(record['seconds'] for record in records):.2f}",
        str(min(filter(None, map(_waves, kept)), default="")),
        str(min((record["sums"] for record in kept if "sums" in record), default="")),
        ", ".join(map(" ".join, loops.items())),
    ]


def main() -> int:
    parser = command.parser(__doc__)
    add, gpus = parser.add_argument, [*mesa.INTEL, *mesa.AMD]
    add("--gpus", nargs="+", choices=gpus, default=gpus)
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--precisions", nargs="+", choices=DTYPES, default=list(DTYPES))
    add("--inside", action="store_true", help="use the driver that this process sees")
    args = parser.parse_args()
    if args.inside:
        pairs = [(case, precision) for case in args.cases for precision in args.precisions]
        print(json.dumps([record for pair in pairs for record in compile_case(*pair, args.models)]))
        return 0
    ensure_built([WORKLOADS[case] for case in args.cases if case in WORKLOADS], args.models)
    mesa.environment(args.gpus[0], args.models / "mesa")
    job = partial(compile_for, cases=args.cases, precisions=args.precisions, folder=args.models)
    with ThreadPoolExecutor(max(1, CORES // 2)) as pool:
        results = dict(zip(args.gpus, pool.map(job, args.gpus), strict=True))
    found = [
        f"{gpu}, {record['case']}: {record['key']} {' and '.join(faults(record))}"
        for gpu, records in results.items()
        for record in records
        if faults(record)
    ]
    header = ["", "kernels", "that spill", "replaced", "longest compile, s", "fewest waves"]
    header += ["fewest sums", "instructions for each multiply-add"]
    print(*found, table([header, *(summary(*item) for item in results.items())]), sep="\n")
    command.write_json(args.json, results)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
