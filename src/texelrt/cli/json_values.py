"""JSON, read by the types that the model declares, so that no number changes on the way."""

from __future__ import annotations

import json
import math
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np

from texelrt.errors import InputError

# JSON has no such numbers, so they are strings, as protobuf's JSON has them.
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def parse(data: bytes) -> Any:
    return json.loads(data, parse_float=Decimal, object_pairs_hook=_object)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is there twice")
    return dict(pairs)


def typed(value: Any, type: str, name: str) -> Any:
    """`type` is as a session spells it, such as seq(tensor(float)), or empty if it is not known."""
    kind, _, inner = type.removesuffix(")").partition("(")
    if kind == "optional":
        return None if value is None else typed(value, inner, name)
    if kind in ("seq", "map") and not isinstance(value, list if kind == "seq" else dict):
        raise _misfit(name, "an array" if kind == "seq" else "an object", value)
    if kind == "seq":
        return [typed(item, inner, name) for item in value]
    if kind == "map":
        keys, _, inner = inner.partition(",")
        if keys != "string" and not all(key.removeprefix("-").isdecimal() for key in value):
            raise InputError(f"the keys of the input {name!r} must be whole numbers")
        key_type = str if keys == "string" else int
        return {key_type(key): typed(item, inner, name).item() for key, item in value.items()}
    return _tensor(value, inner, name)


def _tensor(value: Any, element: str, name: str) -> Any:
    array = np.array(value, object)
    items = array.ravel().tolist()
    if any(isinstance(item, list) for item in items):
        raise InputError(f"the rows of the input {name!r} differ in length")
    if element == "string":
        for item in items:
            if not isinstance(item, str):
                raise _misfit(name, "strings", item)
        return array
    if "int" in element or element == "bool" or (not element and all(map(_is_whole, items))):
        dtype: Any = np.dtype(np.uint64 if element == "uint64" else np.int64)
        numbers: list[Any] = [_integer(item, np.iinfo(dtype), name) for item in items]
    else:
        dtype, numbers = np.dtype(np.float64), [_float(item, name) for item in items]
    return np.array(numbers, dtype).reshape(array.shape)


def _is_whole(item: Any) -> bool:
    return isinstance(item, int) or (isinstance(item, Decimal) and item == item.to_integral_value())


def _integer(item: Any, limits: Any, name: str) -> int:
    if not _is_whole(item):
        raise _misfit(name, "whole numbers", item)
    if not limits.min <= item <= limits.max:
        raise InputError(f"the input {name!r} cannot hold {item}")
    return int(item)


def _float(item: Any, name: str) -> float:
    if isinstance(item, str) and item in NOT_FINITE:
        return NOT_FINITE[item]
    if isinstance(item, float):  # a bare NaN or Infinity, which Python writes
        return item
    if not isinstance(item, int | Decimal):
        raise _misfit(name, "numbers", item)
    if math.isinf(number := float(Decimal(item))):
        raise InputError(f"the input {name!r} cannot hold {item}")
    return number


def _misfit(name: str, wanted: str, item: Any) -> InputError:
    if isinstance(item, list | dict):
        found = "an array" if isinstance(item, list) else "an object"
    elif isinstance(item, str):
        found = f"the string {json.dumps(item[:40], ensure_ascii=False)}"
    else:
        found = str(item) if isinstance(item, Decimal) else json.dumps(item)
    return InputError(f"the input {name!r} takes {wanted}, but its JSON holds {found}")


def listed(array: Any) -> Any:
    """Nested lists that are valid JSON."""
    if array.dtype.kind != "f":
        return array.tolist()
    items = array.astype(object)
    for word, number in NOT_FINITE.items():
        items[np.isnan(array) if math.isnan(number) else array == number] = word
    return items.tolist()
