"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable

from texelrt.errors import InputError
from texelrt.ops.checks import check_broadcasts, choice
from texelrt.ops.table import Call, op
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import elementwise, show
from texelrt.primitives.expr import Expr, const, fma, select
from texelrt.primitives.tensor import Tensor


def activation(name: str, function: Callable[..., Expr], **defaults: float) -> None:
    """`function` takes the element, and each attribute in `defaults` by its name."""

    @op(name, word="unary_{}")
    def lower(call: Call, x: Tensor) -> Tensor:
        attributes = {key: call.attribute(key, value) for key, value in defaults.items()}
        return elementwise(lambda value: function(value, **attributes), x)


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return fn.clamp(fma(x, alpha, beta), 0.0, 1.0)


def _elu(x: Expr, alpha: float) -> Expr:
    return select(x < 0, alpha * fn.expm1(x), x)


def _celu(x: Expr, alpha: float) -> Expr:
    return select(x < 0, alpha * fn.expm1(fn.divide(x, const(alpha, "f32"))), x)


def _swish(x: Expr, alpha: float) -> Expr:
    return x * fn.sigmoid(x * alpha)


def _shrink(x: Expr, lambd: float, bias: float) -> Expr:
    real = x.cast("f32")
    if x.type == "f32" or not bias.is_integer():
        lowered, raised = (real - bias).cast(x.type), (real + bias).cast(x.type)
    else:
        lowered, raised = x - bias, x + bias
    return select(real < -lambd, raised, select(real > lambd, lowered, 0))


activation("Relu", fn.relu)
activation("Sigmoid", fn.sigmoid)
activation("Tanh", fn.tanh)
activation("Softplus", fn.softplus)
activation("Mish", fn.mish)
activation("Softsign", lambda x: fn.divide(x, 1 + fn.absolute(x)))
activation("LeakyRelu", lambda x, alpha: select(x < 0, x * alpha, x), alpha=0.01)
activation("ThresholdedRelu", lambda x, alpha: select(x > alpha, x, 0), alpha=1.0)
activation("HardSigmoid", _hard_sigmoid, alpha=0.2, beta=0.5)
activation("HardSwish", lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5))
activation("Elu", _elu, alpha=1.0)
activation("Selu", lambda x, alpha, gamma: gamma * _elu(x, alpha), alpha=1.6732632, gamma=1.050701)
activation("Celu", _celu, alpha=1.0)
activation("Swish", _swish, alpha=1.0)
activation("Shrink", _shrink, lambd=0.5, bias=0.0)


def _gelu(call: Call) -> Callable[[Expr], Expr]:
    return choice(call, "approximate", "none", {"none": fn.gelu, "tanh": fn.gelu_tanh})


@op("Gelu", word="unary_{}")
def gelu(call: Call, x: Tensor) -> Tensor:
    return elementwise(_gelu(call), x)


@op("PRelu", word="binary_{}")
def prelu(call: Call, x: Tensor, slope: Tensor) -> Tensor:
    check_broadcasts(slope, x, "the slope")
    return elementwise(lambda value, factor: select(value < 0, value * factor, value), x, slope)


def _gated(function: Callable[[Expr], Expr], gate: Tensor, values: Tensor) -> Tensor:
    if gate.shape != values.shape:
        raise InputError(f"the shapes {show(gate.shape)} and {show(values.shape)} differ")
    return elementwise(lambda a, b: function(a) * b, gate, values)


@op("GeGLU", word="binary_{}")
def geglu(call: Call, gate: Tensor, values: Tensor) -> Tensor:
    return _gated(_gelu(call), gate, values)


@op("SwiGLU", word="binary_{}")
def swiglu(call: Call, gate: Tensor, values: Tensor) -> Tensor:
    return _gated(lambda x: _swish(x, call.attribute("alpha", 1.0)), gate, values)
