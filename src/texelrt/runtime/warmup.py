"""Inputs that have a shape and take no memory, to compile for."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from texelrt import limits
from texelrt.errors import InputError
from texelrt.graph.model import Graph, Port


def placeholders(graph: Graph, given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"warmup takes dicts from input names to shapes, not {given!r}")
    feeds = dict(given)
    for port in graph.inputs:
        if port.shape is not None and all(isinstance(size, int) for size in port.shape):
            feeds.setdefault(port.name, port.shape)
    for port in graph.inputs + graph.optional_inputs:
        value = feeds.get(port.name)
        if port.dtype is not None and not isinstance(value, np.ndarray | np.generic | None):
            feeds[port.name] = np.broadcast_to(np.ones((), port.dtype), _shape(port, value))
    return feeds


def _shape(port: Port, sizes: Any) -> list[int]:
    try:
        shape = list(map(operator.index, sizes))
    except TypeError:
        raise InputError(
            f"the shape of the input {port.name!r} is a list of whole numbers, not {sizes!r}"
        ) from None
    limits.check_shape(f"the input {port.name!r}", shape, InputError)
    return shape
