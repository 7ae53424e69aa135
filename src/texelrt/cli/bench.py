"""`texelrt bench`"""

import statistics
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from texelrt.cli import bench_language as language
from texelrt.cli import options
from texelrt.cli.display import device_line, milliseconds, say, table

Runs = Annotated[
    int | None,
    typer.Option(min=1, help="How many runs to time. Otherwise about two seconds' worth."),
]
Profile = Annotated[bool, typer.Option("--profile", help="Also show each kernel's time.")]
Trace = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Save the kernels' times for Perfetto, as JSON.")
]
_SECONDS, _FEWEST_RUNS = 2.0, 5


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    runs: Runs = None,
    profile: Profile = False,
    trace: Trace = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: language.Precision = None,
    strict: options.Strict = False,
    flag: options.Flag = None,
    depths: language.Depths = None,
    prompt_tokens: language.PromptTokens = 512,
    tokens: language.Tokens = 128,
) -> None:
    """Time a model, from NumPy arrays in to NumPy arrays out, or a .gguf file's tokens."""
    from texelrt.cli.feeds import make_feeds

    if language.is_language_model(model):
        chosen = options.session_options(backend, device, precision, strict, flag)
        sizes = depths or [0], prompt_tokens, tokens, runs or 3
        return language.bench_language(model, *sizes, profile, trace, chosen)
    precision = precision or "f32"
    start = perf_counter()
    with options.open_session(model, backend, device, precision, strict, flag) as session:
        load = perf_counter() - start
        feeds = make_feeds(session.get_inputs(), inputs, dims, shapes)
        (first,) = _times(lambda: session.run(None, feeds), 1)
        _times(lambda: session.run(None, feeds), 1, _SECONDS / 10)  # lets the GPU's clocks rise
        plan = (runs, 0.0) if runs else (_FEWEST_RUNS, _SECONDS)
        times = sorted(_times(lambda: session.run(None, feeds), *plan))
        say(f"{device_line(session.device)}, {precision}")
        stats = session.stats
        rows = [
            (f"median of {len(times)} runs", milliseconds(statistics.median(times))),
            ("fastest", milliseconds(times[0])),
            ("90th percentile", milliseconds(times[(9 * len(times) - 1) // 10])),
            ("load", milliseconds(load)),
            ("first run", milliseconds(first)),
            ("shaders compiled", stats.shaders_compiled),
            ("dispatches", stats.dispatches),
            ("nodes on the host", stats.host_nodes),
            ("device memory", f"{stats.device_bytes / 2**20:,.1f} MiB"),
        ]
        table(("measure", "value"), rows)
        if profile or trace:
            kernels = session.profile(feeds)
            for line in ["", *str(kernels).splitlines()] if profile else []:
                say(line)
            if trace:
                kernels.write_trace(trace)
                say(f"Saved the trace to {trace}; open it at ui.perfetto.dev")


def _times(call: Callable[[], object], runs: int, seconds: float = 0.0) -> list[float]:
    """Calls at least `runs` times, and for at least `seconds`."""
    times: list[float] = []
    end = perf_counter() + seconds
    while len(times) < runs or perf_counter() < end:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return times
