"""Steps that move elements and compute nothing."""

import numpy as np

from fuzz.graphs import count, fixed, need
from fuzz.steps.common import FLOAT, replaced, step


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
    spelled = replaced(dims, g.randrange(len(dims)), fixed(-1)) if g.random() < 0.6 else dims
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
    return g.op("Slice", [x, *bounds], replaced(x.dims, axis, length), exact=True)


@step(3)
def concat(g):
    x = g.pick(rank=1)
    axis, parts = g.randrange(x.rank), [x]
    for _ in range(g.choice([1, 1, 2, 6])):
        parts.append(g.operand(g.choice([x.dims, replaced(x.dims, axis, g.dim())]), x.dtype))
    g.shuffle(parts)
    dims = replaced(x.dims, axis, sum(part.dims[axis] for part in parts))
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
    return g.op("Gather", [x, at], replaced(x.dims, axis, *dims), exact=True, axis=axis)


@step(1)
def gather_elements(g):
    x = g.pick(rank=1)
    axis = g.randrange(x.rank)
    at = _indices(g, replaced(x.dims, axis, g.dim()), x.dims[axis])
    return g.op("GatherElements", [x, at], at.dims, exact=True, axis=axis)


@step(1)
def scatter(g):
    x = g.pick(FLOAT, 1)
    axis = g.randrange(x.rank)
    at = _indices(g, replaced(x.dims, axis, fixed(g.randint(1, 5))), x.dims[axis])
    return g.op("ScatterElements", [x, at, g.operand(at.dims)], axis=axis, reduction="add")


@step(1)
def triangle(g):
    return g.op("Trilu", [g.pick(FLOAT, 2), g.ints(g.randint(-2, 2))], upper=g.randint(0, 1))


@step(1)
def squeeze(g):
    x = g.pick()
    ones = [axis for axis, dim in enumerate(x.dims) if (dim == 1).all()]
    if ones and g.random() < 0.5:
        return g.tried("Squeeze", [x, g.ints([g.choice(ones) - x.rank])], exact=True)
    if g.random() < 0.3:
        return g.tried("Flatten", [x], exact=True, axis=g.randint(-x.rank, x.rank))
    axes = [axis - g.choice([0, x.rank + 2]) for axis in g.sample(range(x.rank + 2), 2)]
    return g.tried("Unsqueeze", [x, g.ints(axes)], exact=True)


@step(2)
def split(g):
    x, parts = g.pick(rank=1), g.choice([2, 2, 3, 9])
    axis = g.randrange(x.rank)
    return g.tried("Split", [x], exact=True, outputs=parts, axis=axis, num_outputs=parts)


@step(1)
def slice_by_data(g):
    x = g.pick(rank=1)
    axes = g.sample(range(-x.rank, 0), g.randint(1, min(2, x.rank)))
    far = [-(2**63), -200, -5, -2, -1, 0, 0, 1, 2, 3, 9, 200, 2**63 - 2]

    def drawn(choices):
        return g.feed([fixed(len(axes))], np.int64, lambda *_: g.choices(choices, k=len(axes)))

    bounds = [drawn(far[:-3]), drawn(far[3:])]
    strides = g.ints([g.choice([1, 2, 5])] * len(axes))
    if g.random() < 0.4:
        bounds, strides = bounds[::-1], g.ints([g.choice([-1, -3])] * len(axes))
    return g.tried("Slice", [x, *bounds, g.ints(axes), strides], exact=True)


@step(1)
def pad_some_axes(g):
    x, mode = g.pick(FLOAT, 1), g.choice(["constant", "edge", "wrap"])
    need(count(x.dims) > 0)
    axes = g.sample(range(-x.rank, 0), g.randint(1, min(2, x.rank)))
    pads = g.choices([-1, 0, 3] if mode == "constant" else [0, 1, 3], k=2 * len(axes))
    need([(x.dims[axis] > 2).all() for axis in axes])
    return g.tried("Pad", [x, g.ints(pads), None, g.ints(axes)], exact=True, mode=mode)


@step(1)
def pixel_shuffle(g):
    x = g.pick(FLOAT, 4)
    if g.random() < 0.5:
        return g.tried("SpaceToDepth", [x], exact=True, blocksize=2)
    return g.tried("DepthToSpace", [x], exact=True, blocksize=2, mode=g.choice(["DCR", "CRD"]))


def _tuples(g, dims, extents):
    need([extent > 0 for extent in extents])

    def make(shape, run):
        return np.stack([g.numbers.integers(-e[run], e[run], shape[:-1]) for e in extents], -1)

    return g.feed([*dims, fixed(len(extents))], np.int64, make)


@step(1)
def gather_nd(g):
    x = g.pick(rank=1)
    batch = g.randrange(x.rank)
    outer, depth = [*x.dims[:batch], g.dim()], g.randint(batch + 1, x.rank)
    need(count([*outer, *x.dims[depth:]]) <= g.most)
    at = _tuples(g, outer, x.dims[batch:depth])
    return g.tried("GatherND", [x, at], exact=True, batch_dims=batch)


@step(1)
def scatter_nd(g):
    x = g.pick(FLOAT, 1)
    depth, reduction = g.randint(1, x.rank), g.choice(["none", "add", "max", "min"])
    number = fixed(1) if reduction == "none" else g.dim()  # ONNX leaves duplicates open
    need(reduction != "add" or number <= 8)
    at, updates = _tuples(g, [number], x.dims[:depth]), g.operand([number, *x.dims[depth:]])
    return g.op("ScatterND", [x, at, updates], exact=reduction != "add", reduction=reduction)


@step(1)
def one_hot(g):
    depth = g.randint(1, 9)
    at = _indices(g, g.pick().dims, fixed(depth + 1))
    need(count(at.dims) > 0)
    inputs = [at, g.ints(depth), g.constant([-0.5, 2], FLOAT)]
    return g.tried("OneHot", inputs, exact=True, axis=g.randint(-1, at.rank))


@step(1)
def select_by_data(g):
    x = g.pick(rank=1)
    need(x.exact)
    if g.random() < 0.5:
        return g.tried("NonZero", [x])
    axis = g.randrange(x.rank)
    return g.tried("Compress", [x, g.operand([x.dims[axis]], np.bool_)], exact=True, axis=axis)


@step(1)
def positions(g):
    x = g.pick(rank=1)
    length = g.op("Gather", [g.sizes(x.dims), g.ints(-1)], [])
    return g.tried("Range", [g.ints(g.randint(-3, 0)), length, g.ints(g.randint(1, 3))])
