"""`texelrt inspect`"""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from texelrt.cli import options
from texelrt.cli.display import device_line, say, table
from texelrt.errors import OptionError

Shaders = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Write each shader's source here, and Vulkan's SPIR-V."),
]


def inspect(
    model: options.Model,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    shaders: Shaders = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = "f32",
    strict: options.Strict = False,
    flag: options.Flag = None,
) -> None:
    """Show a model's inputs and outputs, its kernels, what runs on the host, and its memory."""
    from texelrt.cli.feeds import make_feeds

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "these ops run on the host")  # the table says more
        with options.open_session(model, backend, device, precision, strict, flag) as session:
            say(f"{device_line(session.device)}, {precision}")
            _ports("input", session.get_inputs())
            _ports("output", session.get_outputs())
            found = session._inspect(make_feeds(session.get_inputs(), inputs, dims, shapes))
            total = session.stats.device_bytes
    kernels = [(s.dispatch.shader.key, shape, ", ".join(s.nodes)) for s, shape in found.steps]
    _section(("kernel", "result", "nodes"), kernels, "There are no kernels.")
    _section(("on the host", "why"), list(found.hosted.items()), "Nothing runs on the host.")
    sizes = {"weights": found.weight_bytes, "the rest": total - found.weight_bytes, "in all": total}
    _section(("device memory", "bytes"), [(what, f"{size:,}") for what, size in sizes.items()])
    if shaders:
        _write(shaders, found.shader_files())


def _ports(kind: str, ports: Sequence[Any]) -> None:
    rows = [
        (port.name, port.type, f"[{', '.join('?' if n is None else str(n) for n in port.shape)}]")
        for port in ports
    ]
    _section((kind, "type", "shape"), rows, f"There is no {kind}.")


def _section(headings: Sequence[str], rows: Sequence[Sequence[object]], if_none: str = "") -> None:
    say("")
    if rows:
        table(headings, rows)
    else:
        say(if_none)


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise OptionError(f"cannot write to {str(folder)!r}: {error.strerror}") from None
    say("")
    say(f"Wrote {len(files)} files to {folder}")
