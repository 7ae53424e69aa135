"""The ops of `com.microsoft.nchwc`, which onnxruntime's highest level of optimization writes.

Their images have the shape [N, C, H, W], but hold the values of [N, C / block, H, W, block]. Other
nodes of such a file rely on that order, so each op here is a standard one between two views.
"""

from __future__ import annotations

import platform
import warnings
from importlib import import_module

import numpy as np

from texelrt.errors import InputError, UnsupportedError
from texelrt.ops.checks import of_rank
from texelrt.ops.microsoft import activated, own_attributes, plus
from texelrt.ops.reuse import standard
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives.tensor import Tensor, constant, tensor
from texelrt.sizes.size import Dim, ceil_div, hint

DOMAIN = "com.microsoft.nchwc"
_CURE = "save it with ORT_ENABLE_EXTENDED, or use the original"


def _block() -> int:
    """The file does not say. onnxruntime takes the floats in a vector of the CPU that runs it."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        raise UnsupportedError(f"the model is laid out for the CPU that optimized it; {_CURE}")
    features = import_module("numpy._core._multiarray_umath").__cpu_features__
    return 16 if features["AVX512F"] else 8


def _blocks(channels: Dim) -> Dim:
    if channels % _block() != 0:
        raise InputError(f"{hint(channels)} channels are in another CPU's blocks; {_CURE}")
    return channels // _block()


def _plain(x: Tensor) -> Tensor:
    batch, channels, height, width = of_rank(x, "an image", 4).shape
    blocks = compose.reshape(x, [batch, _blocks(channels), height, width, _block()])
    return compose.reshape(compose.transpose(blocks, [0, 1, 4, 2, 3]), x.shape)


def _blocked(x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    blocks = compose.reshape(x, [batch, _blocks(channels), _block(), height, width])
    return compose.reshape(compose.transpose(blocks, [0, 1, 3, 4, 2]), x.shape)


@op("ReorderInput", domain=DOMAIN)
def reorder_input(call: Call, x: Tensor) -> Tensor:
    of_rank(x, "an image", 4)
    image = compose.transpose(x, [0, 3, 1, 2]) if call.attribute("channels_last", 0) else x
    shape = compose.resized(image.shape, 1, ceil_div(image.shape[1], _block()) * _block())
    return _blocked(tensor(shape, x.dtype, lambda *at: compose.padded(image, at)))


@op("ReorderOutput", domain=DOMAIN)
def reorder_output(call: Call, x: Tensor) -> Tensor:
    image, channels = _plain(x), call.attribute("channels")
    if not 0 < channels <= x.shape[1]:
        raise InputError(f"channels is {channels}, but there are {hint(x.shape[1])}")
    image = compose.narrow(image, 1, 0, channels)
    return compose.transpose(image, [0, 2, 3, 1]) if call.attribute("channels_last", 0) else image


@op("Conv", domain=DOMAIN, word="conv")
def conv(
    call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None, skip: Tensor | None = None
) -> Tensor:
    block = _block()
    warnings.warn(
        f"the model is laid out for the CPU that optimized it, and is right only if that one has "
        f"vectors of {block} floats, as this one does; {_CURE}",
        stacklevel=1,
    )
    if of_rank(w, "the weights", 4).array is None:
        raise UnsupportedError("its weights are not constant")
    outputs, inputs, height, width = map(int, w.shape)
    inner = block if inputs >= block else 1
    sizes = int(_blocks(outputs)), inputs // inner, height, width, inner, block
    weights = np.reshape(np.asarray(w.array), sizes).transpose(0, 5, 1, 4, 2, 3)
    w = constant(weights.reshape(outputs, inputs, height, width))
    is_depthwise = inputs == 1 and outputs == call.attribute("group", 1)
    image = _plain(x) if inner > 1 or is_depthwise else x  # a first layer reads few, plain channels
    y = plus(standard(call, "Conv", image, w, bias, **own_attributes(call)), skip and _plain(skip))
    return _blocked(activated(call, y, call.attribute("activation_params", [])))


@op("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", domain=DOMAIN, word="pool")
def pool(call: Call, x: Tensor) -> Tensor:
    return _blocked(standard(call, call.op_type, _plain(x), **call.node.attributes))


@op("Upsample", domain=DOMAIN, word="resize")
def upsample(call: Call, x: Tensor) -> Tensor:
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    attributes |= call.node.attributes
    scales = constant(np.array(attributes.pop("scales"), np.float32))
    return _blocked(standard(call, "Resize", _plain(x), None, scales, **attributes))
