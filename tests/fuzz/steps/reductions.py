"""Steps that reduce, scan, normalize or sort along axes."""

import numpy as np

from fuzz.graphs import count, fixed, literal, need
from fuzz.steps.common import FLOAT, replaced, scaled, step


@step(5)
def reduce(g):
    x, keep = g.pick(FLOAT, 1), g.randint(0, 1)
    axes, name = g.sample(range(x.rank), g.randint(1, x.rank)), g.choice(["Mean", "Sum", "Max"])
    need([name == "Sum" or (x.dims[axis] > 0).all() for axis in axes])
    # Over more terms than this, onnxruntime's own rounding passes the tolerance.
    need(name == "Max" or count([x.dims[axis] for axis in axes]) <= 12_000)
    dims = [fixed(1) if a in axes else d for a, d in enumerate(x.dims) if keep or a not in axes]
    y = g.op(f"Reduce{name}", [x, g.ints(axes)], dims, exact=name == "Max", keepdims=keep)
    if name == "Sum":
        y = scaled(g, y, 1 / count([x.dims[axis] for axis in axes]).max())
    return g.op("Sub", [x, y]) if keep and g.random() < 0.5 else y


@step(1)
def arg_max(g):
    x = g.pick(FLOAT, 1)
    need(x.exact & (count(x.dims) > 0))
    axis = g.randrange(x.rank)
    return g.op("ArgMax", [x], replaced(x.dims, axis), np.int64, axis=axis, keepdims=0)


@step(1)
def running_sum(g):
    x = g.pick(FLOAT, 1)
    axis = g.randrange(x.rank)
    y = g.op("CumSum", [x, g.ints(axis)], reverse=g.randint(0, 1), exclusive=g.randint(0, 1))
    return scaled(g, y, 1 / x.dims[axis].max())


@step(2)
def softmax(g):
    x = g.pick(FLOAT, 1)
    return g.op(g.choice(["Softmax", "LogSoftmax"]), [x], axis=g.randrange(x.rank))


@step(2)
def layer_norm(g):
    x = g.pick(FLOAT, 1)
    axis = g.choice([x.rank - 1, g.randrange(x.rank)])
    parameters = [g.operand(x.dims[axis:], scale=0.5) for _ in range(g.randint(1, 2))]
    return g.op("LayerNormalization", [x, *parameters], axis=axis, epsilon=0.25)


@step(1)
def instance_norm(g):
    x = g.pick(FLOAT, 3)
    parameters = [g.operand(x.dims[1:2], scale=0.5) for _ in range(2)]
    return g.op("InstanceNormalization", [x, *parameters], epsilon=0.25)


@step(1)
def top_k(g):
    x = g.pick(FLOAT, 1)
    axis = g.randrange(x.rank)
    need(x.dims[axis] > 0)
    k = g.randint(1, x.dims[axis].min())
    y = g.op("TopK", [x, g.ints([k])], replaced(x.dims, axis, fixed(k)), exact=True, axis=axis)
    g.nodes[-1].output.append(f"{y.name}_indices")
    return y


@step(2)
def other_reductions(g):
    x, name = g.pick(FLOAT, 1), g.choice(["Min", "L1", "L2", "SumSquare", "LogSumExp", "Prod"])
    need(count(x.dims) > 0)
    axes = g.sample(range(-x.rank, 0), g.randint(0, x.rank))
    x = x if name in ("Min", "LogSumExp") else g.op("Tanh", [x])
    y = g.tried(f"Reduce{name}", [x, g.ints(axes)], keepdims=g.randint(0, 1))
    return scaled(g, y, (count(y.dims) / count(x.dims)).min()) if name[0] in "LS" else y


@step(1)
def integer_reductions(g):
    x = g.feed(g.pick(rank=1).dims, np.int32)
    need(count(x.dims) > 0)
    axis, name = g.randrange(x.rank), g.choice(["ReduceSum", "ReduceMin", "ReduceMax", "CumSum"])
    return g.tried(name, [x, g.ints(axis if name == "CumSum" else [axis])])


@step(1)
def arg_min(g):
    x = g.pick(FLOAT, 1)
    need(x.exact & (count(x.dims) > 0))
    axis = g.randrange(-x.rank, 0)
    if g.random() < 0.3:
        return g.op("Hardmax", [x], exact=True, axis=axis)
    return g.tried("ArgMin", [x], axis=axis, select_last_index=g.randint(0, 1))


@step(1)
def written_out_norm(g):
    x, last = g.pick(FLOAT, 1), g.ints([-1])
    need(count(x.dims) > 0)
    rows = [*x.dims[:-1], fixed(1)]
    if g.random() < 0.6:
        x = g.op("Sub", [x, g.op("ReduceMean", [x, last], rows)])
    variance = g.op("ReduceMean", [g.op("Pow", [x, g.constant(2, FLOAT)]), last], rows)
    return g.op("Div", [x, g.op("Sqrt", [g.op("Add", [variance, g.constant(0.25, FLOAT)])])])


@step(1)
def channel_norm(g):
    x = g.pick(FLOAT, 3)
    channels, kind = literal(x.dims[1]), g.choice(["Batch", "Group", "LRN"])
    need(count(x.dims) > 0)
    scale, bias, mean = (g.operand(x.dims[1:2], scale=0.5) for _ in range(3))
    if kind == "LRN":
        return g.tried("LRN", [x], size=g.choice([1, 3, 5]), alpha=0.5)
    if kind == "Group":
        groups = g.choice([n for n in (1, 2, 3, 4, channels) if channels % n == 0])
        return g.op("GroupNormalization", [x, scale, bias], num_groups=groups, epsilon=0.25)
    variance = g.op("Abs", [g.operand(x.dims[1:2])])
    return g.op("BatchNormalization", [x, scale, bias, mean, variance], epsilon=0.5)
