"""`texelrt export`"""

import json
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

import texelrt
from texelrt.cli import options
from texelrt.cli.display import say
from texelrt.errors import OptionError

_RANGE = re.compile(r"(\d{1,10})(?:\.\.(\d{1,10})(?::([1-9]\d{0,9}))?)?")


def export(
    model: options.Model,
    web: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the files.")],
    dim: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=LOW..HIGH",
            help="The range of a size that the model leaves open: 128, 1..8, or 32..640:32 with a "
            "step. An axis with no name is INPUT:AXIS.",
        ),
    ] = None,
    precision: Annotated[str, typer.Option(help="f32, or f16 for half the download.")] = "f32",
    backend: Annotated[
        list[str] | None, typer.Option(help="Export only for webgpu, or only for webgl.")
    ] = None,
    flag: options.Flag = None,
) -> None:
    """Write a folder that runs the model in a browser, from any static host."""
    dims = {name: _range(name, text) for name, text in options.pairs("--dim", dim).items()}
    write_folder(model, web, dims, precision, backend, flag)
    for name, bundle in json.loads((web / "model.json").read_bytes())["backends"].items():
        size = sum(file["bytes"] for file in (bundle["program"], *bundle["pieces"]))
        say(f"{name}: a visitor downloads {size / 1e6:,.2f} MB")
    say(f"To try it: python -m http.server --bind 127.0.0.1 --directory {shlex.quote(str(web))}")


def write_folder(
    model: str,
    folder: Path,
    dims: Mapping[str, Any],
    precision: str,
    backends: list[str] | None,
    flag: list[str] | None,
) -> None:
    flags = texelrt.flags.resolve(**options.pairs("--flag", flag))
    chosen, console = backends or ["webgpu", "webgl"], Console(stderr=True)
    quiet = not sys.stderr.isatty()
    with Progress(console=console, transient=True, redirect_stdout=False, disable=quiet) as bars:
        task = bars.add_task("Reading the model", total=None)

        def show(backend: str, share: float) -> None:
            bars.update(task, description=f"Planning for {backend}", total=1.01, completed=share)

        texelrt.export_web(model, folder, dims, precision, chosen, show, **vars(flags))


def _range(name: str, text: str) -> range:
    if found := _RANGE.fullmatch(text.strip()):
        low, high, step = found.groups()
        if span := range(int(low), int(high or low) + 1, int(step or 1)):
            return span
    raise OptionError(f"--dim {name} takes SIZE, LOW..HIGH or LOW..HIGH:STEP, not {text!r}")
