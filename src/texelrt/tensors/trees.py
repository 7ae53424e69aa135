"""Takes apart, and puts together, values that are nested in lists, tuples, dicts and slices."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any


def flatten(value: Any, leaves: list[Any]) -> Hashable:
    """Adds the leaves to `leaves`, and gives the structure around them. A leaf's own is None."""
    if isinstance(value, tuple | list):
        return type(value), None, *[flatten(item, leaves) for item in value]
    if isinstance(value, dict):
        return type(value), tuple(value), *[flatten(item, leaves) for item in value.values()]
    if isinstance(value, slice):
        return slice, None, *[flatten(x, leaves) for x in (value.start, value.stop, value.step)]
    leaves.append(value)
    return None


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, *parts = structure
    items = [rebuild(part, leaves) for part in parts]
    if keys is not None:
        result = kind()
        result.update(zip(keys, items, strict=True))
        return result
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)
