"""One step of an RNN, a GRU or an LSTM.

A state has the axes: 1, direction, batch, part (hidden, then an LSTM's cell), unit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from texelrt.errors import ModelError
from texelrt.ops.table import Call
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, contraction, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim

# The attribute of an LSTM whose hidden state is rounded to 8 bits before each product.
QUANTIZES = "\0quantizes"
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}

# Each with the defaults of the alpha and the beta that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (fn.relu, ()),
    "tanh": (fn.tanh, ()),
    "sigmoid": (fn.sigmoid, ()),
    "softsign": (lambda x: x / (1 + fn.absolute(x)), ()),
    "softplus": (fn.softplus, ()),
    "leakyrelu": (lambda x, alpha: ex.select(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ex.select(x > alpha, x, 0.0), (1.0,)),
    "elu": (lambda x, alpha: ex.select(x < 0, fn.expm1(x) * alpha, x), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: fn.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: fn.clamp(x * alpha + beta, 0.0, 1.0), (0.2, 0.5)),
}

Read: TypeAlias = Callable[[Index, Index, Index], Expr]


class _Activations:
    def __init__(self, call: Call, ways: int) -> None:
        defaults = _DEFAULTS[call.op_type]
        names = [name.lower() for name in call.attribute("activations", None) or defaults * ways]
        self._each, self._clip = len(defaults), call.attribute("clip", None)
        if len(names) < self._each * ways or not set(names) <= set(_FUNCTIONS):
            raise ModelError(f"activations must be {self._each * ways} of: {', '.join(_FUNCTIONS)}")
        if self._clip is not None and not self._clip > 0:
            raise ModelError(f"clip is {self._clip}, but must be positive")
        given = [iter(call.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]
        self._chosen = [
            (function, list(map(next, given, parameters)))
            for function, parameters in (_FUNCTIONS[name] for name in names[: self._each * ways])
        ]

    def unclipped(self, which: int, way: Index, x: Expr) -> Expr:
        values = [function(x, *more) for function, more in self._chosen[which :: self._each]]
        return ex.select(ex.less(way, 1), values[0], values[-1])

    def __call__(self, which: int, way: Index, x: Expr) -> Expr:
        return self.unclipped(which, way, fn.clamp(x, -self._clip, self._clip) if self._clip else x)


def outer_bias(call: Call, bias: Tensor | None, way: Index, gate: Index) -> Expr:
    """Both biases of a gate, but for the one that a GRU's reset gate multiplies."""
    if bias is None:
        return ex.const(0, "f32")
    gates = bias.shape[1] // 2
    added = ex.less(gate, gates // 3 * 2) if call.attribute("linear_before_reset", 0) else ex.TRUE
    return bias[way, gate] + ex.select(added, bias[way, gate + gates], 0.0)


def advance(call: Call, state: Tensor, drive: Tensor, *weights: Tensor | None) -> Tensor:
    """`drive` is what the input adds to each gate. `weights` are R, B and P."""
    r, bias, peepholes = weights
    assert r is not None
    act = _Activations(call, int(r.shape[0]))

    def hidden(way: Index, item: Index, unit: Index) -> Expr:
        return state[0, way, item, 0, unit]

    read = _rounded(state, hidden) if call.attribute(QUANTIZES, 0) else hidden
    if call.op_type == "GRU":
        return _gru(call, act, state, drive, r, bias, hidden)
    gates = compose.elementwise(Expr.__add__, drive, _product(read, r, state, 0, r.shape[1]))
    if call.op_type == "LSTM":
        return _lstm(call, act, state, gates, peepholes)
    return _state(state, lambda way, item, unit: [act(0, way, gates[way, item, unit])])


def _rounded(state: Tensor, hidden: Read) -> Read:
    """As DynamicQuantizeLinear and DequantizeLinear leave it, for each direction apart."""
    _, ways, batch, _, width = state.shape

    def reach(way: Index, side: Index) -> Expr:
        sign = ex.select(ex.less(side, 1), -1.0, 1.0)
        return fn.maximum(
            ex.reduce("max", [batch, width], lambda *at: hidden(way, *at) * sign), 0.0
        )

    reaches = tensor([ways, 2], FLOAT32, reach)

    def element(way: Index, item: Index, unit: Index) -> Expr:
        span = reaches[way, 0] + reaches[way, 1]
        step = ex.select(span > 0, span / 255, 1.0)
        zero, steps = (
            ex.apply("round", x / step) for x in (reaches[way, 0], hidden(way, item, unit))
        )
        return fn.clamp(steps, -zero, 255 - zero) * step

    rounded = tensor([ways, batch, width], FLOAT32, element)
    return lambda *at: rounded[at]


def _product(read: Read, r: Tensor, state: Tensor, first: Dim, count: Dim) -> Tensor:
    """The share of `count` rows of R, from `first`."""
    return contraction(
        (*state.shape[1:3], count),
        r.dtype,
        [r.shape[2]],
        lambda at, inner: (read(at[0], at[1], inner[0]), r[at[0], at[2] + first, inner[0]]),
    )


def _state(like: Tensor, parts: Callable[[Index, Index, Index], Sequence[Expr]]) -> Tensor:
    def element(_: Index, way: Index, item: Index, part: Index, unit: Index) -> Expr:
        values = parts(way, item, unit)
        return ex.select(ex.less(part, 1), values[0], values[-1])

    return tensor(like.shape, FLOAT32, element)


def _lstm(
    call: Call, act: _Activations, state: Tensor, gates: Tensor, peepholes: Tensor | None
) -> Tensor:
    width = state.shape[-1]

    def parts(way: Index, item: Index, unit: Index) -> list[Expr]:
        def gate(which: int, cell: Expr) -> Expr:
            seen = peepholes[way, unit + which * width] * cell if peepholes else 0.0
            return act(0, way, gates[way, item, unit + which * width] + seen)

        cell = state[0, way, item, 1, unit]
        taken = gate(0, cell)
        kept = 1 - taken if call.attribute("input_forget", 0) else gate(2, cell)
        cell = kept * cell + taken * act(1, way, gates[way, item, unit + 3 * width])
        return [gate(1, cell) * act.unclipped(2, way, cell), cell]

    return _state(state, parts)


def _gru(
    call: Call,
    act: _Activations,
    state: Tensor,
    drive: Tensor,
    r: Tensor,
    bias: Tensor | None,
    hidden: Read,
) -> Tensor:
    width, linear = r.shape[2], call.attribute("linear_before_reset", 0)
    product = _product(hidden, r, state, 0, (3 if linear else 2) * width)
    shape = (*product.shape[:2], width)

    def gate(which: int) -> Tensor:
        def element(way: Index, item: Index, unit: Index) -> Expr:
            at = way, item, unit + which * width
            return act(0, way, drive[at] + product[at])

        return tensor(shape, FLOAT32, element)

    update, reset = gate(0), gate(1)

    def reset_afterwards(way: Index, item: Index, unit: Index) -> Expr:
        shift = bias[way, unit + 5 * width] if bias else 0.0
        return reset[way, item, unit] * (product[way, item, unit + 2 * width] + shift)

    if linear:
        recalled = tensor(shape, FLOAT32, reset_afterwards)
    else:
        kept = tensor(shape, FLOAT32, lambda *at: reset[at] * hidden(*at))
        recalled = _product(lambda *at: kept[at], r, state, 2 * width, width)
    fresh = tensor(
        shape, FLOAT32, lambda *at: act(1, at[0], recalled[at] + drive[*at[:2], at[2] + 2 * width])
    )
    return _state(state, lambda *at: [(1 - update[at]) * fresh[at] + update[at] * hidden(*at)])
