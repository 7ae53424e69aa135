"""Time texelrt beside its peers, warm, NumPy in to NumPy out, with every output checked."""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import command
from benchmarks.build import ensure_built
from benchmarks.compare import Result, compare, read_results
from benchmarks.report import report
from benchmarks.runners import RUNNERS, Runner, variant
from benchmarks.workloads import DTYPES, WORKLOADS

DEFAULT_RUNNERS = ["texelrt", "peers"]


def arguments() -> argparse.Namespace:
    parser = command.parser(__doc__)
    add = parser.add_argument
    add(
        "--runners",
        nargs="+",
        choices=[*RUNNERS, "peers"],
        default=DEFAULT_RUNNERS,
        help="ratios are to the first; 'peers' is every peer that is installed",
    )
    add(
        "--variant",
        action="append",
        type=variant,
        default=[],
        metavar="NAME:KEY=VALUE,...",
        help="a further texelrt runner, with these keywords for its session",
    )
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--precisions", nargs="+", choices=DTYPES, default=list(DTYPES))
    add("--seconds", type=float, default=0.3, help="how long each cell is timed")
    add("--jobs", type=int, default=command.JOBS, help="models on the GPU at once")
    add("--profile", type=Path, metavar="FILE", help="write the time of texelrt's kernels here")
    add(
        "--beside",
        type=Path,
        metavar="FILE",
        help="also show the peers' results that an earlier run saved with --json",
    )
    # torch.compile takes minutes over the larger networks.
    parser.set_defaults(timeout=400)
    return parser.parse_args()


def installed_peers() -> list[Runner]:
    peers = []
    for runner in RUNNERS.values():
        if runner.ours:
            continue
        if runner.installed():
            peers.append(runner)
        else:
            print(f"Leaving out {runner.name}, which is not available here", file=sys.stderr)
    return peers


def saved_peers(args: argparse.Namespace, measured: list[Runner]) -> list[Result]:
    peers = [name for name, r in RUNNERS.items() if not r.ours and r not in measured]
    return [
        result
        for result in read_results(args.beside)
        if result.runner in peers
        and result.workload in args.workloads
        and result.precision in args.precisions
    ]


def progress(result: Result) -> str:
    outcome = result.failure or f"{result.ms:.3f} ms, error {result.error:.1e}"
    setting = "".join(f" {key}={value}" for key, value in result.setting.items())
    return f"{result.runner}{setting} {result.precision} {result.workload}: {outcome}"


def main() -> int:
    args = arguments()
    named = [installed_peers() if name == "peers" else [RUNNERS[name]] for name in args.runners]
    runners = list({r.name: r for group in (*named, args.variant) for r in group}.values())
    workloads = [WORKLOADS[name] for name in args.workloads]
    earlier = saved_peers(args, runners) if args.beside else []
    ensure_built(workloads, args.models)
    results = []
    for result in compare(
        runners,
        workloads,
        args.precisions,
        args.models,
        args.seconds,
        args.jobs,
        args.timeout,
        bool(args.profile),
    ):
        print(progress(result), file=sys.stderr)
        results.append(result)
    shown = [*runners, *{r.runner: RUNNERS[r.runner] for r in earlier}.values()]
    print(report(results + earlier, shown), flush=True)
    if args.profile:
        args.profile.write_text(
            "\n\n".join(f"{progress(r)}\n{r.profile}" for r in results if r.profile) + "\n"
        )
    command.write_json(args.json, [asdict(result) for result in results])
    ours = {runner.name for runner in runners if runner.ours}
    misses = [result for result in results if result.runner in ours and not result.right]
    if misses:
        print(f"\ntexelrt failed or missed its error limit in {len(misses)} cells")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
