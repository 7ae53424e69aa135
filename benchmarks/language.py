"""Prompts and decoding on seeded GGUF files, beside llama.cpp's llama-bench on the same files.

Our times include choosing each token, and llama-bench's do not. It gets the best of its runs, since
its first can be slow. The tokens that the timed runs chose are checked against NumPy.
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import command, gguf_files
from benchmarks.gguf_files import KINDS, SHAPES
from benchmarks.isolation import Failure, measure_each
from benchmarks.report import table

# How far a chosen token's logit may be below the best, in standard deviations of the logits.
SHORTFALL_LIMIT = 0.05
FIRST_PROMPT = 16
FIRST_TOKEN = f"""
import sys, texelrt
model = texelrt.LanguageModel(sys.argv[1], backend=sys.argv[2], strict=True)
print(next(model.generate(range({FIRST_PROMPT}))), flush=True)
model.close()
"""
Record = dict[str, Any]


def arguments() -> argparse.Namespace:
    parser = command.parser(__doc__)
    add = parser.add_argument
    add("--llama-bench", type=Path, metavar="PATH", help="without it, only texelrt is timed")
    add("--shapes", nargs="+", choices=SHAPES, default=["135M", "1B", "8B"])
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    add("--files", nargs="+", metavar="8B-Q4_0", help="these, and not each shape in each kind")
    add("--depths", nargs="*", type=int, default=[0, 4096])
    add("--prompt", type=int, default=512, help="tokens; 0 leaves prompts out")
    add("--tokens", type=int, default=128, help="0 leaves decoding out")
    add("--runs", type=int, default=3, help="ours is their median, and the peer's their best")
    add("--check-up-to", type=int, default=1024, help="tokens; the reference is slow for more")
    add("--first-token", action="store_true", help="also time new processes, with warm caches")
    add("--profile", action="store_true", help="also show our kernels' times for each row")
    add("--backend", default="vulkan")
    add("--jobs", type=int, default=12, help="models on the GPU at once")
    parser.set_defaults(timeout=300)
    return parser.parse_args()


def rows_of(args: argparse.Namespace) -> dict[tuple[str, int], tuple[int, int]]:
    """For each test and depth: how many tokens it reads, and how many it chooses."""
    tests = {"prompt": (args.prompt, 1), "decoding": (1, args.tokens)}
    return {(test, d): sizes for d in args.depths for test, sizes in tests.items() if all(sizes)}


def on_texelrt(path: Path, args: argparse.Namespace) -> Iterator[dict[Any, Record] | None]:
    from texelrt.language import sources, speed
    from texelrt.language.decoder import Decoder

    context = max(args.depths) + max(args.prompt, args.tokens)
    decoder = Decoder(sources.read(path), context, backend=args.backend, strict=True)
    for (_, depth), sizes in rows_of(args).items():
        speed.measure(decoder, depth, *sizes, 0)
    yield None
    records = {}
    for (test, depth), sizes in rows_of(args).items():
        before = decoder.step.stats
        record = vars(speed.measure(decoder, depth, *sizes, args.runs))
        after = decoder.step.stats
        record |= {"dispatches": after.dispatches, "device_bytes": after.device_bytes}
        record["recordings"] = after.recordings - before.recordings
        if args.profile:
            record["profile"] = str(decoder.profile(depth, sizes[0]))
        records[test, depth] = record
    yield records
    decoder.close()


def shortfall(name: str, record: Record, most: int) -> float | None:
    (shape, kind), ids, count = name.split("-"), record["ids"], record["chosen"]
    return None if len(ids) > most else gguf_files.shortfall(SHAPES[shape], kind, ids, count)


def llama_command(path: Path, args: argparse.Namespace, **options: Any) -> list[str]:
    options = {"m": path, "ngl": 99, "fa": 1, "o": "jsonl", **options}
    return [str(args.llama_bench), *(x for k, v in options.items() for x in (f"-{k}", str(v)))]


def on_llama(path: Path, args: argparse.Namespace) -> dict[tuple[str, int], float]:
    depths = ",".join(map(str, args.depths))
    line = llama_command(path, args, p=args.prompt, n=args.tokens, d=depths, r=args.runs)
    done = subprocess.run(line, capture_output=True, text=True, timeout=args.timeout)
    if done.returncode:
        print(f"llama-bench failed on {path.name}: {done.stderr[-500:]}", file=sys.stderr)
    speeds = {}
    for result in map(json.loads, done.stdout.splitlines()):
        if not result["gpu_info"]:
            print("llama-bench found no GPU, and ran on the CPU", file=sys.stderr)
        test = "prompt" if result["n_prompt"] else "decoding"
        speeds[test, result["n_depth"]] = max(result["samples_ts"])
    return speeds


def first_token(line: list[str]) -> Record:
    """Up to the first line that a new process prints. Mapped files do not count as its memory."""
    start, peak = time.perf_counter(), 0
    with (
        subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child,
        ThreadPoolExecutor(1) as pool,
    ):
        answer = pool.submit(lambda: (child.stdout.readline(), time.perf_counter()))
        while not answer.done():
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{child.pid}/status").read_text()
                peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.005)
        text, end = answer.result()
    return {"seconds": end - start if text else float("nan"), "MiB": peak / 1024}


def starts(paths: dict[str, Path], args: argparse.Namespace) -> list[Record]:
    records = []
    for name, path in paths.items():
        lines = {"texelrt": [sys.executable, "-c", FIRST_TOKEN, str(path), args.backend]}
        if args.llama_bench:
            line = llama_command(path, args, p=FIRST_PROMPT, n=0, r=1)
            lines["llama.cpp"] = [*line, "--no-warmup"]
        for runner, line in lines.items():
            first_token(line)  # fills the caches
            records.append({"file": name, "runner": runner} | first_token(line))
    cells = ([r["file"], r["runner"], f"{r['seconds']:.2f}", f"{r['MiB']:.0f}"] for r in records)
    print(table([["file", "runner", "first token, s", "host MiB"], *cells]))
    return records


def speeds(paths: dict[str, Path], args: argparse.Namespace) -> list[Record]:
    tasks = [partial(on_texelrt, path, args) for path in paths.values()]
    outcomes = list(measure_each(tasks, args.jobs, args.timeout, exit_normally=True))
    records = []
    for (name, path), ours in zip(paths.items(), outcomes, strict=True):
        if isinstance(ours, Failure):
            print(f"texelrt failed on {name}: {ours.reason}", file=sys.stderr)
            continue
        theirs = on_llama(path, args) if args.llama_bench else {}
        for (test, depth), record in ours.items():
            peer = theirs.get((test, depth))
            records.append({"file": name, "test": test, "depth": depth, "peer": peer, **record})
            print(name, test, depth, f"{record['tokens_a_second']:.1f}", peer, file=sys.stderr)
    with ThreadPoolExecutor() as pool:
        errors = list(pool.map(lambda r: shortfall(r["file"], r, args.check_up_to), records))
    for record, error in zip(records, errors, strict=True):
        del record["ids"], record["chosen"]
        record["shortfall"] = error
        record["ratio"] = record["peer"] and record["tokens_a_second"] / record["peer"]
    return records


def report(records: list[Record]) -> None:
    for r in (record for record in records if "profile" in record):
        print(f"{r['file']}, {r['test']} at {r['depth']}\n{r['profile']}\n")
    forms = {"file": "", "test": "", "depth": "", "tokens_a_second": ",.1f", "peer": ",.1f"}
    forms |= {"ratio": ".2f", "dispatches": "", "recordings": "", "shortfall": ".3f"}
    cells = [["" if r[k] is None else format(r[k], f) for k, f in forms.items()] for r in records]
    names = {"tokens_a_second": "texelrt, tokens/s", "peer": "llama.cpp"}
    print(table([[names.get(key, key) for key in forms], *cells]))
    for test in ("prompt", "decoding"):
        if ratios := [r["ratio"] for r in records if r["test"] == test and r["ratio"]]:
            mean, lost = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
            print(f"{test}: {mean:.2f} times llama.cpp's speed; {lost} of {len(ratios)} rows lost")


def main() -> int:
    args = arguments()
    names = args.files or [f"{shape}-{kind}" for shape in args.shapes for kind in args.kinds]
    paths = {name: args.models / f"llama-{name}.gguf" for name in names}
    args.models.mkdir(parents=True, exist_ok=True)

    def write(name: str) -> None:
        shape, kind = name.split("-")
        gguf_files.write(paths[name], SHAPES[shape], kind)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [name for name in names if not paths[name].exists()]))
    records = speeds(paths, args) if rows_of(args) else []
    report(records)
    sys.stdout.flush()
    started = starts(paths, args) if args.first_token else []
    command.write_json(args.json, {"speeds": records, "starts": started})
    right = sum((record["shortfall"] or 0) <= SHORTFALL_LIMIT for record in records)
    if wrong := len(paths) * len(rows_of(args)) - right:
        print(f"\ntexelrt failed or chose wrong tokens in {wrong} rows")
    return int(bool(wrong) or any(np.isnan(record["seconds"]) for record in started))


if __name__ == "__main__":
    sys.exit(main())
