"""The steps that random graphs are made of. Each keeps values near 1 and well conditioned."""

import numpy as np
from onnx import helper

from fuzz.graphs import Builder, count, fixed, literal, need

FLOAT = np.float32
STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def random_case(seed):
    """A model, and a list of feeds for it."""
    builder = Builder(seed)
    builder.grow(STEPS, builder.choice([1, 2, 3, 4, 6, 8, 12]))
    return builder.model()


def _with(dims, axis, *new):
    return [*dims[:axis], *new, *dims[axis + 1 :]]


def _broadcastable(g, x):
    if g.random() < 0.5:
        return x.dims
    return [d if g.random() < 0.6 else fixed(1) for d in x.dims[g.randint(0, x.rank) :]]


def _scaled(g, x, factor):
    return g.op("Mul", [x, g.constant(factor, FLOAT)])


@step(4)
def unary(g):
    name = g.choice(["Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Erf", "Gelu", "HardSwish", "Sin"])
    return g.op(name, [g.pick(FLOAT)], exact=name in ("Neg", "Abs", "Relu"))


@step(6)
def binary(g):
    x = g.pick()
    need(x.dtype is not np.bool_)
    name, y = g.choice(["Add", "Add", "Sub", "Mul", "Max", "Min"]), _other(g, x)
    need(name in ("Add", "Sub", "Mul") or x.dtype is not np.int64)  # onnxruntime's are wrong
    if name == "Mul" and x.dtype is FLOAT:
        y = g.op("Tanh", [y])
    return g.op(name, g.sample([x, y], 2), x.dims, exact=name != "Mul")


def _other(g, x):
    return g.operand(_broadcastable(g, x), x.dtype)


@step(1)
def divide(g):
    x = g.pick()
    need(x.dtype is not np.bool_)
    if x.dtype is FLOAT:
        return g.op("Div", [x, g.op("Add", [g.op("Abs", [_other(g, x)]), g.constant(1, FLOAT)])])
    return g.op(g.choice(["Div", "Mod"]), [x, g.constant(g.choice([-7, 2, 3, 1000]), x.dtype)])


@step(1)
def many(g):
    x = g.pick(FLOAT)
    others = [_other(g, x) for _ in range(g.randint(2, 6))]
    return _scaled(g, g.op(g.choice(["Sum", "Max"]), [x, *others]), 0.5)


@step(2)
def choose(g):
    x = g.pick()
    need(x.dtype is not np.bool_)
    return g.op(
        "Where", [g.operand(_broadcastable(g, x), np.bool_), x, _other(g, x)], x.dims, x.dtype, True
    )


@step(1)
def compare(g):
    x = g.pick()
    y = _other(g, x)
    need(x.exact and y.exact)
    names = ["And", "Or", "Xor"] if x.dtype is np.bool_ else ["Less", "Equal", "GreaterOrEqual"]
    return g.op(g.choice(names), [x, y], dtype=np.bool_)


@step(2)
def cast(g):
    x, dtype = g.pick(), g.choice([FLOAT, FLOAT, np.int32, np.int64, np.bool_])
    need(x.exact)
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    result = g.op("Cast", [x], dtype=dtype, exact=x.dtype is np.bool_, to=to)
    return g.op("Tanh", [result]) if dtype is FLOAT and x.dtype is not np.bool_ else result


@step(4)
def transpose(g):
    x = g.pick(rank=2)
    axes = g.sample(range(x.rank), x.rank)
    return g.op("Transpose", [x], [x.dims[axis] for axis in axes], exact=True, perm=axes)


@step(5)
def reshape(g):
    x = g.pick(rank=1)
    dims = list(x.dims)
    for _ in range(g.randint(1, 2)):
        axis, factor = g.randrange(len(dims)), g.choice([1, 2, 2, 3, 4, 8])
        if (dims[axis] % factor).any() or g.random() < 0.3:
            dims[axis : axis + 2] = [count(dims[axis : axis + 2])]
        else:
            dims[axis : axis + 1] = g.sample([dims[axis] // factor, fixed(factor)], 2)
    need(count(dims) > 0)  # a size of 0 would mean "as it was"
    if g.random() < 0.2:
        g.shuffle(dims)
    spelled = _with(dims, g.randrange(len(dims)), fixed(-1)) if g.random() < 0.6 else dims
    return g.op("Reshape", [x, g.sizes(spelled)], dims, exact=True)


@step(1)
def expand(g):
    x = g.pick()
    dims = [g.dim()] * g.randint(0, 1) + [g.dim() if (d == 1).all() else d for d in x.dims]
    return g.op("Expand", [x, g.sizes(dims)], dims, exact=True)


@step(1)
def tile(g):
    x = g.pick(rank=1)
    repeats = g.choices([1, 1, 2, 3], k=x.rank)
    dims = [dim * times for dim, times in zip(x.dims, repeats, strict=True)]
    return g.op("Tile", [x, g.ints(repeats)], dims, exact=True)


@step(3)
def slice_(g):
    x = g.pick(rank=1)
    axis, stride = g.randrange(x.rank), g.choice([1, 1, 1, 2, 3, -1, -2])
    start, stop = g.choice([0, 0, 1, 2, 4, -1, -3]), g.choice([2**63 - 1, 99, -1, 4, 8])
    start, stop = (start, stop) if stride > 0 else (g.choice([-1, -2, 5]), -(2**63))
    length = np.array([len(range(size)[start:stop:stride]) for size in x.dims[axis]])
    bounds = [g.ints([value]) for value in (start, stop, axis, stride)]
    return g.op("Slice", [x, *bounds], _with(x.dims, axis, length), exact=True)


@step(3)
def concat(g):
    x = g.pick(rank=1)
    axis, parts = g.randrange(x.rank), [x]
    for _ in range(g.choice([1, 1, 2, 6])):
        parts.append(g.operand(g.choice([x.dims, _with(x.dims, axis, g.dim())]), x.dtype))
    g.shuffle(parts)
    dims = _with(x.dims, axis, sum(part.dims[axis] for part in parts))
    return g.op("Concat", parts, dims, exact=True, axis=axis - g.choice([0, x.rank]))


@step(2)
def pad(g):
    x, mode = g.pick(FLOAT, 1), g.choice(["constant", "constant", "edge", "reflect"])
    pads = g.choices([0, 0, 1, 2], k=2 * x.rank)
    need([mode != "reflect" or (x.dims[at % x.rank] > n).all() for at, n in enumerate(pads)])
    dims = [dim + pads[axis] + pads[axis + x.rank] for axis, dim in enumerate(x.dims)]
    return g.op("Pad", [x, g.ints(pads), g.constant(0.5, FLOAT)], dims, exact=True, mode=mode)


def _indices(g, dims, extent):
    need(extent > 0)
    return g.feed(
        dims, np.int64, lambda shape, run: g.numbers.integers(-extent[run], extent[run], shape)
    )


@step(2)
def gather(g):
    x = g.pick(rank=1)
    axis, dims = g.randrange(x.rank), [g.dim() for _ in range(g.randint(0, 2))]
    at = _indices(g, dims, x.dims[axis])
    return g.op("Gather", [x, at], _with(x.dims, axis, *dims), exact=True, axis=axis)


@step(1)
def gather_elements(g):
    x = g.pick(rank=1)
    axis = g.randrange(x.rank)
    at = _indices(g, _with(x.dims, axis, g.dim()), x.dims[axis])
    return g.op("GatherElements", [x, at], at.dims, exact=True, axis=axis)


@step(1)
def scatter(g):
    x = g.pick(FLOAT, 1)
    axis = g.randrange(x.rank)
    at = _indices(g, _with(x.dims, axis, fixed(g.randint(1, 5))), x.dims[axis])
    return g.op("ScatterElements", [x, at, g.operand(at.dims)], axis=axis, reduction="add")


@step(5)
def reduce(g):
    x, keep = g.pick(FLOAT, 1), g.randint(0, 1)
    axes, name = g.sample(range(x.rank), g.randint(1, x.rank)), g.choice(["Mean", "Sum", "Max"])
    need([name == "Sum" or (x.dims[axis] > 0).all() for axis in axes])
    dims = [fixed(1) if a in axes else d for a, d in enumerate(x.dims) if keep or a not in axes]
    y = g.op(f"Reduce{name}", [x, g.ints(axes)], dims, exact=name == "Max", keepdims=keep)
    if name == "Sum":
        y = _scaled(g, y, 1 / count([x.dims[axis] for axis in axes]).max())
    return g.op("Sub", [x, y]) if keep and g.random() < 0.5 else y


@step(1)
def arg_max(g):
    x = g.pick(FLOAT, 1)
    need(x.exact & (count(x.dims) > 0))
    axis = g.randrange(x.rank)
    return g.op("ArgMax", [x], _with(x.dims, axis), np.int64, axis=axis, keepdims=0)


@step(1)
def running_sum(g):
    x = g.pick(FLOAT, 1)
    axis = g.randrange(x.rank)
    y = g.op("CumSum", [x, g.ints(axis)], reverse=g.randint(0, 1), exclusive=g.randint(0, 1))
    return _scaled(g, y, 1 / x.dims[axis].max())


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


@step(5)
def matmul(g):
    x, other = g.pick(FLOAT, 2), g.dim()
    batch = g.choice([[], [], [d if g.random() < 0.8 else fixed(1) for d in x.dims[:-2]]])
    if g.random() < 0.3:
        left = g.operand([*batch, other, x.dims[-2]], scale=x.dims[-2].max() ** -0.7)
        return g.op("MatMul", [left, x], _with(x.dims, x.rank - 2, other))
    right = g.operand([*batch, x.dims[-1], other], scale=x.dims[-1].max() ** -0.7)
    return g.op("MatMul", [x, right], [*x.dims[:-1], other])


@step(2)
def attention(g):
    query = g.pick(FLOAT, 2)
    *batch, length, depth = query.dims
    keys, channels = g.choice([length, g.dim()]), g.choice([depth, g.dim()])
    turn = [*range(len(batch)), query.rank - 1, query.rank - 2]
    key = g.op("Transpose", [g.operand([*batch, keys, depth])], [*batch, depth, keys], perm=turn)
    scores = _scaled(g, g.op("MatMul", [query, key], [*batch, length, keys]), 1 / depth.max())
    if g.random() < 0.5:
        scores = g.op("Add", [scores, _other(g, scores)])
    value = g.operand([*batch, keys, channels])
    return g.op("MatMul", [g.op("Softmax", [scores]), value], [*batch, length, channels])


def _window(g, x, dilates):
    need(x.rank <= 5)
    rank = x.rank - 2
    kernel, strides = g.choices([1, 2, 3, 3], k=rank), g.choices([1, 1, 2], k=rank)
    dilations = g.choices([1, 1, 1 + dilates], k=rank)
    pads = [g.randrange(size) for size in kernel * 2]
    spans = [
        dim + pads[at] + pads[at + rank] - (kernel[at] - 1) * dilations[at] - 1
        for at, dim in enumerate(x.dims[2:])
    ]
    need(np.array(spans) >= 0)
    dims = [span // stride + 1 for span, stride in zip(spans, strides, strict=True)]
    return dims, {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}


@step(5)
def conv(g):
    x = g.pick(FLOAT, 3)
    channels, (dims, window) = literal(x.dims[1]), _window(g, x, dilates=True)
    groups = g.choice([1, 1, channels, 2 - channels % 2])
    shape = [groups * g.choice([1, 1, 2, 3, 8]), channels // groups, *window["kernel_shape"]]
    weights = [g.operand(list(map(fixed, shape)), scale=np.prod(shape[1:]) ** -0.7)]
    weights += [g.operand([fixed(shape[0])])] * g.randint(0, 1)
    return g.op("Conv", [x, *weights], [x.dims[0], fixed(shape[0]), *dims], group=groups, **window)


@step(2)
def pool(g):
    x = g.pick(FLOAT, 3)
    dims, window = _window(g, x, dilates=False)
    return g.op(g.choice(["MaxPool", "AveragePool"]), [x], [*x.dims[:2], *dims], **window)


@step(1)
def conv_transpose(g):
    x = g.pick(FLOAT, 3)
    need(x.rank <= 4)
    kernel, strides = g.choices([2, 3], k=x.rank - 2), g.choices([1, 2], k=x.rank - 2)
    shape = [literal(x.dims[1]), g.choice([1, 3, 4]), *kernel]
    weights = g.operand(list(map(fixed, shape)), scale=(shape[0] * np.prod(kernel)) ** -0.7)
    dims = [(d - 1) * s + k for d, s, k in zip(x.dims[2:], strides, kernel, strict=True)]
    return g.op("ConvTranspose", [x, weights], [x.dims[0], fixed(shape[1]), *dims], strides=strides)


@step(1)
def resize(g):
    x, mode = g.pick(FLOAT, 4), g.choice(["nearest", "linear"])
    need(x.rank == 4)
    scales = [1, 1, *g.choices([1, 2, 3], k=2)]
    dims = [dim * scale for dim, scale in zip(x.dims, scales, strict=True)]
    return g.op("Resize", [x, None, g.constant(scales, FLOAT)], dims, mode=mode)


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
    y = g.op("TopK", [x, g.ints([k])], _with(x.dims, axis, fixed(k)), exact=True, axis=axis)
    g.nodes[-1].output.append(f"{y.name}_indices")
    return y


@step(1)
def triangle(g):
    return g.op("Trilu", [g.pick(FLOAT, 2), g.ints(g.randint(-2, 2))], upper=g.randint(0, 1))


@step(1)
def quantized_matmul(g):
    x, columns = g.pick(FLOAT, 1), g.choice([1, 3, 8, 20])
    depth = literal(x.dims[-1])
    codes = g.constant(g.numbers.integers(-128, 128, (depth, columns)), np.int8)
    scales = g.constant(g.numbers.uniform(0.5, 1, columns) / 64 / depth**0.7, FLOAT)
    weights = g.op("DequantizeLinear", [codes, scales], dtype=FLOAT, axis=1)
    return g.op("MatMul", [x, weights], [*x.dims[:-1], fixed(columns)])
