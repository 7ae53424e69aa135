"""Checks of a node's attributes and inputs that several families share."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.errors import InputError, ModelError
from texelrt.ops.table import Call
from texelrt.primitives.compose import axis_of, show
from texelrt.primitives.tensor import Tensor
from texelrt.sizes.size import Dim


def one_of(call: Call, name: str, *choices: str) -> str:
    """A text attribute. The first choice is its default."""
    value: str = call.attribute(name, None) or choices[0]
    if value not in choices:
        raise ModelError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
    return value


def distinct_axes(axes: Sequence[int] | None, rank: int) -> list[int]:
    """All axes, if none are given."""
    chosen = [axis_of(axis, rank) for axis in (range(rank) if axes is None else axes)]
    if len(set(chosen)) != len(chosen):
        raise InputError(f"the axes {chosen} name one axis twice")
    return chosen


def single(call: Call, x: Tensor, name: str) -> Dim:
    if x.size != 1:
        raise InputError(f"{name} must be one value, but has the shape {show(x.shape)}")
    return call.dims(x)[0]


def expect_shape(x: Tensor | None, shape: Sequence[Dim], name: str) -> None:
    if x is not None and x.shape != tuple(shape):
        raise InputError(f"{name} has the shape {show(x.shape)}, where {show(shape)} is needed")


def expect_rank(x: Tensor, name: str, least: int, most: int | None = None) -> None:
    if x.rank < least or (most is not None and x.rank > most):
        wanted = (
            f"at least {least}" if most is None else least if most == least else f"at most {most}"
        )
        raise InputError(f"{name} has rank {x.rank}, but must have rank {wanted}")


def expect_floats(*tensors: Tensor | None) -> None:
    for x in tensors:
        if x is not None and x.type != "f32":
            raise InputError(f"it takes floats, not {x.dtype}")


def expect_integers(x: Tensor, name: str) -> None:
    if x.type in ("f32", "bool"):
        raise InputError(f"{name} must be integers, not {x.dtype}")


def expect_alike(first: Tensor, *others: Tensor | None) -> None:
    for x in others:
        if x is not None and x.type != first.type:
            raise InputError(f"its inputs have different types: {first.dtype} and {x.dtype}")
