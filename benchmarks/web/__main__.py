"""Exported models in Chromium: beside onnxruntime-web on WebGPU, and beside TF.js on WebGL 2."""

import gzip
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import texelrt
from benchmarks import command
from benchmarks.browser import Browser, decoded, encoded
from benchmarks.build import ensure_built
from benchmarks.report import table
from benchmarks.runners.onnxruntime import cpu_session
from benchmarks.web import cases
from benchmarks.workloads import ERROR_LIMITS, WORKLOADS, Feeds, images, relative_error
from texelrt.web.serving import Server

PEERS = ("onnxruntime-web@1.31.1", "@tensorflow/tfjs@4.22.0")
ON_WEBGL = ("webgl-mobilenetv2", "webgl-scatter")
RANGES = {"batch": (1, 8), "length": (1, 128)}  # of a text model. The peer gets fixed sizes.
MEASURE = """async (runner, options, feeds, seconds) => {
  const runners = await import("/runners.js");
  const found = await runners.measure(runners[runner], options, each(feeds, decode), seconds);
  return { ...found, output: encode(found.output) };
}"""
Record = dict[str, Any]


class Case(NamedTuple):
    feeds: Feeds
    runners: dict[str, list[Any]]  # each one's options


def prepare(name: str, site: Path, models: Path) -> Case:
    path = site / f"{name}.onnx"
    if name in WORKLOADS:
        workload = WORKLOADS[name]
        ensure_built([workload], models)
        shutil.copy(workload.model_path(models), path)
        texelrt.export_web(
            path, site / name, RANGES if workload.length else workload.dims, backends=["webgpu"]
        )
        runners = {"texelrt": [name, "webgpu"], "onnxruntime": [name, workload.dims]}
        return Case(workload.feeds(), runners)
    layers = None
    if name == "webgl-scatter":
        model, feeds = cases.scatter()
    else:
        feeds = {"image": images(np.random.default_rng(1), 1).transpose(0, 2, 3, 1).copy()}
        model, weights = cases.mobilenet(layers := cases.mobilenet_layers(), feeds)
        (site / f"{name}.bin").write_bytes(weights)
    path.write_bytes(model.SerializeToString())
    texelrt.export_web(path, site / name, backends=["webgl"])
    return Case(feeds, {"texelrt": [name, "webgl"], "tfjs": [name, layers]})


def measure(name: str, case: Case, site: Path, url: str, seconds: float) -> Iterator[Record]:
    """Each runner gets a new browser, so no cache is warm."""
    want = cpu_session(site / f"{name}.onnx", 1).run(None, case.feeds)[0]
    for runner, options in case.runners.items():
        with Browser() as browser:
            browser.visit(f"{url}blank.html")
            found = browser.call(MEASURE, runner, options, encoded(case.feeds), seconds)
        paths = [path for file in set(found["files"]) if (path := site / file[1:]).is_file()]
        weights = [path for path in paths if path.suffix in (".bin", ".onnx")]
        yield {
            "case": name,
            "runner": runner,
            "code_bytes": sum(len(gzip.compress(p.read_bytes())) for p in {*paths} - {*weights}),
            "weight_bytes": sum(path.stat().st_size for path in weights),
            "first_ms": found["first"],
            "warm_ms": statistics.median(found["times"]),
            "error": relative_error(decoded(found["output"]), want),
        }


def row(record: Record) -> list[str]:
    sizes = f"{record['code_bytes'] / 1e3:,.0f}", f"{record['weight_bytes'] / 1e6:.1f}"
    times = f"{record['first_ms']:,.0f}", f"{record['warm_ms']:,.1f}"
    return [record["case"], record["runner"], *sizes, *times, f"{record['error']:.1e}"]


def main() -> int:
    parser = command.parser(__doc__)
    usual = ["minilm-1x16", "mobilenetv2-b1", *ON_WEBGL]
    parser.add_argument("--cases", nargs="+", choices=[*WORKLOADS, *ON_WEBGL], default=usual)
    parser.add_argument("--seconds", type=float, default=3, help="of warm runs, and at least five")
    args, records = parser.parse_args(), []
    peers = args.models / "web-peers"
    install = ["npm", "install", "--silent", "--no-audit", "--ignore-scripts", "--prefix", peers]
    subprocess.run([*install, *PEERS], check=True)
    with tempfile.TemporaryDirectory() as folder, Server(site := Path(folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (site / "node_modules").symlink_to(peers.resolve() / "node_modules")
        (site / "blank.html").write_text("<!doctype html><title>benchmark</title>")
        shutil.copy(Path(__file__).with_name("runners.js"), site)
        for name in args.cases:
            records += measure(
                name, prepare(name, site, args.models), site, server.url, args.seconds
            )
        server.shutdown()
    header = ["case", "runner", "code, KB gzipped", "weights, MB", "first, ms", "warm, ms", "error"]
    print(table([header, *map(row, records)]), flush=True)
    command.write_json(args.json, records)
    ours = (record for record in records if record["runner"] == "texelrt")
    return int(any(record["error"] > ERROR_LIMITS["f32"] for record in ours))


if __name__ == "__main__":
    sys.exit(main())
