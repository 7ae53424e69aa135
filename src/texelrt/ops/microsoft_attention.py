"""The attention ops of onnxruntime's own domain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from texelrt.errors import InputError, ModelError
from texelrt.ops.attention import (
    Mask,
    added,
    after,
    attend,
    band,
    join_heads,
    rotate,
    rows_at,
    shorter_than,
    split_heads,
    with_sinks,
)
from texelrt.ops.checks import check_shape, of_rank
from texelrt.ops.microsoft import DOMAIN
from texelrt.ops.reuse import refuse
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import agree, elementwise, narrow, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import NOT_AN_APPEND, Tensor, tensor
from texelrt.primitives.types import INT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim


def _parts(x: Tensor, widths: Sequence[Dim]) -> list[Tensor]:
    agree(sum(widths), x.shape[-1], "the widths of the packed tensor and of its parts")
    return [narrow(x, x.rank - 1, sum(widths[:at]), width) for at, width in enumerate(widths)]


def _pick(x: Tensor, axis: int, at: int) -> Tensor:
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return tensor(shape, x.dtype, lambda *i: x[[*i[:axis], at, *i[axis:]]])


def _padding(given: Tensor, shape: Sequence[Dim], penalty: float) -> Mask:
    """Lengths, then perhaps starts; or a flag for each key, perhaps for each query."""
    batch, _, queries, keys = shape
    suits = [(batch,), (2 * batch,), (batch, keys), (batch, 1), (1, keys), (batch, queries, keys)]
    if given.shape not in suits:
        raise InputError(f"a mask of {show(given.shape)} does not suit scores of {show(shape)}")

    def mask(score: Expr, b: Index, h: Index, i: Index, j: Index) -> Expr:
        if given.rank == 3:
            kept = given[b, i, j] > 0
        elif given.rank == 2:
            kept = given[compose.spread(given.shape, (batch, keys), (b, j))] > 0
        else:
            kept = given[b] > j
            if given.size != batch:
                kept &= given[b + batch] <= j
        return ex.select(kept, score, score + penalty)

    return mask


def _masks(
    call: Call, q: Tensor, k: Tensor, past: Dim, padding: Tensor | None, bias: Tensor | None
) -> list[Mask]:
    shape = (*q.shape[:3], k.shape[2])
    masks = [] if bias is None else [added(bias, shape)]
    if padding is not None:
        masks.append(_padding(padding, shape, call.attribute("mask_filter_value", -10000.0)))
    if call.attribute("unidirectional", 0) and q.shape[2] > 1:
        masks.append(band(lambda b: ex.index_value(past), -1, 0))
    return masks


@op("Attention", domain=DOMAIN)
def attention(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
) -> list[Tensor]:
    packed = compose.matmul(x, of_rank(weights, "weights", 2))
    packed = packed if bias is None else elementwise(Expr.__add__, packed, bias)
    return attention_of_packed(call, packed, padding, past, attention_bias)


def attention_of_packed(
    call: Call,
    packed: Tensor,
    padding: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
) -> list[Tensor]:
    refuse(
        do_rotary=call.attribute("do_rotary", 0),
        past_present_share_buffer=call.attribute("past_present_share_buffer", 0),
    )
    widths = call.attribute("qkv_hidden_sizes", None) or [packed.shape[-1] // 3] * 3
    q, k, v = (split_heads(part, call.attribute("num_heads")) for part in _parts(packed, widths))
    if past is not None:
        agree(of_rank(past, "past", 5).shape[0], 2, "the parts of the past")
        k, v = after(_pick(past, 0, 0), k), after(_pick(past, 0, 1), v)
    masks = _masks(call, q, k, past.shape[3] if past else 0, padding, attention_bias)
    y = join_heads(attend(q, k, v, masks, call.attribute("scale", 0) or None).output)
    if not call.wants(1):
        return [y]
    return [y, compose.concat([compose.reshape(part, (1, *part.shape)) for part in (k, v)], 0)]


def _unpacked(x: Tensor, count: int) -> list[Tensor]:
    """[batch, length, heads, count, size] as `count` of [batch, length, heads * size]."""
    batch, length, heads, parts, size = of_rank(x, "a packed input", 5).shape
    agree(parts, count, "the parts of the packed input")
    return [compose.reshape(_pick(x, 3, at), (batch, length, heads * size)) for at in range(count)]


@op("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    call: Call,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
) -> list[Tensor]:
    refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    parts = _unpacked(q, 3) if k is None else [q, *_unpacked(k, 2)] if v is None else [q, k, v]
    if bias is not None:  # keys and values that come in heads have had theirs
        width = parts[0].shape[-1]
        shifts = _parts(of_rank(bias, "bias", 1), [width, width, bias.size - 2 * width])
        parts = [
            elementwise(Expr.__add__, x, shift) if x.rank == 3 else x
            for x, shift in zip(parts, shifts, strict=True)
        ]
    q, k, v = (x if x.rank == 4 else split_heads(x, call.attribute("num_heads")) for x in parts)
    k, v = after(past_key, k), after(past_value, v)
    masks = _masks(call, q, k, past_key.shape[2] if past_key else 0, padding, attention_bias)
    return [join_heads(attend(q, k, v, masks, call.attribute("scale", 0) or None).output), k, v]


def _shared(call: Call, make: Callable[[], Tensor], *sources: Tensor | Dim) -> Tensor:
    """Every layer needs the same places and angles, so they are made once from their sources."""
    held = [x.array if isinstance(x, Tensor) and x.array is not None else x for x in sources]
    key = tuple(str(x) if isinstance(x, int) else id(x) for x in held)
    if key not in call.tracing.memo:
        call.tracing.memo[key] = make(), held
    result: Tensor = call.tracing.memo[key][0]
    return result


def _written(past: Tensor | None, new: Tensor, starts: Tensor, length: Dim) -> Tensor:
    """A cache of `length` places, with `new` at each batch's start and zeros after it."""
    shape = compose.resized(new.shape, 2, length)
    if past is not None and compose.resized(of_rank(past, "the past", 4).shape, 2, length) != shape:
        raise InputError(f"a past of {show(past.shape)} does not suit {show(new.shape)}")

    def element(b: Index, h: Index, j: Index, c: Index) -> Expr:
        step, count = ex.index_value(j) - starts[b], new.shape[2]
        value = ex.select(step < count, new[b, h, ex.lookup(step, count), c], 0.0)
        old = compose.padded(past, (b, h, j, c)) if past and not past.empty else 0.0
        return ex.select(step < 0, old, value)

    return tensor(shape, new.dtype, element)


def _borrowed(past: Tensor, lasts: Tensor) -> Tensor:
    """A cache that another layer wrote, with zeros after each batch's last place."""
    of_rank(past, "the past", 4)
    return tensor(
        past.shape, past.dtype, lambda *at: ex.select(lasts[at[0]] < at[2], 0.0, past[at])
    )


@op("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    call: Call,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *others: Tensor | None,
) -> list[Tensor]:
    refuse(
        **{"an input after head_sink": any(others)},
        sliding_window_cache=call.attribute("sliding_window_cache", 0),
        kv_cache_bit_width=call.attribute("kv_cache_bit_width", 0),
        **{"causal=0": not call.attribute("causal", 1)},
    )
    heads, shared = call.attribute("num_heads"), call.attribute("kv_num_heads")
    if k is None or v is None:
        size = of_rank(q, "query", 3).shape[2] // max(1, heads + 2 * shared)
        q, k, v = _parts(q, [heads * size, shared * size, shared * size])
    q, k, v = split_heads(q, heads), split_heads(k, shared), split_heads(v, shared)
    batch, _, count, _ = q.shape
    total = call.dims(compose.reshape(total_length, ()))[0]
    room = past_key.shape[2] if past_key else 0
    new = agree(k.shape[2], v.shape[2], "the lengths of the keys and values")
    borrows = k.empty and not q.empty  # the past already holds this step's keys and values
    if not borrows:
        agree(new, count, "the lengths of the queries and keys")
    if not count <= total <= room + new:
        raise InputError(f"total_sequence_length must be within {show([count, room + new])}")
    lasts, is_prompt = compose.reshape(last_places, [batch]), total == count

    def start(b: Index) -> Expr:
        value = ex.const(0, "i32") if is_prompt else lasts[b] + (1 - count)
        valid = (lasts[b] >= 0) & (lasts[b] < total) & (value >= 0)
        return ex.require(valid, value, "seqlens_k is out of range")

    starts = _shared(call, lambda: tensor([batch], INT32, start), last_places, total, count)
    if call.attribute("do_rotary", 0):
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        places = positions or _shared(
            call, lambda: tensor([batch, count], INT32, lambda b, i: starts[b] + i), starts
        )
        cos, sin = (_shared(call, partial(rows_at, x, places), x, places) for x in (cos, sin))
        interleaved = call.attribute("rotary_interleaved", 0)
        q, k = (x if x.empty else rotate(x, cos, sin, interleaved) for x in (q, k))

    def follows(b: Index) -> Expr:
        return ex.require(starts[b].eq(ex.index_value(room)), starts[b], NOT_AN_APPEND)

    def cache(past: Tensor | None, x: Tensor) -> Tensor:
        if past and borrows:
            return _borrowed(past, lasts)
        result = _written(past, x, starts, max(total, room))
        if past is None or x.empty or total != room + new:
            return result
        check = _shared(call, lambda: tensor([batch], INT32, follows), starts, room)
        return compose.as_append(result, past, x, 2, check)

    k, v = cache(past_key, k), cache(past_value, v)
    window = call.attribute("local_window_size", -1)
    masks = [] if bias is None else [added(bias, (batch, heads, count, total))]
    masks.append(band(starts.__getitem__, window - 1 if window > 0 else -1, 0))
    if is_prompt:
        masks.append(shorter_than(lambda b: lasts[b] + 1))
    keys, values = (narrow(x, 2, 0, total) for x in (k, v))
    scale, cap = call.attribute("scale", 0) or None, call.attribute("softcap", 0)
    if sinks or call.attribute("smooth_softmax", 0) > 0:
        sinks = sinks or tensor([heads], q.dtype, lambda _: ex.const(0, "f32"))
        check_shape(sinks, [heads], "head_sink")
        keys, values, masks = with_sinks(keys, values, masks, sinks)
    y = attend(q, keys, values, masks, scale, cap).output
    if is_prompt and window > 0:  # padding may have no key in its window
        whole = y
        y = tensor(y.shape, y.dtype, lambda *at: ex.select(lasts[at[0]] < at[2], 0.0, whole[at]))
    return [join_heads(y), k, v]


@op("RotaryEmbedding", domain=DOMAIN, word="rotary")
def rotary_embedding(call: Call, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    refuse(is_packed_batching=call.attribute("is_packed_batching", 0))
    turned = call.attribute("rotary_embedding_dim", 0) or 2 * of_rank(cos, "cos_cache", 2).shape[1]
    heads = of_rank(x, "input", 3, 4)
    if x.rank == 3:
        heads = split_heads(x, call.attribute("num_heads", 0) or x.shape[2] // max(1, turned))
    if positions.rank < 2:  # the first position
        first = compose.reshape(positions, ())
        positions = tensor([1, heads.shape[2]], first.dtype, lambda _, i: first[()] + i)
    cos, sin = (rows_at(table, positions) for table in (cos, sin))
    cos, sin = (narrow(part, 2, 0, min(turned // 2, part.shape[2])) for part in (cos, sin))
    y = rotate(heads, cos, sin, call.attribute("interleaved", 0))
    return y if x.rank == 4 else join_heads(y)
