"""`texelrt tune`"""

from typing import Annotated

import typer

from texelrt.cli import options
from texelrt.cli.display import device_line, milliseconds, say, table

Tries = Annotated[int, typer.Option(min=1, help="How many schedules to time for each kernel.")]


def tune(
    model: options.Model,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    tries: Tries = 12,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = "f32",
    strict: options.Strict = False,
    flag: options.Flag = None,
) -> None:
    """Time other schedules on this device, and keep the fastest in the cache."""
    from texelrt.cli.feeds import make_feeds

    with options.open_session(model, backend, device, precision, strict, flag) as session:
        say(f"{device_line(session.device)}, {precision}")
        result = session.tune(make_feeds(session.get_inputs(), inputs, dims, shapes), tries)
    rows = [
        ("device time by default", milliseconds(result.default_seconds)),
        ("device time when tuned", milliseconds(result.tuned_seconds)),
        ("kernels changed", result.kernels_changed),
    ]
    table(("measure", "value"), rows)
