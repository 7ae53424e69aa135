"""`texelrt run`"""

from pathlib import Path
from typing import Annotated

import typer

from texelrt.cli import options
from texelrt.cli.display import device_line, say

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Save to a .npz, .npy, .json or .pb."),
]


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    output: Output = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = "f32",
    strict: options.Strict = False,
    flag: options.Flag = None,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    from texelrt.cli import results
    from texelrt.cli.feeds import make_feeds

    if output:
        results.check_destination(output)
    with options.open_session(model, backend, device, precision, strict, flag) as session:
        values = session.run(None, make_feeds(session.get_inputs(), inputs, dims, shapes))
        names = [port.name for port in session.get_outputs()]
        say(device_line(session.device))
    arrays = results.named_arrays(zip(names, values, strict=True))
    results.summarise(arrays)
    if output:
        results.save(arrays, output)
        say(f"Saved to {output}")
