"""Exported models in Chromium: beside onnxruntime-web on WebGPU, and beside TF.js on WebGL 2."""

import gzip
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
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
from benchmarks.workloads import ERROR_LIMITS, WORKLOADS, Array, Feeds, images, relative_error
from texelrt.web.serving import Server

PEERS = ("onnxruntime-web@1.31.1", "@tensorflow/tfjs@4.22.0")
ON_WEBGL = ("webgl-mobilenetv2", "webgl-scatter")
RANGES = {"batch": (1, 8), "length": (1, 128)}  # of a text model's second export
START = """async (runner, options, feeds) => {
  const runners = await import("/runners.js");
  const found = await runners.start(runners[runner], options, each(feeds, decode));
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
        texelrt.export_web(path, site / name, workload.dims, backends=["webgpu"])
        runners = {"texelrt": [name, "webgpu"], "onnxruntime": [name, workload.dims]}
        if workload.length:
            texelrt.export_web(path, site / f"{name}-ranges", RANGES, backends=["webgpu"])
            runners["texelrt with ranges"] = [f"{name}-ranges", "webgpu"]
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


def first_result(browser: Browser, runner: str, case: Case, site: Path, want: Array) -> Record:
    before = browser.cpu_seconds()
    found = browser.call(START, runner.split()[0], case.runners[runner], encoded(case.feeds))
    busy = browser.cpu_seconds() - before
    paths = [path for file in set(found["files"]) if (path := site / file[1:]).is_file()]
    weights = [path for path in paths if path.suffix in (".bin", ".onnx")]
    return {
        "code_bytes": sum(len(gzip.compress(p.read_bytes())) for p in {*paths} - {*weights}),
        "weight_bytes": sum(path.stat().st_size for path in weights),
        "first_ms": found["time"],
        "first_cpu_ms": 1e3 * busy,
        "error": relative_error(decoded(found["output"]), want),
    }


def warm(browsers: dict[str, Browser], runs: int) -> dict[str, Record]:
    """The runners take turns, so that a change in the machine's load falls on all alike."""
    times: dict[str, list[float]] = {runner: [] for runner in browsers}
    busy = dict.fromkeys(browsers, 0.0)
    for _ in range(runs):
        for runner, browser in browsers.items():
            before = browser.cpu_seconds()
            times[runner].append(browser.call("() => again()"))
            busy[runner] += browser.cpu_seconds() - before
    return {
        runner: {"warm_ms": statistics.median(times[runner]), "warm_cpu_ms": 1e3 * total / runs}
        for runner, total in busy.items()
    }


def measure(name: str, case: Case, site: Path, url: str, runs: int) -> list[Record]:
    """Each runner gets a new browser, so no cache is warm."""
    want = cpu_session(site / f"{name}.onnx", 1).run(None, case.feeds)[0]
    browsers, firsts = {}, {}
    with ExitStack() as stack:
        for runner in case.runners:
            browsers[runner] = browser = stack.enter_context(Browser())
            browser.visit(f"{url}blank.html")
            browser.wait_until_idle()
            firsts[runner] = first_result(browser, runner, case, site, want)
            browser.wait_until_idle()
        later = warm(browsers, runs)
    return [{"case": name, "runner": runner} | firsts[runner] | later[runner] for runner in firsts]


def row(record: Record) -> list[str]:
    sizes = f"{record['code_bytes'] / 1e3:,.0f}", f"{record['weight_bytes'] / 1e6:.1f}"
    times = (f"{record[f'{key}_ms']:,.0f}" for key in ("first", "warm", "first_cpu", "warm_cpu"))
    return [record["case"], record["runner"], *sizes, *times, f"{record['error']:.1e}"]


def main() -> int:
    parser = command.parser(__doc__)
    usual = ["minilm-1x16", "mobilenetv2-b1", *ON_WEBGL]
    parser.add_argument("--cases", nargs="+", choices=[*WORKLOADS, *ON_WEBGL], default=usual)
    parser.add_argument("--runs", type=int, default=7, help="warm ones, of each runner")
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
            records += measure(name, prepare(name, site, args.models), site, server.url, args.runs)
        server.shutdown()
    header = ["case", "runner", "code, KB gzipped", "weights, MB", "first, ms", "warm, ms"]
    header += ["first, CPU ms", "warm, CPU ms", "error"]
    print(table([header, *map(row, records)]), flush=True)
    command.write_json(args.json, records)
    ours = (record for record in records if record["runner"].startswith("texelrt"))
    return int(any(record["error"] > ERROR_LIMITS["f32"] for record in ours))


if __name__ == "__main__":
    sys.exit(main())
