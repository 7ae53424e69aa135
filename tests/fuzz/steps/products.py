"""Steps that multiply matrices."""

import numpy as np

from fuzz.graphs import count, fixed, literal, need
from fuzz.steps.common import FLOAT, partner, replaced, scaled, step


@step(5)
def matmul(g):
    x, other = g.pick(FLOAT, 2), g.dim()
    batch = g.choice([[], [], [d if g.random() < 0.8 else fixed(1) for d in x.dims[:-2]]])
    if g.random() < 0.3:
        left = g.operand([*batch, other, x.dims[-2]], scale=x.dims[-2].max() ** -0.7)
        return g.op("MatMul", [left, x], replaced(x.dims, x.rank - 2, other))
    right = g.operand([*batch, x.dims[-1], other], scale=x.dims[-1].max() ** -0.7)
    return g.op("MatMul", [x, right], [*x.dims[:-1], other])


def _mask(g, keys):
    """It hides any keys but the last."""
    hidden = g.choice([-np.inf, np.finfo(FLOAT).min, -10000])

    def make(shape, run):
        mask = np.where(g.numbers.random(shape) < 0.6, hidden, 0)
        mask[-1:] = 0
        return mask

    return g.feed([keys], FLOAT, make)


@step(2)
def attention(g):
    query = g.pick(FLOAT, 2)
    *batch, length, depth = query.dims
    keys, channels = g.choice([length, g.dim()]), g.choice([depth, g.dim()])
    turn = [*range(len(batch)), query.rank - 1, query.rank - 2]
    key = g.op("Transpose", [g.operand([*batch, keys, depth])], [*batch, depth, keys], perm=turn)
    scores = scaled(g, g.op("MatMul", [query, key], [*batch, length, keys]), 1 / depth.max())
    if g.random() < 0.5:
        scores = g.op("Add", [scores, partner(g, scores)])
    if g.random() < 0.3:
        scores = g.op("Add", [scores, _mask(g, keys)])
    value = g.operand([*batch, keys, channels])
    return g.op("MatMul", [g.op("Softmax", [scores]), value], [*batch, length, channels])


@step(1)
def quantized_matmul(g):
    x, columns = g.pick(FLOAT, 1), g.choice([1, 3, 8, 20])
    depth = literal(x.dims[-1])
    codes = g.constant(g.numbers.integers(-128, 128, (depth, columns)), np.int8)
    scales = g.constant(g.numbers.uniform(0.5, 1, columns) / 64 / depth**0.7, FLOAT)
    weights = g.op("DequantizeLinear", [codes, scales], dtype=FLOAT, axis=1)
    return g.op("MatMul", [x, weights], [*x.dims[:-1], fixed(columns)])


@step(2)
def gemm(g):
    x, columns, flips = g.pick(FLOAT, 2), g.dim(), (g.randint(0, 1), g.randint(0, 1))
    need(x.rank == 2 and (count(x.dims) * columns > 0).all())
    rows, depth = x.dims[:: 1 - 2 * flips[0]]
    right = g.operand([depth, columns][:: 1 - 2 * flips[1]], scale=depth.max() ** -0.7)
    bias = g.choice([None, [], [columns], [rows, fixed(1)], [rows, columns]])
    inputs = [x, right, None if bias is None else g.operand(bias)]
    factors = {"alpha": g.choice([1.0, 0.5]), "beta": g.choice([1.0, -0.5])}
    return g.op("Gemm", inputs, [rows, columns], transA=flips[0], transB=flips[1], **factors)


@step(1)
def with_a_vector(g):
    x, first = g.pick(FLOAT, 1), g.random() < 0.5
    depth = x.dims[-2 if first and x.rank > 1 else -1]
    vector = g.operand([depth], scale=depth.max() ** -0.7)
    return g.tried("MatMul", [vector, x] if first else [x, vector])


@step(1)
def einsum(g):
    x = g.pick(FLOAT, 1)
    need(count(x.dims) > 0)
    mine = "abcdef"[: x.rank]
    dims = dict(zip(mine, x.dims, strict=True)) | {"z": g.dim()}
    need(dims["z"] > 0)
    theirs = g.sample(list(dims), g.randint(1, min(3, len(dims))))
    letters = sorted({*mine, *theirs})
    kept = g.sample(letters, g.randint(max(0, len(letters) - 2), len(letters)))
    need(count([dims[letter] for letter in kept]) <= g.most)
    terms = count([dims[letter] for letter in letters if letter not in kept]).max()
    other = g.operand([dims[letter] for letter in theirs], scale=0.5 / terms)
    return g.tried("Einsum", [x, other], equation=f"{mine},{''.join(theirs)}->{''.join(kept)}")


@step(1)
def integer_matmul(g):
    dims = g.pick(rank=2).dims

    def codes(dims):
        need(count(dims) > 0)
        return g.feed(dims, np.uint8, lambda shape, run: g.numbers.integers(0, 256, shape))

    zeros = [g.constant(g.randrange(256), np.uint8) for _ in range(2)]
    return g.tried("MatMulInteger", [codes(dims), codes([dims[-1], g.dim()]), *zeros])


@step(1)
def recurrent(g):
    x, (name, gates) = g.pick(FLOAT, 3), g.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    need(x.rank == 3 and (x.dims[0] <= 8).all() and (count(x.dims) > 0).all())
    direction, hidden = g.choice(["forward", "reverse", "bidirectional"]), g.choice([1, 3, 4])
    start = [1 + (direction == "bidirectional"), gates * hidden]
    weights = [
        g.constant(g.data([*start, depth], FLOAT, 0.5 / depth))
        for depth in (literal(x.dims[2]), hidden)
    ]
    return g.tried(name, [x, *weights], outputs=2, hidden_size=hidden, direction=direction)
