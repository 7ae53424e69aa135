"""PyTorch's tensors as NumPy's arrays and back, over the same memory where that can be."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch

from texelrt.primitives.types import Array

# NumPy lacks these, so they cross as integers of their size.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def to_numpy(value: Any) -> Array:
    """ONNX has a complex number as a pair along a last axis."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    name = str(value.dtype).removeprefix("torch.")
    if name in _CARRIERS:
        value = value.detach().view(getattr(torch, _CARRIERS[name]))
    elif value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    array: Array = value.numpy(force=True)
    return array.view(getattr(ml_dtypes, name)) if name in _CARRIERS else array


def to_torch(array: Array) -> Any:
    name = array.dtype.name
    if name in _CARRIERS:
        return torch.from_numpy(array.view(_CARRIERS[name])).view(getattr(torch, name))
    return torch.from_numpy(array)
