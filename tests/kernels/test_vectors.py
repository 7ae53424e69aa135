"""A matrix times a few vectors, with what is fused into it, gives what float64 does."""

import gguf
import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import floats, model_of, open_session, relative_error, shaders_run
from support.profiles import DEVICES, simulated

node = helper.make_node


def opened(model, name):
    return simulated(model, DEVICES[name]) if name else open_session(model)


def four_bits(rows, depth):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, (rows, depth // 32, 16), np.uint8)
    scales = floats(rows, depth // 32)
    values = np.stack([codes & 15, codes >> 4], -1).reshape(rows, -1, 32) - 8.0
    return {"codes": codes, "scales": scales}, (values * scales[..., None]).reshape(rows, depth)


@pytest.mark.parametrize(
    ("name", "count"),
    [("h100", 1), ("h100", 8), ("tgl", 3), ("renoir", 2), ("browser", 5), ("", 1)],
)
def test_quantized_weights_take_up_to_eight_vectors(name, count):
    constants, weights = four_bits(66, 4128)
    sizes = {"K": 4128, "N": 66, "block_size": 32}
    nodes = [node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes)]
    feeds = {"x": floats(count, 4128)}
    got, (key,) = shaders_run(opened(model_of(nodes, feeds, constants=constants), name), feeds)
    assert "_vectors_" in key
    assert relative_error(got, feeds["x"] @ weights.T) < 1e-5


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0"])
@pytest.mark.parametrize("name", ["h100", "mali"])
def test_codes_are_the_same_with_and_without_casts(name, kind):
    blocks = gguf.quants.quantize(floats(18, 160), gguf.GGMLQuantizationType[kind])
    weights = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    nodes = [
        node("DequantizeBlocks", ["blocks"], ["w"], domain="texelrt", kind=kind),
        node("Gemm", ["x", "w"], ["y"], transB=1),
    ]
    feeds = {"x": floats(1, 160)}
    model = model_of(nodes, feeds, constants={"blocks": blocks})
    model.opset_import.append(helper.make_opsetid("texelrt", 1))
    got, _ = shaders_run(opened(model, name), feeds)
    assert relative_error(got, feeds["x"].astype(np.float64) @ weights.T) < 1e-5


@pytest.mark.parametrize(("name", "interleaved"), [("h100", 0), ("bifrost", 1), ("", 0)])
def test_a_norm_and_a_rotation_join_the_product(name, interleaved):
    depth, angles = 1096, floats(1, 1, 8)
    constants = {
        "g": floats(depth),
        "w": floats(depth, 48),
        "c": np.cos(angles),
        "s": np.sin(angles),
    }
    nodes = [
        node("RMSNormalization", ["x", "g"], ["h"]),
        node("MatMul", ["h", "w"], ["q"]),
        node("RotaryEmbedding", ["q", "c", "s"], ["y"], num_heads=3, interleaved=interleaved),
    ]
    feeds = {"x": floats(1, 1, depth)}
    model = model_of(nodes, feeds, constants=constants, opset=23)
    got, keys = shaders_run(opened(model, name), feeds)
    x = feeds["x"].astype(np.float64)
    q = x / np.sqrt(np.mean(x * x) + 1e-5) * constants["g"] @ constants["w"]
    pairs = q.reshape(3, 8, 2) if interleaved else q.reshape(3, 2, 8).swapaxes(1, 2)
    turned = (pairs[..., 0] + 1j * pairs[..., 1]) * np.exp(1j * angles[0])
    want = np.stack([turned.real, turned.imag], 2 if interleaved else 1)
    assert len(keys) == 1
    assert relative_error(got, want.reshape(got.shape)) < 1e-5


def projections():
    """Three products of one vector, with weights of three kinds, and their values."""
    constants, narrow = four_bits(66, 1056)
    constants |= {"w": floats(1056, 34), "v": floats(200, 1056)}
    sizes = {"K": 1056, "N": 66, "block_size": 32}
    nodes = [
        node("MatMulNBits", ["x", "codes", "scales"], ["a"], domain="com.microsoft", **sizes),
        node("Relu", ["x"], ["r"]),
        node("MatMul", ["x", "w"], ["b"]),
        node("Gemm", ["r", "v"], ["c"], transB=1),
        node("ReduceMax", ["b"], ["m"]),
        node("Gemm", ["x", "v"], ["e"], transB=1),
        node("Add", ["e", "m"], ["d"]),  # which must wait for b
    ]
    feeds = {"x": floats(1, 1056)}
    x, v = feeds["x"].astype(np.float64), constants["v"].T
    b = x @ constants["w"]
    want = x @ narrow.T, b, np.maximum(x, 0) @ v, x @ v + b.max()
    return model_of(nodes, feeds, "abcd", constants), feeds, want


@pytest.mark.parametrize("name", ["h100", "bifrost", "browser", "vulkan", "webgpu"])
def test_products_of_one_vector_share_a_dispatch(name):
    model, feeds, want = projections()
    with opened(model, name) if name in DEVICES else open_session(model, backend=name) as session:
        for got, value in zip(session.run(None, feeds), want, strict=True):
            assert relative_error(got, value) < 1e-5
        assert session.stats.dispatches == 5
        assert name in DEVICES or session.check(feeds).ok


@pytest.mark.parametrize("cuts", [[(0, 16), (16, 64)], [(40, 64), (3, 20)], [(0, 40), (20, 64)]])
@pytest.mark.parametrize("whole", [False, True])
def test_a_product_that_is_read_in_slices(cuts, whole):
    constants = {"w": floats(136, 64), "bias": floats(64), "axis": [-1]}
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "bias"], ["s"])]
    for name, (start, end) in zip("ab", cuts, strict=True):
        constants |= {f"{name}0": [start], f"{name}1": [end]}
        nodes.append(node("Slice", ["s", f"{name}0", f"{name}1", "axis"], [name]))
    feeds = {"x": floats(1, 136)}
    want = feeds["x"].astype(np.float64) @ constants["w"] + constants["bias"]
    with open_session(model_of(nodes, feeds, "abs"[: 2 + whole], constants)) as session:
        for got, (start, end) in zip(session.run(None, feeds), [*cuts, (0, 64)], strict=False):
            assert relative_error(got, want[:, start:end]) < 1e-5
