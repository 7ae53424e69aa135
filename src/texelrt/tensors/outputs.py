"""A session's outputs that stay on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from texelrt.tensors.held import Placement, wrap
from texelrt.tensors.tensor import Tensor


def kept(place: Placement, result: Any) -> Any:
    """An output as a tensor. One that needed no device is on the host; a sequence stays a list."""
    if hasattr(result, "storage"):
        return wrap(result, place)
    if isinstance(result, np.ndarray):
        return Tensor(result, result.dtype)
    return [kept(place, item) for item in result] if isinstance(result, list) else result
