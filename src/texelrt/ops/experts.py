"""onnxruntime's mixture of experts. A token reads the weights of its own experts only."""

from __future__ import annotations

import math
from collections.abc import Callable

from texelrt.errors import InputError, ModelError
from texelrt.ops.checks import check_shape, choice, of_rank
from texelrt.ops.microsoft import DOMAIN
from texelrt.ops.reuse import refuse
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import elementwise, narrow, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.sorting import argsort
from texelrt.primitives.tensor import Tensor, contraction, tensor
from texelrt.primitives.types import FLOAT32, INT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, hint, product

_ACTIVATIONS: dict[str, Callable[[Expr], Expr] | None] = {
    "relu": fn.relu,
    "gelu": fn.gelu_tanh,
    "silu": lambda x: x * fn.sigmoid(x),
    "identity": lambda x: x,
    "swiglu": None,  # it takes two values
}


@op("MoE", domain=DOMAIN, word="matmul_experts")
def mixture_of_experts(
    call: Call,
    x: Tensor,
    logits: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None = None,
    third: Tensor | None = None,
    third_bias: Tensor | None = None,
) -> Tensor:
    refuse(
        fc3_experts_weights=third or third_bias,
        use_sparse_mixer=call.attribute("use_sparse_mixer", 0),
        swiglu_limit_after_activation=call.attribute("swiglu_limit_after_activation", 0),
    )
    function = choice(call, "activation_type", "relu", _ACTIVATIONS)
    tokens, width = product(of_rank(x, "input", 2, 3).shape[:-1]), x.shape[-1]
    experts = of_rank(down, "fc2_experts_weights", 3).shape[0]
    check_shape(logits, [tokens, experts], "router_probs")
    inner = down.size // max(1, experts * width)
    chosen, shares = _routes(call, logits)
    rows = compose.expand(compose.reshape(x, [tokens, 1, width]), [*chosen.shape, width])
    hidden = _layer(rows, chosen, up, up_bias, experts, inner * (1 if function else 2))
    hidden = elementwise(function, hidden) if function else _swiglu(call, hidden, inner)
    results = _layer(hidden, chosen, down, down_bias, experts, width)
    weighted = tensor(results.shape, FLOAT32, lambda *at: results[at] * shares[at[:2]])
    return compose.reshape(compose.retyped(compose.reduce("add", weighted, [1]), x.dtype), x.shape)


def _routes(call: Call, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares of its result."""
    (tokens, experts), count = logits.shape, call.attribute("k", 1)
    if not 1 <= count <= experts:
        raise InputError(f"k is {count}, but there are {hint(experts)} experts")
    # Of equal experts, onnxruntime takes the last.
    order = argsort(narrow(logits, 1, experts - 1, experts, -1), count, descending=True)
    chosen = tensor([tokens, count], INT32, lambda *at: experts - 1 - order[at])

    def picked(x: Tensor) -> Tensor:
        return tensor(chosen.shape, FLOAT32, lambda t, k: x[t, ex.lookup(chosen[t, k], experts)])

    if call.attribute("normalize_routing_weights", 0):
        return chosen, compose.softmax(picked(logits), [1])
    return chosen, picked(compose.softmax(logits, [1]))


def _layer(
    x: Tensor, chosen: Tensor, weights: Tensor, bias: Tensor | None, experts: Dim, width: Dim
) -> Tensor:
    depth = x.shape[2]
    # Older files swap the last two sizes, and hold the same bytes.
    if weights.shape not in ((experts, width, depth), (experts, depth, width)):
        raise InputError(
            f"weights of {show(weights.shape)} are not {show([experts, width, depth])}"
        )
    weights = compose.reshape(weights, [experts, width, depth])
    check_shape(bias, [experts, width], "a bias")

    def expert(at: tuple[Index, ...]) -> Index:
        return ex.lookup(chosen[at[:2]], experts)

    y = contraction(
        (*chosen.shape, width),
        x.dtype,
        [depth],
        lambda at, summed: (x[at[:2] + summed], weights[expert(at), at[2], summed[0]]),
    )
    return tensor(y.shape, y.dtype, lambda *at: y[at] + bias[expert(at), at[2]]) if bias else y


def _swiglu(call: Call, both: Tensor, inner: Dim) -> Tensor:
    fusion = call.attribute("swiglu_fusion", 0)
    if fusion not in (1, 2):
        raise ModelError("swiglu needs swiglu_fusion 1 or 2, or fc3_experts_weights")
    second, step = (1, 2) if fusion == 1 else (inner, 1)
    alpha, beta = call.attribute("activation_alpha", 1.0), call.attribute("activation_beta", 0.0)
    limit = call.attribute("swiglu_limit", math.inf)

    def value(gate: Expr, linear: Expr) -> Expr:
        gate = fn.minimum(gate, limit)
        return gate * fn.sigmoid(gate * alpha) * (fn.clamp(linear, -limit, limit) + float(beta))

    return elementwise(value, *(narrow(both, 2, start, inner, step) for start in (0, second)))
