"""Element types, and the few types that expressions compute in."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from texelrt.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Type: TypeAlias = Literal["bool", "i32", "u32", "i64", "u64", "f32"]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)

NUMPY: dict[Type, DType] = {
    "bool": BOOL,
    "i32": INT32,
    "u32": np.dtype(np.uint32),
    "i64": INT64,
    "u64": np.dtype(np.uint64),
    "f32": FLOAT32,
}

# For each element type that a GPU can hold: the type that it computes in, and its bits.
_ELEMENTS: dict[str, tuple[Type, int]] = {
    "bool": ("bool", 8),
    "float32": ("f32", 32),
    "float16": ("f32", 16),
    "bfloat16": ("f32", 16),
    **{f"float8_{n}": ("f32", 8) for n in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float4_e2m1fn": ("f32", 4),
    **{f"int{bits}": ("i32", bits) for bits in (2, 4, 8, 16, 32)},
    **{f"uint{bits}": ("u32", bits) for bits in (2, 4, 8, 16, 32)},
    "int64": ("i64", 64),
    "uint64": ("u64", 64),
}


def has_gpu_form(dtype: DType) -> bool:
    return dtype.type.__name__ in _ELEMENTS or dtype.name in _ELEMENTS


def _element(dtype: DType) -> tuple[Type, int]:
    # `dtype.name` is slow, and only C's two spellings of one integer type need it.
    found = _ELEMENTS.get(dtype.type.__name__) or _ELEMENTS.get(dtype.name)
    if found is None:
        raise UnsupportedError(f"the type {dtype.name} has no GPU form")
    return found


def compute_type(dtype: DType) -> Type:
    return _element(dtype)[0]


def bits(dtype: DType) -> int:
    return _element(dtype)[1]


def is_float(dtype: DType) -> bool:
    return compute_type(dtype) == "f32"
