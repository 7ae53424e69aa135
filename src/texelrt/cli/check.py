"""`texelrt check`"""

import typer

from texelrt.cli import options
from texelrt.cli.display import say


def check(
    model: options.Model,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = "f32",
    strict: options.Strict = False,
    flag: options.Flag = None,
) -> None:
    """Compare each kernel with a reference, and name the nodes that go wrong."""
    from texelrt.cli.feeds import make_feeds

    with options.open_session(model, backend, device, precision, strict, flag) as session:
        report = session.check(make_feeds(session.get_inputs(), inputs, dims, shapes))
    for line in str(report).splitlines():
        say(line)
    if not report.ok:
        raise typer.Exit(1)
