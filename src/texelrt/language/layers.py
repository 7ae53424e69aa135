"""What the families are made of. All of it runs under `texelrt.jit`.

Activations are float32 [tokens, channels], or [1, heads, tokens, channels] around attention.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import texelrt.numpy as xp
from texelrt import functional as F
from texelrt.language.checkpoint import FLOATS, Weight
from texelrt.primitives.types import Array
from texelrt.tensors import dispatch
from texelrt.tensors.operators import Operator
from texelrt.tensors.tensor import Tensor


def _own_op(op_type: str, *operands: Tensor | Array, **attributes: Any) -> Tensor:
    return dispatch.call(Operator(op_type, "texelrt", 1), operands, attributes)[0]


def values_of(weight: Weight) -> Any:
    """As float32. This is never stored: the kernel that reads it decodes the file's own bytes."""
    if weight.kind in FLOATS:
        return xp.astype(weight.data, xp.float32)
    return _own_op("DequantizeBlocks", weight.data, kind=weight.kind)


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Array | None

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = x @ values_of(self.weight).T
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class Norm:
    scale: Array
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = F.rms_normalization(x, self.scale, epsilon=self.epsilon)
        return y


@dataclass(frozen=True)
class Rotary:
    cos: Array
    sin: Array
    interleaved: bool  # whether a pair is two neighbours, or one channel from each half

    def __call__(self, x: Tensor, at: int) -> Tensor:
        cos, sin = (xp.asarray(table)[None, at : at + x.shape[2]] for table in (self.cos, self.sin))
        y: Tensor = F.rotary_embedding(
            x, cos, sin, interleaved=self.interleaved, rotary_embedding_dim=2 * self.cos.shape[1]
        )
        return y


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values, each a `State` of [1, shared heads, context, channels]."""

    keys: Any
    values: Any


def heads(x: Tensor, size: int) -> Tensor:
    return x.reshape(1, x.shape[0], x.shape[1] // size, size).transpose(0, 2, 1, 3)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Cache,
    at: int,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """Adds the new keys and values to the cache at `at`, and attends to it. It joins the heads."""
    _, count, tokens, size = q.shape
    end = at + tokens
    cache.keys[:, :, at:end] = k.astype(cache.keys.dtype)
    cache.values[:, :, at:end] = v.astype(cache.values.dtype)
    keys, values = (part[:, :, :end].astype(xp.float32) for part in (cache.keys, cache.values))
    window = window if window and window < cache.keys.shape[2] else 0
    y = _own_op("CausalAttention", q, keys, values, window=window, scale=scale or size**-0.5)
    return y.transpose(0, 2, 1, 3).reshape(tokens, count * size)


def silu(x: Tensor) -> Tensor:
    y: Tensor = x * F.sigmoid(x)
    return y


def gelu(x: Tensor) -> Tensor:
    y: Tensor = F.gelu(x, approximate="tanh")
    return y
