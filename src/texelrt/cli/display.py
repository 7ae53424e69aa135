"""Prints for people. Whatever comes from a model, a file or a driver stays plain text."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from texelrt.diagnose.profile import Profile

DRIVER_ADVICE = (
    "No GPU driver was found, so models run on the host. Install your GPU vendor's Vulkan driver "
    "(Debian or Ubuntu: apt install libvulkan1 mesa-vulkan-drivers), or pip install wgpu."
)


def printable(value: object) -> str:
    """One line, with the characters that would steer a terminal written out."""
    line = " ".join(str(value).splitlines())
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def say(line: str) -> None:
    print(printable(line))


def note(line: str) -> None:
    print(printable(line), file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], stderr: bool = False) -> None:
    columns = [Column(heading, overflow="fold") for heading in headings]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    # In a pipe each row stays on one line, for grep.
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    Console(width=None if is_terminal else 10_000, stderr=stderr).print(grid)


def device_line(device: Any) -> str:
    return f"Device: {device.name} ({device.backend}, {device.kind})"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{3 if seconds < 0.01 else 1}f} ms"


def show_profile(kernels: Profile, listed: bool, trace: Path | None) -> None:
    if listed:
        for line in ["", *str(kernels).splitlines()]:
            say(line)
    if trace:
        kernels.write_trace(trace)
        say(f"Saved the trace to {trace}; open it at ui.perfetto.dev")
