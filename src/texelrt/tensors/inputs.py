"""Checks what a user feeds, and brings it to the types that the model declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from texelrt import limits
from texelrt.errors import InputError
from texelrt.flags import suggest
from texelrt.graph.model import Graph, Port
from texelrt.host.nodes import on_host
from texelrt.tensors.eager import unwrap
from texelrt.tensors.held import Placement
from texelrt.tensors.tensor import Tensor


class Inputs:
    def __init__(self, graph: Graph, place: Placement) -> None:
        self._place = place
        self._required = {port.name for port in graph.inputs}
        self._ports = {port.name: port for port in graph.inputs + graph.optional_inputs}
        # Ports of one declared shape, such as a KV cache's, share the last shape that passed.
        groups: dict[object, list[object]] = {}
        self._rules = {
            name: (port, port.dtype, groups.setdefault(port.shape, [None]))
            for name, port in self._ports.items()
        }

    def check(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, dict | Mapping):
            raise InputError(
                f"the feeds are a dict from input names to arrays, not {type(feeds).__name__}"
            )
        if feeds.keys() != self._required:
            self._check_names(feeds)
        values, place = {}, self._place
        for name, value in feeds.items():
            port, dtype, accepted = self._rules[name]
            if dtype is not None:
                if type(value) is Tensor:
                    data, found = value._held
                    value = data if found is place else unwrap(value, place)
                    if value.dtype != dtype:
                        value = _converted(port, on_host(value))
                elif type(value) is not np.ndarray or value.dtype != dtype:
                    value = _converted(port, value)
                if value.shape != accepted[0]:
                    _check_shape(port, value.shape)
                    accepted[0] = value.shape
            values[name] = value
        return values

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        for name in feeds:
            if name not in self._ports:
                raise InputError(
                    f"the model has no input {name!r}; {suggest(str(name), self._ports)}"
                )
        if missing := [
            name for name in self._ports if name in self._required and name not in feeds
        ]:
            raise InputError(f"no value was given for the input {', '.join(map(repr, missing))}")


def _converted(port: Port, value: Any) -> Any:
    dtype = port.dtype
    assert dtype is not None
    try:
        array = np.asarray(value)
        limits.check_shape(f"the input {port.name!r}", array.shape, InputError)
        if array.dtype.kind == "c" and dtype.kind != "c":
            raise ValueError("it holds complex numbers")
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"the input {port.name!r} is not an array of {dtype}: {error}") from None
    if dtype.kind == "O" or array.size == 0:
        return result
    # Rounding a float is what users expect; changing an integer or overflowing is not.
    if array.dtype.kind in "OSUMm":
        safe = False
    elif dtype.kind == "f" or dtype.name.startswith(("float", "bfloat")):
        safe = np.array_equal(np.isfinite(result), np.isfinite(array))
    else:
        safe = np.array_equal(result, array)
    if not safe:
        raise InputError(
            f"the input {port.name!r} takes {dtype}, which cannot hold these {array.dtype} values"
        )
    return result


def _check_shape(port: Port, shape: tuple[int, ...]) -> None:
    limits.check_shape(f"the input {port.name!r}", shape, InputError)
    declared = port.shape
    if declared is None:
        return
    text = f"[{', '.join('?' if dim is None else str(dim) for dim in declared)}]"
    if len(shape) != len(declared):
        raise InputError(
            f"the input {port.name!r} takes rank {len(declared)}, {text}, not {list(shape)}"
        )
    if any(isinstance(dim, int) and dim != size for dim, size in zip(declared, shape, strict=True)):
        raise InputError(f"the input {port.name!r} takes the shape {text}, not {list(shape)}")
