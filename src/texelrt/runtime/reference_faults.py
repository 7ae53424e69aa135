"""Where ONNX's reference implementation departs from the specification without an error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from texelrt.errors import InputError
from texelrt.graph.model import Node


def _element(optional: Any) -> Any:
    if optional is None:
        raise InputError("OptionalGetElement was given an empty optional")
    return optional


# An optional is its value or None, as in onnxruntime. The reference wraps some in a list.
OWN: dict[str, Callable[..., Any]] = {
    "Optional": lambda value=None: value,
    "OptionalHasElement": lambda optional=None: np.array(optional is not None),
    "OptionalGetElement": _element,
}


def is_faulty(node: Node, inputs: Sequence[Any]) -> bool:
    given = node.attributes
    match "" if node.domain else node.op_type:
        case "Softmax" | "LogSoftmax" | "Hardmax":  # it knows only the later meaning of `axis`
            last = given.get("axis", 1) in (-1, inputs[0].ndim - 1)
            return node.opset < 13 and not last
    return False
