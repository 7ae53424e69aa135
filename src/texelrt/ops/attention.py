"""Attention and rotary embeddings, as products and a softmax that the planner makes one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from texelrt.errors import InputError, ModelError
from texelrt.ops.casts import cast, rounded
from texelrt.ops.checks import of_rank
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import agree, checked_index, elementwise, show, spread
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, constant, tensor
from texelrt.primitives.types import BOOL, FLOAT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div, hint

# Changes the score at a batch, a head, a query and a key.
Mask: TypeAlias = Callable[[Expr, Index, Index, Index, Index], Expr]


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    batch, length, width = of_rank(x, "a tensor of heads side by side", 3).shape
    if heads < 1 or width % heads:
        raise InputError(f"{show(x.shape)} does not divide into {hint(heads)} heads")
    size = width // heads
    return tensor([batch, heads, length, size], x.dtype, lambda b, h, i, c: x[b, i, h * size + c])


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return compose.reshape(compose.transpose(x, [0, 2, 1, 3]), [batch, length, heads * size])


def after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else compose.appended(of_rank(past, "the past", 4), new, 2)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeats keys or values for the heads that share them."""
    heads = query.shape[1]
    if x.shape[1] < 1 or heads % x.shape[1]:
        raise InputError(f"the heads of {show(query.shape)} cannot share those of {show(x.shape)}")
    agree(query.shape[0], x.shape[0], "the batch sizes")
    group = heads // x.shape[1]
    shape = compose.resized(x.shape, 1, heads)
    return tensor(shape, x.dtype, lambda b, h, j, c: x[b, h // group, j, c])


@dataclass
class Attended:
    """Each step's result, as [batch, heads, queries, ...]. Only those that are read are run."""

    scaled: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    output: Tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, masks: Sequence[Mask], scale: float | None, cap: float = 0
) -> Attended:
    factor = 1 / math.sqrt(max(1, int(q.shape[3]))) if scale is None else scale
    coarse = q.dtype.name == "bfloat16"
    if coarse:
        root = cast(constant(math.sqrt(abs(factor)), FLOAT32), q.dtype)
        q, k = (_rounded(Expr.__mul__, x, root) for x in (q, k))
        factor = math.copysign(1, factor)
    dots = compose.matmul(q, compose.transpose(_for_each_head(k, q), [0, 1, 3, 2]))
    scaled = (_rounded if coarse else elementwise)(lambda dot: dot * factor, dots)
    masked = capped = elementwise(lambda x: fn.tanh(x / cap) * cap, scaled) if cap > 0 else scaled
    for mask in masks:
        masked = _masked(masked, mask)
    weights = _coarse_softmax(masked) if coarse else compose.softmax(masked, [3])
    return Attended(scaled, capped, masked, weights, compose.matmul(weights, _for_each_head(v, q)))


def with_sinks(
    k: Tensor, v: Tensor, masks: Sequence[Mask], sinks: Tensor
) -> tuple[Tensor, Tensor, list[Mask]]:
    """Puts first a key that has a value of zero, and for each head a given score."""

    def longer(x: Tensor) -> Tensor:
        shape = compose.resized(x.shape, 2, x.shape[2] + 1)
        return tensor(shape, x.dtype, lambda b, h, j, c: compose.padded(x, [b, h, j - 1, c]))

    def mask(score: Expr, b: Index, h: Index, i: Index, j: Index) -> Expr:
        before = ex.lookup(ex.index_value(j - 1), k.shape[2])
        for inner in masks:
            score = inner(score, b, h, i, before)
        return ex.select(ex.less(j, 1), sinks[h], score)

    return longer(k), longer(v), [mask]


def _rounded(function: Callable[..., Expr], *inputs: Tensor) -> Tensor:
    return cast(elementwise(function, *inputs, dtype=FLOAT32), inputs[0].dtype)


_RUN = 8  # terms that are summed in bfloat16; a long sum would stop growing at 256


def _coarse_softmax(scores: Tensor) -> Tensor:
    """ONNX takes the softmax in the scores' type. In bfloat16 each step's rounding shows."""
    scores = _rounded(lambda x: x, scores)
    powers = _rounded(fn.exp, _rounded(Expr.__sub__, scores, compose.reduce("peak", scores, [3])))

    def total(*at: Index) -> Expr:
        def run(start: Index) -> Expr:
            so_far = ex.const(0, "f32")
            for j in range(_RUN):
                term = compose.padded(powers, [*at[:3], start * _RUN + j])
                so_far = rounded(so_far + term, scores.dtype)
            return so_far

        return ex.reduce("add", [ceil_div(scores.shape[3], _RUN)], run)

    return _rounded(Expr.__truediv__, powers, tensor((*scores.shape[:3], 1), FLOAT32, total))


def _masked(scores: Tensor, mask: Mask) -> Tensor:
    return tensor(scores.shape, scores.dtype, lambda *at: mask(scores[at], *at))


def added(bias: Tensor, shape: Sequence[Dim]) -> Mask:
    """A bias, or for booleans which keys count. Keys past its last axis do not."""
    bias = compose.reshape(bias, [1]) if bias.rank == 0 else bias
    if bias.rank > 4 or compose.broadcast_shapes(bias.shape[:-1], shape[:3]) != tuple(shape[:3]):
        raise InputError(f"a mask of {show(bias.shape)} does not suit scores of {show(shape)}")
    if bias.shape[-1] != shape[3] and bias.shape[-1] > shape[3]:
        raise InputError(f"a mask of {show(bias.shape)} is longer than scores of {show(shape)}")
    whole = bias.shape[-1] == shape[3]

    def mask(score: Expr, b: Index, h: Index, i: Index, j: Index) -> Expr:
        at = [*spread(bias.shape[:-1], shape[:3], (b, h, i)), j]
        if bias.type == "bool":
            return ex.select(bias[at] if whole else compose.padded(bias, at), score, -math.inf)
        if whole:
            return score + bias[at].cast("f32")
        return score + ex.masked(ex.less(j, bias.shape[-1]), bias[at].cast("f32"), -math.inf)

    return mask


def band(first: Callable[[Index], Expr], before: int, ahead: int) -> Mask:
    """Keeps the keys near each query. `first(batch)` is the first query's place; -1 is no limit."""

    def mask(score: Expr, b: Index, h: Index, i: Index, j: Index) -> Expr:
        distance, near = first(b) + ex.index_value(i - j), ex.TRUE
        if before >= 0:
            near &= distance <= min(before, 2**31 - 1)
        if ahead >= 0:
            near &= distance >= -min(ahead, 2**31 - 1)
        return ex.select(near, score, -math.inf)

    return mask


def shorter_than(length: Callable[[Index], Expr]) -> Mask:
    return lambda score, b, h, i, j: ex.select(length(b) > j, score, -math.inf)


def _zero_unattended(x: Tensor, masks: Sequence[Mask], heads: Dim, keys: Dim) -> Tensor:
    """Gives zeros for a query with no key. The masks decide, so a NaN in the data stays one."""

    def allowed(*at: Index) -> Expr:
        score = ex.const(0, "f32")
        for mask in masks:
            score = mask(score, *at)
        return score.bitcast("u32").ne(0xFF800000)

    attends = tensor(
        [x.shape[0], heads, x.shape[2], 1],
        BOOL,
        lambda b, h, i, _: ex.reduce("or", [keys], lambda j: allowed(b, h, i, j)),
    )
    return elementwise(lambda value, kept: ex.select(kept, value, 0.0), x, attends)


@op("Attention")
def attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise ModelError("past_key and past_value come together, and without nonpad_kv_seqlen")
    flat = of_rank(q, "Q", 3, 4).rank == 3
    if flat:
        q = split_heads(q, call.attribute("q_num_heads"))
        k, v = (split_heads(x, call.attribute("kv_num_heads")) for x in (k, v))
    k, v = after(past_key, of_rank(k, "K", 4)), after(past_value, of_rank(v, "V", 4))
    masks = [] if mask is None else [added(mask, (*q.shape[:3], k.shape[2]))]

    def first(b: Index) -> Expr:
        if lengths is not None:
            return lengths[b].cast("i32") - q.shape[2]
        return ex.index_value(past_key.shape[2] if past_key else 0)

    before = call.attribute("left_window_size", -1)
    ahead = 0 if call.attribute("is_causal", 0) else call.attribute("right_window_size", -1)
    if max(before, ahead) >= 0:
        masks.append(band(first, before, ahead))
    if lengths is not None:
        agree(lengths.size, q.shape[0], "the batch sizes")
        masks.append(shorter_than(lambda b: lengths[b].cast("i32")))
    result = attend(q, k, v, masks, call.attribute("scale", None), call.attribute("softcap", 0))
    y, weights = result.output, result.weights
    if mask or lengths or before >= 0:
        heads = mask.shape[-3] if mask and mask.rank > 2 else 1
        y, weights = (_zero_unattended(x, masks, heads, k.shape[2]) for x in (y, weights))
    steps = dict(enumerate([result.scaled, result.capped, result.masked, weights]))
    mode = call.attribute("qk_matmul_output_mode", 0)
    if mode not in steps:
        raise ModelError(f"there is no qk_matmul_output_mode {mode}")
    return [join_heads(y) if flat else y, k, v, steps[mode]]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns pairs of each head's first channels. The angles are [batch, length, pairs]."""
    half = agree(cos.shape[-1], sin.shape[-1], "the sizes of the sines and cosines")
    if not 0 < 2 * half <= x.shape[3]:
        raise InputError(f"{hint(half)} angles do not suit heads of {hint(x.shape[3])} channels")
    cos, sin = (compose.expand(part, [x.shape[0], x.shape[2], half]) for part in (cos, sin))
    agree(cos.size, x.shape[0] * x.shape[2] * half, "the numbers of angles and of pairs")

    def element(b: Index, h: Index, i: Index, c: Index) -> Expr:
        if interleaved:
            pair, leads = c // 2 % half, ex.less(c % 2, 1)
            partner = pair * 2 + 1 - c % 2
        else:
            pair, leads, partner = c % half, ex.less(c, half), (c + half) % (2 * half)
        own, other = x[b, h, i, c], x[b, h, i, partner] * sin[b, i, pair]
        turned = own * cos[b, i, pair] + ex.select(leads, -other, other)
        return ex.select(ex.less(c, 2 * half), turned, own)

    return tensor(x.shape, x.dtype, element)


def rows_at(table: Tensor, positions: Tensor) -> Tensor:
    rows, width = of_rank(table, "a table", 2).shape
    return tensor(
        [*positions.shape, width],
        table.dtype,
        lambda *at: table[checked_index(positions[at[:-1]], rows), at[-1]],
    )


@op("RotaryEmbedding", word="rotary")
def rotary_embedding(
    call: Call, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(x, call.attribute("num_heads"))
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    turned = call.attribute("rotary_embedding_dim", 0) or heads.shape[3]
    agree(turned // 2, of_rank(cos, "cos_cache", 3).shape[2], "the numbers of pairs and of angles")
    y = rotate(heads, cos, of_rank(sin, "sin_cache", 3), call.attribute("interleaved", 0))
    return y if x.rank == 4 else join_heads(y)
