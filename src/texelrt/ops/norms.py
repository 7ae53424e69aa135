"""Normalizations and softmax. Fusion makes most of them one kernel."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from texelrt.errors import InputError, ModelError, UnsupportedError
from texelrt.ops import moments
from texelrt.ops.casts import cast
from texelrt.ops.checks import check_broadcasts, check_rank, choice, distinct_axes, result_dtype
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import axis_of, elementwise, retyped, show
from texelrt.primitives.expr import Expr, apply, select
from texelrt.primitives.tensor import Map, Need, Tensor, tensor
from texelrt.primitives.types import FLOAT32, DType
from texelrt.sizes.index import Index, flatten, unflatten
from texelrt.sizes.size import Dim, exact_quotient, hint, same


def _softmax_axes(call: Call, x: Tensor) -> Sequence[int]:
    if call.opset >= 13:
        return [axis_of(call.attribute("axis", -1), x.rank)]
    return range(axis_of(call.attribute("axis", 1), x.rank), x.rank)


@op("Softmax")
def softmax(call: Call, x: Tensor) -> Tensor:
    return compose.softmax(x, _softmax_axes(call, x))


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = compose.reduce("peak", compose.needing(Need.LOGIT, x), axes)
    shifted = elementwise(operator.sub, x, peak, dtype=FLOAT32)
    logarithm = elementwise(fn.log, compose.reduce("add", shifted, axes, before=fn.decay))
    return elementwise(operator.sub, shifted, logarithm, dtype=x.dtype)


@op("LogSoftmax")
def log_softmax_op(call: Call, x: Tensor) -> Tensor:
    return log_softmax(x, _softmax_axes(call, x))


def _mean_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    return compose.mean(elementwise(lambda value: value * value, x, dtype=FLOAT32), axes)


def _centred(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The deviations and the mean. A variance made from these suffers no cancellation."""
    mean = compose.mean(x, axes)
    return elementwise(operator.sub, x, mean, dtype=FLOAT32), mean


def _inverse_root(call: Call, variance: Tensor) -> Tensor:
    epsilon = call.attribute("epsilon", 1e-5)
    return elementwise(lambda value: apply("rsqrt", value + epsilon), variance, dtype=FLOAT32)


def _affine(x: Tensor, inverse: Tensor, scale: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    check_broadcasts(scale, x, "the scale")
    scaled = elementwise(operator.mul, x, inverse, dtype=FLOAT32)
    if bias is None:
        return elementwise(operator.mul, scaled, scale, dtype=dtype)
    check_broadcasts(bias, x, "the bias")
    return elementwise(ex.fma, scaled, scale, bias, dtype=dtype)


def _trailing_axes(call: Call, x: Tensor) -> range:
    return range(axis_of(call.attribute("axis", -1), x.rank), x.rank)


@op("LayerNormalization", word="layer_norm")
def layer_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    axes = _trailing_axes(call, x)
    centred, mean = _centred(x, axes)
    inverse = _inverse_root(call, _mean_square(centred, axes))
    y = _affine(centred, inverse, scale, bias, x.dtype)
    if not (call.wants(1) or call.wants(2)):
        return [y]
    stash = result_dtype(call, "stash_type", FLOAT32)
    return [y, cast(mean, stash), cast(inverse, stash)]


@op("RMSNormalization", word="rms_norm")
def rms_norm(call: Call, x: Tensor, scale: Tensor) -> Tensor:
    inverse = _inverse_root(call, _mean_square(x, _trailing_axes(call, x)))
    return _affine(x, inverse, scale, None, scale.dtype)


def _per_channel(parameter: Tensor, channels: Sequence[Dim], rank: int) -> Tensor:
    """A parameter of the shape `channels`, set to broadcast from axis 1."""
    if parameter.shape != tuple(channels):
        raise InputError(f"a parameter has the shape {show(parameter.shape)}, not {show(channels)}")
    return compose.reshape(parameter, [*channels, *[1] * (rank - 1 - len(channels))][: rank - 1])


def _in_groups(call: Call, x: Tensor, groups: Dim, scale: Tensor, bias: Tensor) -> Tensor:
    """The parameters are vectors, with a value for each channel or for each group."""
    if x.empty:
        return x
    epsilon, channels = call.attribute("epsilon", 1e-5), x.shape[1]
    mean, inverse = moments.of_groups(
        x, groups, lambda variance: apply("rsqrt", variance + epsilon), call.tracing.has_teams
    )

    def element(n: Index, c: Index, *pixel: Index) -> Expr:
        group, own = c // (channels // groups), c // (channels // scale.size)
        scaled = (x[[n, c, *pixel]] - mean[n, group]) * inverse[n, group]
        if _is_all(scale, 1) and _is_all(bias, 0):  # as in an exported group norm
            return scaled
        return ex.fma(scaled, scale[own], bias[own])

    return tensor(x.shape, x.dtype, element)


def _is_all(x: Tensor, value: float) -> bool:
    return x.array is not None and bool((x.array == value).all())


def _before_grouping(x: Tensor) -> Tensor:
    """Exporters write a group norm as the instance norm of a reshaped tensor. This undoes that,
    since the channels of the original are what lies side by side in memory."""
    source = x.source
    if not isinstance(source, Map) or source.value.op != "load":
        return x
    load: Expr = source.value
    whole: Tensor = load.data
    place = flatten(list(map(Index.of, source.variables)), x.shape)
    is_reshape = same(whole.size, x.size) and [*load.indices] == [*unflatten(place, whole.shape)]
    if not is_reshape or whole.rank < 3 or not same(whole.shape[0], x.shape[0]):
        return x
    return whole if exact_quotient(whole.shape[1], x.shape[1]) is not None else x


@op("InstanceNormalization", word="instance_norm")
def instance_norm(call: Call, x: Tensor, *parameters: Tensor) -> Tensor:
    check_rank(x, "the input", 2)
    scale, bias = (_per_channel(p, x.shape[1:2], 2) for p in parameters)
    return compose.reshape(_in_groups(call, _before_grouping(x), x.shape[1], scale, bias), x.shape)


@op("GroupNormalization", word="group_norm")
def group_norm(call: Call, x: Tensor, *parameters: Tensor) -> Tensor:
    check_rank(x, "the input", 2)
    channels, groups = x.shape[1], call.attribute("num_groups")
    if groups < 1 or channels % groups:
        raise InputError(f"{hint(channels)} channels do not make {groups} groups")
    # Until opset 21 a whole group had one scale and one bias.
    count = channels if call.opset >= 21 else groups
    return _in_groups(call, x, groups, *(_per_channel(p, [count], 2) for p in parameters))


@op("BatchNormalization", word="batch_norm")
def batch_norm(call: Call, x: Tensor, *parameters: Tensor) -> list[Tensor]:
    check_rank(x, "the input", 1)
    if call.opset < 14 and any(map(call.wants, range(1, 5))):
        raise UnsupportedError("training has no GPU form before opset 14")
    channels = (x.shape[1:2] if call.attribute("spatial", 1) else x.shape[1:]) or (1,)
    scale, bias, mean, variance = (_per_channel(p, channels, x.rank) for p in parameters)
    running = []
    if call.attribute("training_mode", 0):
        axes = [0, *range(2, x.rank)]
        centred, mean = _centred(x, axes)
        variance = _mean_square(centred, axes)
        running = [_running(call, parameters[2], mean), _running(call, parameters[3], variance)]
    gain = elementwise(operator.mul, _inverse_root(call, variance), scale)
    y = elementwise(lambda value, middle, factor: (value - middle) * factor, x, mean, gain)
    return [elementwise(operator.add, y, bias), *running]


def _running(call: Call, before: Tensor, current: Tensor) -> Tensor:
    momentum, current = call.attribute("momentum", 0.9), compose.reshape(current, before.shape)
    return elementwise(lambda old, new: old * momentum + new * (1 - momentum), before, current)


@op("MeanVarianceNormalization", word="mean_variance_norm")
def mean_variance_norm(call: Call, x: Tensor) -> Tensor:
    axes = distinct_axes(call.attribute("axes", [0, 2, 3]) or range(x.rank), x.rank)
    centred, epsilon = _centred(x, axes)[0], call.attribute("epsilon", 1e-9)
    spread = elementwise(lambda value: fn.sqrt(value) + epsilon, _mean_square(centred, axes))
    return elementwise(fn.divide, centred, spread, dtype=x.dtype)


@op("LpNormalization", word="lp_norm")
def lp_norm(call: Call, x: Tensor) -> Tensor:
    axes = [axis_of(call.attribute("axis", -1), x.rank)]
    squares = choice(call, "p", 2, {1: False, 2: True})
    # Bringing the largest element near 1 keeps the sum from overflowing or vanishing.
    factor = elementwise(_inverse_power_of_two, compose.reduce("peak", x, axes, True, fn.absolute))
    scaled = elementwise(operator.mul, x, factor, dtype=FLOAT32)
    total = compose.reduce(
        "add", scaled, axes, True, lambda v: v * v if squares else fn.absolute(v)
    )
    norm = elementwise(fn.sqrt, total) if squares else total
    result = elementwise(lambda v, n: v / select(fn.magnitude_bits(n).eq(0), 1.0, n), scaled, norm)
    return retyped(result, x.dtype)


def _inverse_power_of_two(x: Expr) -> Expr:
    return ((254 - apply("min", fn.magnitude_bits(x) >> 23, 253)) << 23).bitcast("f32")


@op("LRN")
def local_response_norm(call: Call, x: Tensor) -> Tensor:
    check_rank(x, "the input", 2)
    size, bias = call.attribute("size"), call.attribute("bias", 1.0)
    alpha, beta = call.attribute("alpha", 1e-4), call.attribute("beta", 0.75)
    if size < 1:
        raise ModelError(f"size is {size}, but must be positive")
    before, after = min((size - 1) // 2, x.shape[1]), min(size // 2, x.shape[1])

    def element(*at: Index) -> Expr:
        def square(step: Index) -> Expr:
            value = compose.padded(x, compose.replaced(at, 1, at[1] + step - before))
            return value * value

        total = ex.reduce("add", [before + 1 + after], square)
        return x[at] * fn.power(bias + alpha / size * total, ex.const(-beta, "f32"))

    return tensor(x.shape, x.dtype, element)
