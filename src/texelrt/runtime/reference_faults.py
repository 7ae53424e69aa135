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
    "Optional": lambda *given: given[0] if given else None,
    "OptionalHasElement": lambda *given: np.array(bool(given) and given[0] is not None),
    "OptionalGetElement": _element,
}


def is_faulty(node: Node, inputs: Sequence[Any]) -> bool:
    """Such a node runs by our own lowering instead, or is refused."""
    more: list[Any] = [*inputs, *[None] * 5]
    given, x = node.attributes, more[0]
    match "" if node.domain else node.op_type:
        case "Softmax" | "LogSoftmax" | "Hardmax":  # it may apply the later meaning of `axis`
            return node.opset < 13 and given.get("axis", 1) not in (-1, x.ndim - 1)
        case "BatchNormalization":  # it mixes in the batch's statistics
            return node.opset < 14
        case "ConvTranspose":
            return bool(given.get("group", 1) > 1)
        case "MaxPool":  # its indices, and where it pads
            steps = {*given.get("strides", [1]), *given.get("dilations", [1])}
            misplaces = steps == {1} and any(given.get("pads", []))
            return misplaces or any(node.outputs[1:]) or given.get("auto_pad", "NOTSET") != "NOTSET"
        case "AveragePool" | "LpPool":  # the last window; our own refuses one with dilations
            return bool(given.get("ceil_mode")) and max(given.get("dilations", [1])) == 1
        case "Resize":  # its taps are off by one where a place rounds to a whole number
            return bool(given.get("mode") == "cubic")
        case "GridSample":  # it clamps the point, and not each of the taps around it
            return "cubic" in given.get("mode", "") and given.get("padding_mode") == "border"
        case "RoiAlign":  # it shifts by half a pixel
            return node.opset < 16
        case "ReduceMean":  # it sums in the input's type
            return x.dtype not in (np.float32, np.float64)
        case "CumSum":
            return bool(x.dtype == np.float16)
        case "Slice":  # a backward slice from before the start comes out empty
            return more[4] is not None and (more[4] < 0).any() and (more[1] < -1).any()
        case "Unsqueeze":  # it inserts the axes one after another
            axes = given.get("axes", [])
            return len(axes) > 1 and (axes != sorted(axes) or axes[0] < 0)
        case "QuantizeLinear":  # it wraps around before it saturates
            with np.errstate(all="ignore"):
                reach = np.abs(x).max(initial=0) / np.abs(more[1]).astype(float).min(initial=np.inf)
            return bool(reach >= 2**30)
        case "RNN" | "GRU" | "LSTM":  # it ignores these
            ignored = ("activations", "clip", "input_forget")
            return more[4] is not None or any(map(given.get, ignored))
    return False
