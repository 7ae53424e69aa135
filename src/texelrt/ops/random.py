"""Random numbers: a hash of the seed, the run's number and the element's position."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from texelrt.errors import InputError, ModelError, UnsupportedError
from texelrt.ops.casts import cast
from texelrt.ops.checks import of_rank, result_dtype, single
from texelrt.ops.reductions import position_of
from texelrt.ops.table import Call, op
from texelrt.primitives import compose, trigonometry, types
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import elementwise
from texelrt.primitives.expr import Expr, apply
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import BOOL, FLOAT32, INT32
from texelrt.sizes.index import Index, flatten
from texelrt.sizes.size import Dim

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def _threefry(a: Expr, b: Expr, key: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Threefry-2x32 with 13 rounds, from Salmon and others, "Parallel random numbers" (2011)."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    for step in range(13):
        if step % 4 == 0:
            a, b = a + keys[step // 4 % 3], b + (keys[(step // 4 + 1) % 3] + step // 4)
        turn = _ROTATIONS[step % 8]
        a = a + b
        b = (b << turn | b >> (32 - turn)) ^ a
    return a, b


def _drawn(call: Call, shape: Sequence[Dim], function: Callable[[Expr, Expr], Expr]) -> Tensor:
    """`function` of two independent numbers between 0 and 1, which are neither."""
    seed = call.attribute("seed", None)
    state, stream = call.tracing.draw(call.node if seed is not None else None)
    first = state[1] if seed is None else ex.const(seed, "f32").bitcast("u32")

    def element(*at: Index) -> Expr:
        position = ex.const(flatten(at, shape), "u32")
        words = _threefry(position, state[0], (first, ex.const(stream, "u32")))
        return function(*((word >> 8 | 1).cast("f32") * 2.0**-24 for word in words))

    return tensor(shape, FLOAT32, element)


def _floats(call: Call, like: Tensor | None, function: Callable[[Expr, Expr], Expr]) -> Tensor:
    dtype = result_dtype(call, "dtype", like.dtype if like else FLOAT32)
    if not types.is_float(dtype):
        raise ModelError(f"it draws floats, not {dtype}")
    return cast(_drawn(call, like.shape if like else call.attribute("shape"), function), dtype)


@op("RandomUniform", "RandomUniformLike")
def uniform(call: Call, like: Tensor | None = None) -> Tensor:
    low, high = call.attribute("low", 0.0), call.attribute("high", 1.0)
    return _floats(call, like, lambda u, _: low + u * (high - low))


@op("RandomNormal", "RandomNormalLike")
def normal(call: Call, like: Tensor | None = None) -> Tensor:
    mean, scale = call.attribute("mean", 0.0), call.attribute("scale", 1.0)

    def box_muller(u: Expr, v: Expr) -> Expr:
        radius = apply("sqrt", -2 * fn.log(u)) * float(scale)
        return radius * trigonometry.cos(v * math.tau) + float(mean)

    return _floats(call, like, box_muller)


@op("Bernoulli")
def bernoulli(call: Call, chances: Tensor) -> Tensor:
    draws = _drawn(call, chances.shape, lambda u, _: u)
    hits = elementwise(lambda draw, chance: draw < chance, draws, chances, dtype=BOOL)
    return cast(hits, result_dtype(call, "dtype", chances.dtype))


@op("Multinomial")
def multinomial(call: Call, logits: Tensor) -> Tensor:
    """The largest logit after adding Gumbel noise is a sample of their softmax."""
    of_rank(logits, "the input", 2)
    (batch, classes), samples = logits.shape, call.attribute("sample_size", 1)
    noise = _drawn(call, [batch, samples, classes], lambda u, _: -fn.log(-fn.log(u)))
    scores = tensor(noise.shape, FLOAT32, lambda n, s, c: logits[n, c] + noise[n, s, c])
    chosen = compose.reshape(position_of(scores, 2), [batch, samples])
    return cast(chosen, result_dtype(call, "dtype", INT32))


@op("Dropout")
def dropout(
    call: Call, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> list[Tensor]:
    if training is not None and call.ints(single(training, "training_mode"))[0]:
        share = 0.5 if ratio is None else call.floats(single(ratio, "the ratio"))[0]
        if not 0 <= share < 1:
            raise InputError(f"the ratio is {share}, but must be from 0 to below 1")
        if share:
            raise UnsupportedError("training has no GPU form")
    mask = tensor(x.shape, BOOL, lambda *_: ex.TRUE)
    return [x, mask if call.opset >= 10 else cast(mask, x.dtype)]
