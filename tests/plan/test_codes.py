"""Quantized products take the matrix units under every precision, and lose nothing."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node as node
from support.gpu_tools import (
    assert_close,
    check,
    expected,
    floats,
    model_of,
    open_session,
    shaders_run,
)
from support.profiles import DEVICES, simulated

f32 = np.float32


def codes(*shape, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def projections(feeds, dtype, shapes=None):
    """Three products of one input, as onnxruntime's `quantize_dynamic` writes them."""
    nodes, constants = [node("DynamicQuantizeLinear", ["x"], ["codes", "step", "zero"])], {}
    for at, (name, width) in enumerate(zip("qkv", (16, 8, 24), strict=True)):
        # Weights of 7 bits, since onnxruntime's sums of pairs saturate on some CPUs.
        constants[f"w{name}"] = codes(feeds["x"].shape[-1], width, dtype=dtype) // 2
        constants[f"z{name}"] = np.full((width,) * (at == 1), at * (dtype == np.uint8), dtype)
        constants[f"s{name}"] = abs(floats(*(width,) * (at == 1), seed=at)) / 99
        nodes += [
            node("Mul", ["step", f"s{name}"], [f"both{name}"]),
            node("MatMulInteger", ["codes", f"w{name}", "zero", f"z{name}"], [f"sums{name}"]),
            node("Cast", [f"sums{name}"], [f"floats{name}"], to=1),
            node("Mul", [f"floats{name}", f"both{name}"], [name]),
        ]
    nodes += [
        node("Add", ["bias", "q"], ["biased"]),
        node("Concat", ["v", "biased", "k"], ["y"], axis=-1),
    ]
    return model_of(nodes, feeds, constants=constants | {"bias": floats(16)}, shapes=shapes)


@pytest.mark.matrix_units
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_dynamic_products_of_one_input(config, dtype):
    model = projections({"x": floats(1, 1, 48)}, dtype, {"x": ["batch", "length", 48]})
    with open_session(model, **config) as session:
        for x in floats(2, 9, 48), floats(3, 250, 48) + 1, np.zeros((2, 9, 48), f32):
            assert_close(session.run(None, {"x": x})[0], expected(model, {"x": x})[0], 1e-6, 1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("exact", "precision"), [(True, "f32"), (False, "f16")])
def test_they_are_one_product_on_matrix_units_that_are_exact(dtype, exact, precision):
    feeds = {"x": floats(2, 20, 48)}
    model, device = projections(feeds, dtype), replace(DEVICES["h100"], exact_sums=exact)
    got, keys = shaders_run(simulated(model, device, precision=precision), feeds)
    assert_close(got, expected(model, feeds)[0], 1e-6, 1e-6)
    assert len(keys) == 4  # the range, the codes, the product, and the test's own Concat
    assert ("_matrix_" in keys[2]) == exact


@pytest.mark.matrix_units
def test_weights_of_both_signs_keep_a_longer_sum_exact():
    b = np.tile(np.int8([[127], [-127]]), (510, 20))
    a = np.tile(np.uint8([[255, 0], [0, 255], [255, 254]]), (7, 510))
    model = model_of([node("MatMulInteger", ["a", "b"], ["y"])], {"a": a}, constants={"b": b})
    assert check(model, {"a": a}, [a.astype(np.int32) @ b]).dispatches == 1


def between_quantizers(op_type, x, w, axis, **attributes):
    steps = abs(floats(w.shape[axis])) / 99 + f32(1e-3)
    nodes = [
        node("QuantizeLinear", ["x", "step", "zero"], ["codes"]),
        node("DequantizeLinear", ["codes", "step", "zero"], ["left"]),
        node("DequantizeLinear", ["w", "steps"], ["right"], axis=axis),
        node(op_type, ["left", "right"], ["y"], **attributes),
    ]
    constants = {"w": w, "steps": steps, "step": f32(0.02), "zero": np.uint8(99)}
    return model_of(nodes, {"x": x}, constants=constants)


CASES = {
    "conv": ("Conv", floats(1, 16, 7, 6), codes(32, 16, 3, 3), 0, {"pads": [1] * 4}),
    "picture": ("Conv", floats(1, 3, 9, 9), codes(8, 3, 3, 3), 0, {"pads": [1] * 4}),
    "grouped": ("Conv", floats(1, 16, 6, 6), codes(32, 8, 1, 1), 0, {"group": 2}),
    "matmul": ("MatMul", floats(2, 10, 72), codes(72, 64), 1, {}),
    "gemm": ("Gemm", floats(20, 72), codes(64, 72), 0, {"transB": 1}),
    "scales along the sum": ("MatMul", floats(20, 72), codes(72, 64), 0, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_scales_leave_the_sum(case):
    op_type, x, w, axis, attributes = CASES[case]
    model = between_quantizers(op_type, x, w, axis, **attributes)
    got, keys = shaders_run(simulated(model, DEVICES["h100"]), {"x": x})
    assert_close(got, expected(model, {"x": x})[0])
    assert len(keys) == 2
    assert ("_matrix_" in keys[1]) == (case != "scales along the sum")


@pytest.mark.matrix_units
@pytest.mark.parametrize("case", ["conv", "gemm"])
def test_a_product_between_quantizers(config, case):
    op_type, x, w, axis, attributes = CASES[case]
    check(between_quantizers(op_type, x, w, axis, **attributes), {"x": x}, **config)
