"""The command line. Commands import NumPy, onnx and drivers as they run, so `--help` is quick."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated

import typer

import texelrt
from texelrt.cli import (
    bench,
    chat,
    check,
    demo,
    devices,
    execute,
    export,
    flags,
    inspect,
    run,
    tune,
)
from texelrt.cli.display import note

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    demo.demo,
    chat.chat,
    devices.devices,
    run.run,
    bench.bench,
    inspect.inspect,
    check.check,
    tune.tune,
    export.export,
    flags.flags,
):
    app.command()(command)
# Whatever follows the command's name is the command's, with or without `--`.
app.command("exec", context_settings={"allow_interspersed_args": False})(execute.execute)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"texelrt {texelrt.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Runs ONNX models and language models on any GPU by generating shaders."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
            app(arguments, prog_name="texelrt")
        except texelrt.TexelError as error:
            note(f"error: {error}")
            # Notes hold what cannot be one line, such as the source of a refused shader.
            for text in getattr(error, "__notes__", ()):
                print(text, file=sys.stderr)
            sys.exit(1)
