"""Attention as a language model needs it, over a cache that already holds the newest keys."""

from __future__ import annotations

from texelrt.errors import InputError
from texelrt.ops.attention import attend, band
from texelrt.ops.checks import of_rank
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import show
from texelrt.primitives.tensor import Tensor


@op("CausalAttention", domain="texelrt", word="attention")
def causal_attention(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries are those of the last keys. Each sees `window` keys, its own among them."""
    earlier = of_rank(k, "K", 4).shape[2] - of_rank(q, "Q", 4).shape[2]
    if earlier < 0:
        raise InputError(f"there are more queries, {show(q.shape)}, than keys, {show(k.shape)}")
    mask = band(lambda batch: ex.index_value(earlier), call.attribute("window", 0) - 1, 0)
    masks = [] if q.shape[2] == 1 and not call.attribute("window", 0) else [mask]
    return attend(q, k, of_rank(v, "V", 4), masks, call.attribute("scale", None)).output
