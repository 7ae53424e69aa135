import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import check, check_op, floats, model_of, open_session

MICROSOFT = {"domain": "com.microsoft"}
f32 = np.float32


def codes(*shape, dtype=np.uint8, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def test_codes_next_to_a_tie_are_exact(config):
    rng = np.random.default_rng(0)
    scales = np.exp(rng.uniform(-20, 20, 256)).astype(f32)
    ties = ((rng.integers(-30000, 30000, (256, 8)) + 0.5) * scales[:, None]).astype(f32)
    x = np.hstack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    want = np.rint(x / scales[:, None]).astype(np.int16)
    check_op(config, "QuantizeLinear", x, scales, np.zeros(256, np.int16), axis=0, want=[want])


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-128), np.uint8(255)])
def test_bytes_next_to_a_tie_are_exact(config, zero):
    rng, limits = np.random.default_rng(0), np.iinfo(zero.dtype)
    scales = np.ldexp(rng.uniform(1, 2, 96), rng.integers(-120, 118, 96)).astype(f32)
    scales[::3] *= -1
    scales[:6] = 1, 2, np.nextafter(f32(2), 0), np.nextafter(f32(1), 2), 0.1, 1 / 3
    ties = ((np.arange(-258, 258) + 0.5) * scales[:, None]).astype(f32)
    x = np.hstack([(ties.view(np.int32) + ulps).view(f32) for ulps in range(-2, 3)])
    want = np.clip(np.rint(x / scales[:, None]) + zero, limits.min, limits.max).astype(zero.dtype)
    check_op(config, "QuantizeLinear", x, scales, np.full(96, zero), axis=0, want=[want])


def test_scales_at_the_ends_of_the_range(config):
    scales = f32([2**-126, 2**126, 2**127, 3e38, np.inf, 0])
    x = np.tile(f32([-3e38, -(2**127), -1, -(2**-125), 2**-125, 1, 2**126, 3e38]), (6, 1))
    with np.errstate(all="ignore"):
        want = np.clip(np.rint(x / scales[:, None]), -128, 127).astype(np.int8)
    check_op(config, "QuantizeLinear", x, scales, np.zeros(6, np.int8), axis=0, want=[want])


def test_the_scale_is_the_nearest_float(config):
    feeds = {f"x{at}": floats(3, seed=at) for at in range(8)}
    nodes = [make_node("DynamicQuantizeLinear", [n], [f"q{n}", f"s{n}", f"z{n}"]) for n in feeds]
    with open_session(model_of(nodes, feeds, [f"s{n}" for n in feeds]), **config) as session:
        got = session.run(None, feeds)
    assert got == [(max(x.max(), 0) - min(x.min(), 0)) / f32(255) for x in feeds.values()]


def test_quantizing_saturates(config):
    x = f32([-np.inf, -1e30, -0.25, 0.25, 0.75, 1e30, np.inf])
    want = np.int8([-128, -128, 3, 3, 5, 127, 127])
    check_op(config, "QuantizeLinear", x, f32(0.5), np.int8(3), want=[want])


def test_dequantizing_by_tensor_and_by_block(config):
    inputs = np.uint8([0, 255]), f32(0.5), np.uint8(128)
    check_op(config, "DequantizeLinear", *inputs, want=[f32([-64, 63.5])])
    inputs = np.arange(10, 90, 10, np.int8), f32([0.5, 2]), np.int8([0, 10])
    want = f32([5, 10, 15, 20, 80, 100, 120, 140])
    check_op(config, "DequantizeLinear", *inputs, axis=0, block_size=4, want=[want])


@pytest.mark.matrix_units
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_long_integer_products_are_exact(config, precision):
    a, b = codes(3, 600) | 0xE0, codes(600, 6) | 0xE0
    want = (a.astype(np.int32) - 1) @ (b.astype(np.int32) - np.arange(6, dtype=np.int32))
    assert want.min() > 2**24
    inputs = a, b, np.uint8(1), np.arange(6, dtype=np.uint8)
    check_op(config | {"precision": precision}, "MatMulInteger", *inputs, fixed=[1], want=[want])


@pytest.mark.parametrize(("heavy", "dispatches"), [(0, 1), (255, 2)])
def test_weights_that_keep_a_long_sum_exact_need_no_pieces(heavy, dispatches):
    a, b = codes(3, 600) | 0xE0, codes(600, 6) // 2
    b[:, 4] |= heavy
    want = a.astype(np.int32) @ (b.astype(np.int32) - 2)
    assert (want.max() > 2**24) == bool(heavy)
    node = make_node("MatMulInteger", ["a", "b", "", "zero"], ["y"])
    model = model_of([node], {"a": a}, constants={"b": b, "zero": np.uint8([2] * 6)})
    assert check(model, {"a": a}, [want]).dispatches == dispatches


@pytest.mark.matrix_units
@pytest.mark.parametrize(("channels", "group"), [(3, 1), (40, 1), (4, 4), (64, 2)])
def test_conv_integer(channels, group):
    x, w = codes(1, channels, 4, 4) | 0xE0, codes(4, channels // group, 3, 3) | 0xE0
    options = {"pads": [1] * 4, "group": group, "fixed": [1]}
    check_op({"precision": "f16"}, "ConvInteger", x, w, np.uint8(3), np.uint8(2), **options)


def test_qlinear_conv_with_a_scale_for_each_channel():
    x, w = codes(1, 4, 5, 5), codes(3, 4, 2, 2)
    weights = w, f32([0.01, 0.02, 0.005]), np.uint8([128] * 3)
    inputs = x, f32(0.1), np.uint8(120), *weights, f32(0.7), np.uint8(100), np.int32([5, -900, 70])
    check_op({}, "QLinearConv", *inputs, fixed=range(1, 9))


@pytest.mark.parametrize(
    ("op_type", "count"),
    [("QLinearAdd", 2), ("QLinearMul", 2), ("QLinearSigmoid", 1), ("QLinearGlobalAveragePool", 1)],
)
def test_other_qlinear_ops(op_type, count):
    operands = [(codes(1, 2, 3, 3, seed=at), f32(0.0131), np.uint8(120)) for at in range(count)]
    inputs = *sum(operands, ()), f32(0.0293), np.uint8(90)
    check_op({}, op_type, *inputs, fixed=range(1, len(inputs)), **MICROSOFT)


def test_dynamic_quantize_matmul():
    inputs = floats(2, 3, 8), codes(8, 5), abs(floats(5)) / 99, codes(5), floats(5)
    check_op({}, "DynamicQuantizeMatMul", *inputs, fixed=range(1, 5), **MICROSOFT)


@pytest.mark.parametrize(("rows", "bits", "zeros"), [(1, 4, False), (3, 4, True), (2, 8, True)])
def test_matmul_nbits(config, rows, bits, zeros):
    points = codes(6 * -(-3 * bits // 8)) if zeros else None
    inputs = floats(rows, 40), codes(6, 3, 2 * bits), floats(18) / 2**bits, points
    options = {"K": 40, "N": 6, "bits": bits, "block_size": 16, **MICROSOFT}
    check_op(config, "MatMulNBits", *inputs, fixed=range(1, 3 + zeros), **options)


@pytest.mark.parametrize(
    ("dtype", "zeros"), [(np.uint8, False), (np.uint8, True), (ml_dtypes.int4, True)]
)
def test_gather_block_quantized(dtype, zeros):
    each = 2 if dtype is np.uint8 else 1
    points = codes(5, 4 // each, dtype=dtype) if zeros else None
    inputs = codes(5, 64 // each, dtype=dtype), np.int64([[4, -2, 0]]), floats(5, 4), points
    fixed = [0, 2, 3][: 2 + zeros]
    check_op({}, "GatherBlockQuantized", *inputs, fixed=fixed, block_size=16, **MICROSOFT)


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_weights_stay_narrow(dtype):
    nodes = [
        make_node("DequantizeLinear", ["w", "scales"], ["wide"], axis=0, block_size=128),
        make_node("MatMul", ["x", "wide"], ["y"]),
    ]
    constants = {"w": codes(512, 4096, dtype=dtype), "scales": floats(4, 4096) / 2000}
    feeds = {"x": floats(1, 512)}
    stats = check(model_of(nodes, feeds, constants=constants), feeds)
    assert stats.dispatches == 1
    assert stats.device_bytes < 512 * 4096 * (ml_dtypes.iinfo(dtype).bits + 4) / 8
