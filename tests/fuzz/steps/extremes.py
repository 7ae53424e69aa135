"""Steps that go far from 1 and come back: large values, long sums and cancellations."""

import numpy as np

from fuzz.graphs import count, fixed, need
from fuzz.steps.common import FLOAT, scaled, step


def _product(g, x, columns):
    right = g.operand([x.dims[-1], columns], scale=0.99 * x.dims[-1].max() ** -0.7)
    return g.op("MatMul", [x, right], [*x.dims[:-1], columns])


@step(3)
def magnified(g):
    x, size = g.pick(FLOAT, 2), 2.0 ** g.choice([12, 14, 15, 16, 20, 40])
    need(count(x.dims) > 0)
    y = _product(g, scaled(g, x, size), g.choice([x.dims[-1], g.dim()]))
    if g.random() < 0.5:
        y = g.op("Add", [y, _product(g, g.op("Relu", [y]), y.dims[-1])])
    if g.random() < 0.6:
        return scaled(g, y, 1 / size)
    gain = g.operand(y.dims[-1:], scale=0.5)
    return g.op("LayerNormalization", [y, gain], epsilon=size**2 / 4)


@step(4)
def long_statistic(g):
    """Its terms come from a product, and their squares or their sum pass a half's range."""
    x, size, most = g.pick(FLOAT), g.choice([1, 100, 2000]), g.most
    need(g.long)
    g.most = 70_000
    try:
        rows = np.array(g.choices([4100, 4500, 8200], k=4)) if g.changes else fixed(4100)
        y = _product(g, g.operand([rows, fixed(3)], scale=size), fixed(g.choice([4, 5, 8])))
        name = g.choice(["Mean", "L2", "norm"])
        if name == "norm":
            gain = g.constant(np.ones(1), FLOAT)
            y = g.op("Unsqueeze", [y, g.ints([0, 1])], [fixed(1), fixed(1), *y.dims])
            y = g.op("InstanceNormalization", [y, gain, gain], epsilon=0.25)
            name, factor = "Max", 1
        elif name == "Mean":
            y, factor = g.op("Mul", [y, y]), size**-2
        else:
            factor = 1 / (150 * size)
        total = g.op(f"Reduce{name}", [y], [], keepdims=0)
    finally:
        g.most = most
    return g.op("Add", [x, scaled(g, total, factor)])


@step(2)
def cancellation(g):
    """Each is right only in the order in which it is written."""
    x, kind = g.feed(g.pick().dims), g.choice(["rounding", "epsilon", "absorbed", "range"])
    if kind in ("rounding", "absorbed"):
        large = g.constant(
            g.choice([3 * 2.0**21, 3 * 2.0**22]) if kind == "rounding" else 1e30, FLOAT
        )
        return g.op("Sub", [g.op("Add", [x, large]), large])
    tiny = g.constant(g.choice([1e-8, 1e-12]), FLOAT)
    if kind == "epsilon":
        rest = g.op("Sub", [g.constant(2, FLOAT), x], x.dims)
        return scaled(g, g.op("Log", [g.op("Add", [rest, tiny])]), 0.1)
    low = g.op("Min", [x, g.feed(x.dims)])
    width = g.op("Sub", [x, low])
    return g.op("Div", [width, g.op("Add", [width, tiny])])
