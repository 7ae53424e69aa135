"""The comparison's tables."""

import statistics
from collections.abc import Callable, Sequence

from benchmarks.compare import Result, best_settings
from benchmarks.runners import Runner
from benchmarks.workloads import RECURRENT

Row = dict[str, Result]


def table(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table whose columns line up in a terminal too. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def report(results: Sequence[Result], runners: Sequence[Runner]) -> str:
    rows: dict[tuple[str, str], Row] = {}
    for (runner, workload, precision), result in best_settings(results).items():
        rows.setdefault((precision, workload), {})[runner] = result
    names = [runner.name for runner in runners]
    parts = [
        "Milliseconds (dispatches); ! marks an answer beyond the limit",
        _grid(rows, names, _time),
        "Relative L2 error against onnxruntime's CPU in f32",
        _grid(rows, names, lambda result: "failed" if result.failure else f"{result.error:.1e}"),
    ]
    if len(runners) > 1:
        parts += [f"Time over {names[0]}'s: above 1, {names[0]} is faster", _ratios(rows, runners)]
    return "\n\n".join(parts)


def _time(result: Result) -> str:
    if result.ms is None:
        return "failed"
    dispatches = f" ({result.counters['dispatches']})" if result.counters else ""
    return f"{result.ms:.3f}{'' if result.right else '!'}{dispatches}"


def _grid(rows: dict[tuple[str, str], Row], names: list[str], show: Callable[[Result], str]) -> str:
    lines = [
        [" ".join(label), *(show(row[name]) if name in row else "" for name in names)]
        for label, row in rows.items()
    ]
    return table([["", *names], *lines])


def _ratios(rows: dict[tuple[str, str], Row], runners: Sequence[Runner]) -> str:
    base, *others = runners
    columns = {runner.name: [runner.name] for runner in others}
    if portable := [runner.name for runner in others if runner.portable_peer]:
        columns["best portable peer"] = portable
    lines = [["", *columns]]
    for precision in dict.fromkeys(precision for precision, _ in rows):
        ratios = {
            " ".join(label): [_ratio(row, base.name, names) for names in columns.values()]
            for label, row in rows.items()
            if label[0] == precision
        }
        lines += [[label, *(f"{r:.2f}" if r else "" for r in row)] for label, row in ratios.items()]
        if counted := [row for label, row in ratios.items() if label.split()[1] not in RECURRENT]:
            lines.append([f"{precision} geometric mean", *map(_mean, zip(*counted, strict=True))])
    return table(lines)


def _ratio(row: Row, base: str, names: list[str]) -> float | None:
    """A wrong answer earns the base no ratio. Another runner's time counts even when it misses."""
    times = [ms for name in names if name in row and (ms := row[name].ms)]
    if times and base in row and row[base].right and (base_ms := row[base].ms):
        return min(times) / base_ms
    return None


def _mean(column: Sequence[float | None]) -> str:
    known = [ratio for ratio in column if ratio]
    if not known:
        return ""
    coverage = "" if len(known) == len(column) else f" ({len(known)} of {len(column)})"
    return f"{statistics.geometric_mean(known):.2f}{coverage}"
