"""Random sizes under random schedules, where every neighbouring batch is NaN.

A read past an edge gives a wrong answer only if it finds such a value, even when its weight is 0.
"""

import random

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import floats, model_of, relative_error
from support.profiles import DEVICES, simulated

from texelrt.kernels.compute import ComputeTarget

LIMITS = {"f32": 1e-5, "f16": 3e-3}
SIZES = (1, 2, 5, 8, 16, 24, 32, 33, 48, 64, 70, 96, 136)


def attention(rng):
    queries, keys = rng.choice([1, 1, *SIZES]), rng.choice([*SIZES, 264, 288, 320])
    size, outputs, shared = rng.choice(SIZES[2:]), rng.choice(SIZES), rng.choice([1, 2])
    feeds = {"q": floats(3, 2, queries, size), "k": floats(3, shared, keys, size, seed=1)}
    feeds["v"], causal = floats(3, shared, keys, outputs, seed=2), rng.random() < 0.4
    q, k, v = (x[1].astype(np.float64) for x in feeds.values())
    seen = (np.arange(keys) <= np.arange(queries)[:, None]) | (not causal)
    if rng.random() < 0.4:
        feeds["mask"] = np.arange(keys) < np.full((3, 1, queries, 1), rng.randint(1, keys))
        seen = seen & feeds["mask"][1]
    powers = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(size)) * seen
    node = helper.make_node("Attention", list(feeds), ["y"], is_causal=causal)
    return node, feeds, powers / powers.sum(axis=2, keepdims=True) @ v


def product(rng):
    rows, depth, columns = (rng.choice(SIZES) for _ in range(3))
    feeds = {"a": floats(3, rows, depth), "b": floats(3, depth, columns, seed=1)}
    want = feeds["a"][1].astype(np.float64) @ feeds["b"][1]
    return helper.make_node("MatMul", list(feeds), ["y"]), feeds, want


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("case", [attention, product])
def test_only_its_own_batch_reaches_a_result(monkeypatch, case, seed):
    rng = random.Random(seed)
    (node, feeds, want), device = case(rng), DEVICES[rng.choice(list(DEVICES))]
    precision, rank, is_free = rng.choice(list(LIMITS)), rng.randrange(12), rng.random() < 0.4
    for x in feeds.values():
        x[::2] = np.nan if x.dtype.kind == "f" else x[::2]
    free = {name: [None] * (x.ndim - 1) + [x.shape[-1]] for name, x in feeds.items()}
    model = model_of([node], feeds, opset=23, shapes=free if is_free else None)
    monkeypatch.setattr(
        ComputeTarget, "choose", lambda t, kernel: t.choices(kernel)[: rank + 1][-1]
    )
    with simulated(model, device, precision=precision) as session:
        assert relative_error(session.run(None, feeds)[0][1], want) < LIMITS[precision]
