"""Steps on images: convolutions, pools and resampling."""

import numpy as np

from fuzz.graphs import count, fixed, literal, need
from fuzz.steps.common import FLOAT, step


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


def _padded_somehow(g, window):
    if g.random() < 0.4:
        del window["pads"], window["dilations"]
        return window | {"auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return window


@step(2)
def other_pools(g):
    x, name = g.pick(FLOAT, 3), g.choice(["MaxPool", "AveragePool", "LpPool"])
    window = _window(g, x, dilates=name == "MaxPool")[1]
    # Each window must hold an element, and onnxruntime pads oddly if they leave gaps.
    need(x.rank <= 5 and all((dim >= 5).all() for dim in x.dims[2:]))
    window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
    if "pads" in (window := _padded_somehow(g, window)):
        window["ceil_mode"] = g.randint(0, 1)
    if name == "AveragePool":
        window["count_include_pad"] = g.randint(0, 1)
    return g.tried(name, [x], exact=name == "MaxPool", **window)


@step(1)
def global_pool(g):
    return g.tried(g.choice(["GlobalAveragePool", "GlobalMaxPool"]), [g.pick(FLOAT, 3)])


@step(1)
def other_convs(g):
    x, name = g.pick(FLOAT, 3), g.choice(["Conv", "ConvTranspose", "ConvTranspose"])
    channels, window = literal(x.dims[1]), _window(g, x, dilates=True)[1]
    window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
    groups, each = g.choice([1, channels, 2 - channels % 2]), g.choice([1, 2, 3])
    shape = [groups * each, channels // groups] if name == "Conv" else [channels, each]
    scale = (channels // groups * np.prod(window["kernel_shape"])) ** -0.7
    weights = g.operand(list(map(fixed, [*shape, *window["kernel_shape"]])), scale=scale)
    if "pads" in (window := _padded_somehow(g, window)) and name != "Conv":
        window["output_padding"] = [g.randrange(stride) for stride in window["strides"]]
    bias = g.choice([None, g.operand([fixed(groups * each)])])
    return g.tried(name, [x, weights, bias], group=groups, **window)


@step(2)
def other_resizes(g):
    x, mode = g.pick(FLOAT, 4), g.choice(["nearest", "linear", "cubic"])
    need(x.rank == 4)
    places = ["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"]
    attributes = {"mode": mode}
    if mode == "nearest":
        # onnxruntime finds the nearest in floats, so only places that those hold will do.
        places = places[:3]
        attributes["nearest_mode"] = g.choice(["floor", "ceil", "round_prefer_ceil"])
        sizing = [g.constant([1, 1, *g.choices([0.5, 1, 2, 4], k=2)], FLOAT)]
    else:
        dims = [*x.dims[:2], g.dim(), g.dim()]
        need(count(dims) <= g.most)
        sizing = [None, g.sizes(dims)]
        attributes["exclude_outside"] = int(mode == "cubic" and g.random() < 0.5)
    attributes["coordinate_transformation_mode"] = g.choice(places)
    return g.tried("Resize", [x, None, *sizing], exact=mode == "nearest", **attributes)


@step(1)
def grid_sample(g):
    x = g.pick(FLOAT, 4)
    need(x.rank == 4 and (count(x.dims) > 0).all())
    grid = g.feed(
        [x.dims[0], g.dim(), g.dim(), fixed(2)], FLOAT, lambda shape, _: g.data(shape, FLOAT, 0.75)
    )
    need(count([*x.dims[:2], *grid.dims[1:3]]) <= g.most)
    return g.tried(
        "GridSample",
        [x, grid],
        mode=g.choice(["linear", "nearest", "cubic"]),
        padding_mode=g.choice(["zeros", "border", "reflection"]),
        align_corners=g.randint(0, 1),
    )
