"""The options that several commands share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

import texelrt
from texelrt.errors import OptionError

if TYPE_CHECKING:
    from texelrt import InferenceSession

Model = Annotated[str, typer.Argument(help="An ONNX file, or hf://owner/repo/path.onnx.")]
Backend = Annotated[str, typer.Option(help="auto, vulkan, webgpu, gl or host.")]
Device = Annotated[str | None, typer.Option(help="An index, or part of a name.")]
Precision = Annotated[str, typer.Option(help="f32, or f16 for half storage and matrix units.")]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse to compute on the host.")]
Flag = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a flag; see `texelrt flags`.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="FILE",
        help="A .npz or .json file of named inputs, or NAME=FILE for one .npy, .pb or .json array. "
        "Inputs that are not given are random.",
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="A named size of random inputs; 1 if not set."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=2,3,4", help="The whole shape of a random input."),
]


def pairs(option: str, items: list[str] | None) -> dict[str, str]:
    found = {}
    for item in items or []:
        name, equals, value = item.partition("=")
        if not equals:
            raise OptionError(f"{option} takes NAME=VALUE, not {item!r}")
        found[name.strip()] = value
    return found


def device_choice(device: str | None) -> int | str | None:
    # No machine has a hundred devices: a longer number, such as 4090, is part of a name.
    return int(device) if device and device.isdecimal() and len(device) < 3 else device


def open_session(
    model: str,
    backend: str,
    device: str | None,
    precision: str | None,
    strict: bool,
    flag: list[str] | None,
) -> InferenceSession:
    return texelrt.InferenceSession(
        model, **session_options(backend, device, precision, strict, flag)
    )


def session_options(
    backend: str, device: str | None, precision: str | None, strict: bool, flag: list[str] | None
) -> dict[str, Any]:
    flags = texelrt.flags.resolve(**pairs("--flag", flag))
    found = {"backend": backend, "device": device_choice(device), "strict": strict, **vars(flags)}
    return found if precision is None else {**found, "precision": precision}
