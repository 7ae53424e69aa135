"""Steps that compute each element from those at the same place."""

import numpy as np
from onnx import helper

from fuzz.graphs import literal, need
from fuzz.steps.common import FLOAT, broadcastable, partner, replaced, scaled, step


@step(4)
def unary(g):
    name = g.choice(["Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Erf", "Gelu", "HardSwish", "Sin"])
    return g.op(name, [g.pick(FLOAT)], exact=name in ("Neg", "Abs", "Relu"))


@step(6)
def binary(g):
    x = g.pick()
    need(x.dtype is not np.bool_)
    name, y = g.choice(["Add", "Add", "Sub", "Mul", "Max", "Min"]), partner(g, x)
    need(name in ("Add", "Sub", "Mul") or x.dtype is not np.int64)  # onnxruntime's are wrong
    if name == "Mul" and x.dtype is FLOAT:
        y = g.op("Tanh", [y])
    return g.op(name, g.sample([x, y], 2), x.dims, exact=name != "Mul")


@step(1)
def divide(g):
    x = g.pick()
    need(x.dtype is not np.bool_)
    if x.dtype is FLOAT:
        return g.op("Div", [x, g.op("Add", [g.op("Abs", [partner(g, x)]), g.constant(1, FLOAT)])])
    return g.op(g.choice(["Div", "Mod"]), [x, g.constant(g.choice([-7, 2, 3, 1000]), x.dtype)])


@step(1)
def many(g):
    x = g.pick(FLOAT)
    others = [partner(g, x) for _ in range(g.randint(2, 6))]
    return scaled(g, g.op(g.choice(["Sum", "Max"]), [x, *others]), 0.5)


@step(2)
def choose(g):
    x = g.pick()
    need(x.dtype is not np.bool_)
    return g.op(
        "Where", [g.operand(broadcastable(g, x), np.bool_), x, partner(g, x)], x.dims, x.dtype, True
    )


@step(1)
def compare(g):
    x = g.pick()
    y = partner(g, x)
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


@step(2)
def activation(g):
    name, attributes = g.choice(
        [
            *[(name, {}) for name in ("Softplus", "Softsign", "Mish", "Atan", "Asinh", "Cos")],
            *[(name, {"alpha": g.choice([0.1, 0.5])}) for name in ("Elu", "Celu", "LeakyRelu")],
            ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
            ("Selu", {"gamma": 0.5}),
            ("Gelu", {"approximate": "tanh"}),
        ]
    )
    return g.op(name, [g.pick(FLOAT)], **attributes)


@step(1)
def narrow_domain(g):
    x = g.op("Add", [g.op("Sigmoid", [g.pick(FLOAT)]), g.constant(0.5, FLOAT)])
    if g.random() < 0.3:
        return g.op("Pow", [x, g.op("Tanh", [partner(g, x)])])
    return g.op(g.choice(["Log", "Sqrt", "Reciprocal", "Exp", "Sinh", "Cosh"]), [x])


@step(1)
def whole_power(g):
    power = g.constant(g.randint(0, 5), g.choice([FLOAT, np.int64]))
    return g.op("Pow", [g.op("Tanh", [g.pick(FLOAT)]), power])


@step(1)
def clip(g):
    x = g.pick()
    need(x.dtype is not np.bool_)
    bounds = [g.choice([None, g.constant(g.randint(-2, 2), x.dtype)]) for _ in range(2)]
    return g.op("Clip", [x, *bounds], exact=True)


@step(1)
def jump(g):
    x = g.pick(FLOAT)
    need(x.exact)
    if g.random() < 0.3:
        return g.op("Mod", [x, g.constant(g.choice([-0.75, 0.5, 3]), FLOAT)], exact=True, fmod=1)
    name = g.choice(["Floor", "Ceil", "Round", "Sign", "Shrink", "ThresholdedRelu"])
    return g.op(name, [x], exact=True)


def _type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _anything(g, dims, dtype):
    """Integers over the type's whole range, without the two divisors that may trap."""
    limits = np.iinfo(dtype)

    def make(shape, run):
        x = g.numbers.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        x = x >> g.numbers.integers(0, limits.bits, shape).astype(dtype)
        return np.where((x == 0) | (x == -1), limits.max, x)

    return g.feed(dims, dtype, make)


@step(2)
def integers_of_any_width(g):
    dtype = g.choice([np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.uint64])
    x = _anything(g, g.pick().dims, dtype)
    for _ in range(g.randint(1, 3)):
        name = g.choice(["Add", "Sub", "Mul", "Div", "BitwiseAnd", "BitwiseXor", "BitwiseOr"])
        x = g.tried(name, [x, _anything(g, broadcastable(g, x), dtype)])
    if g.random() < 0.5 and dtype in (np.uint8, np.uint32, np.uint64):
        places = g.constant(g.randrange(np.iinfo(dtype).bits), dtype)
        x = g.tried("BitShift", [x, places], direction=g.choice(["LEFT", "RIGHT"]))
    if g.random() < 0.3:
        return g.tried("Less", [x, _anything(g, x.dims, dtype)])
    return g.tried("Cast", [x], to=_type_code(g.choice([np.int32, np.int64])))


@step(1)
def through_halves(g):
    half = g.op("Cast", [g.pick(FLOAT)], dtype=np.float16, exact=True, to=_type_code(np.float16))
    need(half.exact)
    if half.rank > 1 and g.random() < 0.5:
        half = g.tried("Transpose", [half], exact=True)
    return g.op("Cast", [half], dtype=FLOAT, exact=True, to=_type_code(FLOAT))


@step(2)
def quantize(g):
    x, dtype = g.pick(FLOAT, 1), g.choice([np.int8, np.uint8, np.int16, np.uint16])
    need(x.exact)
    axis, shape = g.randrange(x.rank), []
    attributes = {"axis": axis - g.choice([0, x.rank])}
    if (kind := g.choice(["tensor", "axis", "block"])) == "axis":
        shape = [literal(x.dims[axis])]
    elif kind == "block":
        block = attributes["block_size"] = g.choice([2, 3, 4, 16])
        shape = list(map(literal, replaced(x.dims, axis, -(-x.dims[axis] // block))))
    scale = g.constant(2.0 ** g.numbers.integers(-7, 0, shape), FLOAT)
    zero = g.constant(g.numbers.integers(0, 100, shape), dtype)
    codes = g.tried("QuantizeLinear", [x, scale, zero], **attributes)
    return g.tried("DequantizeLinear", [codes, scale, zero], exact=True, **attributes)
