"""Questions about types and devices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from texelrt import backends, limits
from texelrt.backends.base import Device
from texelrt.primitives.types import FLOAT32, INT64, DType
from texelrt.tensors.arrays.operands import as_dtype, common_type, kind_of, promoted
from texelrt.tensors.dispatch import placement

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def _is_type(value: Any) -> bool:
    return isinstance(value, np.dtype | type | str)


def _dtype(value: Any) -> DType:
    return as_dtype(value) if _is_type(value) else common_type(value)


def result_type(*arrays_and_dtypes: Any) -> DType:
    values = [value for value in arrays_and_dtypes if not _is_type(value)]
    return common_type(*values, dtypes=map(as_dtype, filter(_is_type, arrays_and_dtypes)))


def can_cast(from_: Any, to: Any) -> bool:
    """Whether `to` is of the same kind, and holds all the values of `from_`."""
    source, target = _dtype(from_), as_dtype(to)
    if kind_of(source) != kind_of(target):
        return False
    if kind_of(source) == "f":
        return promoted(source, target) == target
    return bool(np.can_cast(source, target))


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    dtype = as_dtype(dtype)
    if not isinstance(kind, str):
        return bool(dtype == as_dtype(kind))
    return bool(np.isdtype(FLOAT32 if dtype.name == "bfloat16" else dtype, kind))


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def finfo(type: Any) -> FloatLimits:
    found = ml_dtypes.finfo(_dtype(type))
    numbers = map(float, (found.eps, found.max, found.min, found.smallest_normal))
    return FloatLimits(found.bits, *numbers, _dtype(type))  # type: ignore[call-arg,arg-type]


def iinfo(type: Any) -> Any:
    return np.iinfo(_dtype(type))


class Info:
    """What `__array_namespace_info__` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": limits.MAX_RANK,
        }

    def default_device(self) -> Device:
        return placement(()).device

    def devices(self) -> list[Device]:
        return list(dict.fromkeys([*backends.devices(), backends.HOST]))

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        return {"real floating": FLOAT32, "integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        names = ["bool", *_INTEGERS, "float32"]
        return {name: np.dtype(name) for name in names if kind is None or isdtype(name, kind)}
