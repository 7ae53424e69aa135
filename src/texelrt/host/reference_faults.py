"""Where ONNX's reference implementation departs from the specification without an error."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
            chooses_pads = given.get("auto_pad", "NOTSET") != "NOTSET"
            return chooses_pads or any(node.outputs[1:]) or _misplaces_pads(given)
        case "AveragePool":  # what the last window counts; our own refuses it with dilations
            counts = given.get("ceil_mode") and given.get("count_include_pad")
            return bool(counts) and max(given.get("dilations", [1])) == 1
        case "Resize":  # its taps are off by one where rounding makes a place miss a whole number
            sizes = [] if more[3] is None else more[3].tolist()
            ends = zip(given.get("axes") or range(x.ndim), sizes, strict=False)
            mode = given.get("coordinate_transformation_mode")
            return any(_just_misses(x.shape[axis], size, mode) for axis, size in ends)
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


def _misplaces_pads(given: Mapping[str, Any]) -> bool:
    pads, steps = given.get("pads", []), {*given.get("strides", [1]), *given.get("dilations", [1])}
    return steps == {1} and any(pads) and (len(set(pads)) > 1 or bool(given.get("ceil_mode")))


def _just_misses(old: int, new: int, mode: str | None) -> bool:
    if not (old and 1 < new <= 2**24):
        return False
    steps, scale = np.arange(new), new / old
    if mode == "align_corners":
        places = steps * (old - 1) / (scale * old - 1)
    else:
        places = steps / scale if mode == "asymmetric" else (steps + 0.5) / scale - 0.5
    distances = np.abs(places - np.round(places))
    return bool(((distances > 0) & (distances < 1e-11)).any())
