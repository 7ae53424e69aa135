"""Small models of the usual kinds, with sizes that are left open."""

import numpy as np

from support.graph_tools import normal, parse

WIDTH, WORDS = 32, 50


def encoder():
    """One layer of a sentence encoder, as exporters write MiniLM's."""
    text = """g (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, ?] y) {
        words = Gather (table, ids)
        x = LayerNormalization (words, gain, bias)
        qs = MatMul (x, wq)  qh = Reshape (qs, heads)  q = Transpose <perm = [0, 2, 1, 3]> (qh)
        ks = MatMul (x, wk)  kh = Reshape (ks, heads)  k = Transpose <perm = [0, 2, 3, 1]> (kh)
        vs = MatMul (x, wv)  vh = Reshape (vs, heads)  v = Transpose <perm = [0, 2, 1, 3]> (vh)
        real = Cast <to = 1> (mask)  padding = Sub (one, real)  penalty = Mul (padding, low)
        hidden = Unsqueeze (penalty, middle)
        dots = MatMul (q, k)  scores = Add (dots, hidden)  weights = Softmax (scores)
        mixed = MatMul (weights, v)  back = Transpose <perm = [0, 2, 1, 3]> (mixed)
        joined = Reshape (back, whole)  out = MatMul (joined, wo)  residual = Add (out, x)
        states = LayerNormalization (residual, gain, bias)
        column = Unsqueeze (real, last)  kept = Mul (states, column)
        total = ReduceSum <keepdims = 0> (kept, along)
        count = ReduceSum <keepdims = 0> (column, along)
        y = Div (total, count)
    }"""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((4, WIDTH, WIDTH), np.float32) / np.float32(6)
    integers = {"heads": [0, 0, 2, 16], "whole": [0, 0, WIDTH], "middle": [1, 2], "last": [2]}
    return parse(
        text,
        table=normal(WORDS, WIDTH),
        gain=normal(WIDTH),
        bias=normal(WIDTH) / 2,
        one=np.float32(1),
        low=np.float32(-1e4),
        along=np.array([1]),
        **dict(zip(("wq", "wk", "wv", "wo"), weights, strict=True)),
        **{name: np.array(values) for name, values in integers.items()},
    )


def sentences(batch, length):
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return {"ids": rng.integers(0, WORDS, (batch, length)), "mask": mask.astype(np.int64)}


def convnet():
    text = """g (float[batch, 3, height, width] x) => (float[batch, 6, 1, 1] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, first)  b = Relu (a)
        c = Conv <pads = [1, 1, 1, 1], group = 6> (b, depthwise)  d = Add (c, b)
        e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
        y = GlobalAveragePool (e)
    }"""
    return parse(text, first=normal(6, 3, 3, 3), depthwise=normal(6, 1, 3, 3))
