"""A session's outputs that stay on the device."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from texelrt.runtime.growth import Prefix
from texelrt.runtime.results import owned
from texelrt.tensors.held import Placement, wrap
from texelrt.tensors.tensor import Tensor


def handed_over(
    place: Placement, names: Sequence[str], results: list[Any], stay: Set[str], borrowed: set[int]
) -> list[Any]:
    """Tensors for the outputs that `stay`, and else arrays that are the caller's own."""
    outputs, new = [], object.__new__
    for name, result in zip(names, results, strict=True):
        if name not in stay:
            output = owned(result, borrowed)
        elif type(result) is Prefix:  # a decoder has dozens for each token, so they skip the calls
            output = new(Tensor)
            output._held = result, place
        else:
            output = kept(place, result)
        outputs.append(output)
    return outputs


def kept(place: Placement, result: Any) -> Any:
    """An output as a tensor. One that needed no device is on the host; a sequence stays a list."""
    if hasattr(result, "storage"):
        return wrap(result, place)
    if isinstance(result, np.ndarray):
        return Tensor(result, result.dtype)
    return [kept(place, item) for item in result] if isinstance(result, list) else result
