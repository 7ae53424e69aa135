"""The fused ops that onnxruntime's optimizer leaves in a model, taken apart again."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.errors import ModelError, UnsupportedError
from texelrt.ops.attention import rows_at
from texelrt.ops.checks import of_rank
from texelrt.ops.reuse import standard, standard_outputs
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import axis_of, elementwise
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, constant, tensor
from texelrt.primitives.types import FLOAT32, INT32

DOMAIN = "com.microsoft"
# The activations that a product may carry, with the names of their parameters.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}
# Those that ONNX has dropped. Each is alpha * function(beta * x).
_SCALED = {"ParametricSoftplus": fn.softplus, "ScaledTanh": fn.tanh}


def plus(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        x = x if other is None else elementwise(Expr.__add__, x, other)
    return x


@op("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN, word="gelu")
def gelu(call: Call, x: Tensor, bias: Tensor | None = None) -> Tensor:
    kind = "tanh" if call.op_type == "FastGelu" else "none"
    return standard(call, "Gelu", plus(x, bias), approximate=kind)


@op("QuickGelu", domain=DOMAIN, word="quick_gelu")
def quick_gelu(call: Call, x: Tensor) -> Tensor:
    return elementwise(lambda value: value * fn.sigmoid(value * call.attribute("alpha", 1.702)), x)


@op("BiasSplitGelu", domain=DOMAIN, word="gelu")
def bias_split_gelu(call: Call, x: Tensor, bias: Tensor) -> Tensor:
    whole, half = plus(of_rank(x, "X", 3), bias), x.shape[2] // 2
    value, gate = (compose.narrow(whole, 2, start, half) for start in (0, half))
    return elementwise(Expr.__mul__, value, standard(call, "Gelu", gate))


def _rms_norm(x: Tensor, gain: Tensor, axis: int, epsilon: float) -> list[Tensor]:
    squares = elementwise(lambda value: value * value, x, dtype=FLOAT32)
    mean = compose.mean(squares, range(axis_of(axis, x.rank), x.rank))
    inverse = elementwise(lambda value: ex.apply("rsqrt", value + epsilon), mean)
    return [elementwise(lambda g, value, factor: value * factor * g, gain, x, inverse), inverse]


@op("SimplifiedLayerNormalization", word="rms_norm")
@op("SimplifiedLayerNormalization", domain=DOMAIN, word="rms_norm")
def simplified_layer_norm(call: Call, x: Tensor, gain: Tensor) -> list[Tensor]:
    return _rms_norm(x, gain, call.attribute("axis", -1), call.attribute("epsilon", 1e-5))


@op("SkipSimplifiedLayerNormalization", domain=DOMAIN, word="rms_norm")
def skip_simplified_layer_norm(
    call: Call, x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None
) -> list[Tensor | None]:
    total = plus(x, bias, skip)
    y, inverse = _rms_norm(total, gain, -1, call.attribute("epsilon", 1e-12))
    return [y, None, inverse, total]


@op("SkipLayerNormalization", domain=DOMAIN, word="layer_norm")
def skip_layer_norm(
    call: Call,
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
) -> list[Tensor]:
    total, epsilon = plus(x, bias, skip), call.attribute("epsilon", 1e-12)
    outputs = standard_outputs(call, "LayerNormalization", 3, total, gain, shift, epsilon=epsilon)
    return [*outputs, total]


@op("EmbedLayerNormalization", domain=DOMAIN, word="layer_norm")
def embed_layer_norm(
    call: Call,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> list[Tensor]:
    batch, length = of_rank(ids, "input_ids", 2).shape
    positions = positions or tensor([length], INT32, ex.index_value)
    segment = rows_at(segments, segment_ids) if segments and segment_ids else None
    total = plus(rows_at(words, ids), rows_at(places, positions), segment)
    epsilon = call.attribute("epsilon", 1e-12)
    y = standard(call, "LayerNormalization", total, gain, shift, epsilon=epsilon)
    if mask is None:
        return [y, tensor([batch], INT32, lambda _: ex.const(0, "i32")), total]
    kept = of_rank(mask, "mask", 2)
    return [y, compose.reduce("add", kept, [1], False, lambda x: x.eq(1).cast(x.type)), total]


@op("FusedMatMul", "TransposeMatMul", domain=DOMAIN, word="matmul")
def fused_matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    def turned(x: Tensor, side: str) -> Tensor:
        axes = list(range(x.rank))
        if call.attribute(f"transBatch{side}", 0) and x.rank > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        if call.attribute(f"trans{side}", 0):
            axes[-2:] = axes[-2:][::-1]
        return compose.transpose(x, axes)

    product = compose.matmul(turned(a, "A"), turned(b, "B"))
    return elementwise(lambda value: value * call.attribute("alpha", 1.0), product)


def _parameter_names(call: Call) -> tuple[str, ...]:
    name = call.attribute("activation", "")
    if name and name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS.get(name, ())


def activated(call: Call, x: Tensor, parameters: Sequence[float | None]) -> Tensor:
    name, names = call.attribute("activation", ""), _parameter_names(call)
    given = {key: value for key, value in zip(names, parameters, strict=False) if value is not None}
    if len(given) < len(names):
        raise ModelError(f"the activation {name!r} takes {' and '.join(names)}")
    if name in _SCALED:
        return elementwise(lambda value: _SCALED[name](value * given["beta"]) * given["alpha"], x)
    if name == "Clip":
        return standard(call, name, x, *(constant(bound, x.dtype) for bound in given.values()))
    return standard(call, name, x, **given) if name else x


def own_attributes(call: Call) -> dict[str, object]:
    return {k: v for k, v in call.node.attributes.items() if not k.startswith("activation")}


@op("FusedConv", domain=DOMAIN, word="conv")
def fused_conv(
    call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    y = plus(standard(call, "Conv", x, w, bias, **own_attributes(call)), residual)
    return activated(call, y, call.attribute("activation_params", []))


@op("FusedGemm", domain=DOMAIN, word="matmul_gemm")
def fused_gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    given = [call.attribute(f"activation_{name}", None) for name in _parameter_names(call)]
    y = standard(call, "Gemm", a, b, c, **own_attributes(call))
    return activated(call, y, given)
