"""Sequences are lists, and an optional value is itself or None. Their tensors are never copied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from texelrt.errors import InputError, ModelError
from texelrt.graph.model import Node
from texelrt.primitives.compose import axis_of
from texelrt.primitives.types import Array


def _items(sequence: Any) -> list[Any]:
    if not isinstance(sequence, list | tuple):
        raise InputError(f"it takes a sequence, which is a list, not {type(sequence).__name__}")
    return [item if isinstance(item, dict) else np.asarray(item) for item in sequence]


def _place(position: Array | None, length: int, last: int) -> int:
    if position is not None and (position.size != 1 or position.dtype.kind != "i"):
        raise InputError("a position is one integer")
    at: int = last if position is None else position.item()
    if not -length <= at <= last:
        raise InputError(f"the position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at


def _construct(node: Node, *tensors: Any) -> list[Any]:
    if len({x.dtype for x in tensors}) > 1:
        raise ModelError("the tensors of a sequence must have one type")
    return list(tensors)


def _insert(node: Node, sequence: Any, tensor: Array, position: Array | None = None) -> list[Any]:
    items = _items(sequence)
    items.insert(_place(position, len(items), len(items)), tensor)
    return _construct(node, *items)


def _erase(node: Node, sequence: Any, position: Array | None = None) -> list[Any]:
    items = _items(sequence)
    del items[_place(position, len(items), len(items) - 1)]
    return items


def _at(node: Node, sequence: Any, position: Array) -> Any:
    items = _items(sequence)
    return items[_place(position, len(items), len(items) - 1)]


def _join(node: Node, sequence: Any) -> Any:
    join: Any = np.stack if node.attributes.get("new_axis") else np.concatenate
    try:
        return join(_items(sequence), node.attributes["axis"])
    except ValueError as error:
        raise InputError(str(error)) from None


def _split(node: Node, x: Array, split: Array | None = None) -> list[Any]:
    axis = axis_of(node.attributes.get("axis", 0), x.ndim)
    length, step = x.shape[axis], 1 if split is None or split.ndim else int(split)
    if split is not None and split.ndim:
        if split.ndim > 1 or (split < 0).any() or split.sum() != length:
            raise InputError(f"parts of {split.tolist()} do not make up an axis of {length}")
        return np.split(x, np.cumsum(split), axis)[:-1]
    if step < 1:
        raise InputError(f"the length of a part is {step}, but must be positive")
    parts = np.split(x, range(0, length, step), axis)[1:]
    drops_axis = split is None and not node.attributes.get("keepdims", 1)
    return [part.squeeze(axis) for part in parts] if drops_axis else parts


def _element(node: Node, optional: Any) -> Any:
    if optional is None:
        raise InputError("it was given an empty optional")
    return optional


CONTAINER_OPS: dict[str, Callable[..., Any]] = {
    "ConcatFromSequence": _join,
    "Optional": lambda node, value=None: value,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda node, optional=None: np.array(optional is not None),
    "SequenceAt": _at,
    "SequenceConstruct": _construct,
    "SequenceEmpty": lambda node: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda node, sequence: np.array(len(_items(sequence)), np.int64),
    "SplitToSequence": _split,
}
