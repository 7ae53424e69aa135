"""The table of steps, and what they share."""

import numpy as np

from fuzz.graphs import fixed

FLOAT = np.float32
STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def replaced(dims, axis, *new):
    return [*dims[:axis], *new, *dims[axis + 1 :]]


def broadcastable(g, x):
    if g.random() < 0.5:
        return x.dims
    return [d if g.random() < 0.6 else fixed(1) for d in x.dims[g.randint(0, x.rank) :]]


def partner(g, x):
    return g.operand(broadcastable(g, x), x.dtype)


def scaled(g, x, factor):
    return g.op("Mul", [x, g.constant(factor, FLOAT)])
