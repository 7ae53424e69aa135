"""`texelrt bench`"""

import statistics
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from texelrt.cli import bench_language as language
from texelrt.cli import options
from texelrt.cli.display import device_line, milliseconds, say, show_profile, table
from texelrt.cli.timing import timed
from texelrt.errors import OptionError

Model = Annotated[
    str | None,
    typer.Argument(help="An ONNX or .gguf file, or hf://owner/repo/path. Else a built-in set."),
]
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
    model: Model = None,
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
    """Time a model or a .gguf file's tokens. With no model, describe and time the device."""
    from texelrt.cli.feeds import make_feeds

    if model is None:
        from texelrt.cli.bench_device import bench_device

        if inputs or dims or shapes or profile or trace or depths:
            raise OptionError(
                "--input, --dim, --shape, --profile, --trace and --depth need a model"
            )
        chosen = options.session_options(backend, device, precision, strict, flag)
        return bench_device(chosen, runs)
    if language.is_language_model(model):
        if inputs or dims or shapes:
            raise OptionError("--input, --dim and --shape are for an ONNX model")
        chosen = options.session_options(backend, device, precision, strict, flag)
        sizes = depths or [0], prompt_tokens, tokens, runs or 3
        return language.bench_language(model, *sizes, profile, trace, chosen)
    if depths:
        raise OptionError("--depth is for a .gguf file or a folder of safetensors")
    precision = precision or "f32"
    start = perf_counter()
    with options.open_session(model, backend, device, precision, strict, flag) as session:
        load = perf_counter() - start
        feeds = make_feeds(session.get_inputs(), inputs, dims, shapes)
        (first,) = timed(lambda: session.run(None, feeds), 1)
        timed(lambda: session.run(None, feeds), 1, _SECONDS / 10)  # lets the GPU's clocks rise
        plan = (runs, 0.0) if runs else (_FEWEST_RUNS, _SECONDS)
        times = sorted(timed(lambda: session.run(None, feeds), *plan))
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
            show_profile(session.profile(feeds), profile, trace)
