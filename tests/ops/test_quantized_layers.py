"""Single nodes of the kinds that onnxruntime's quantizer writes."""

import numpy as np
import pytest
from support.gpu_tools import check, check_op, floats
from support.written import written

MICROSOFT = {"domain": "com.microsoft"}
f32, u8 = np.float32, np.uint8


def codes(*shape, dtype=u8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize("result", [[], [f32(3.1), u8(120)]], ids=["floats", "codes"])
def test_qgemm(language, result):
    a, b = [codes(5, 3), f32(0.11), u8(130)], [codes(4, 5), f32([0.1, 0.2, 0.3, 0.4])]
    inputs = *a, *b, u8([127, 128, 129, 130]), np.int32([900, -70, 0, 5]), *result
    check_op(language, "QGemm", *inputs, transA=1, transB=1, alpha=0.7, **MICROSOFT)


def test_qlinear_concat(language):
    parts = codes(2, 3), f32(0.13), u8(7), codes(2, 1), f32(0.29), u8(200)
    check_op(language, "QLinearConcat", f32(0.13), u8(7), *parts, axis=-1, **MICROSOFT)


@pytest.mark.parametrize("meaning", [11, 13])
def test_qlinear_softmax(language, meaning):
    feeds, constants = {"x": codes(2, 3, 4)}, {"s": f32(0.02), "u": f32(1 / 256), "z": u8(0)}
    nodes = f"y = com.microsoft.QLinearSoftmax<opset = {meaning}, axis = 1>(x, s, z, u, z)"
    check(written(nodes, feeds, "y", constants), feeds, **language)


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4(language, kind):
    inputs = floats(2, 21), codes(53), floats(7)
    sizes = {"K": 21, "N": 5, "block_size": 16, "quant_type": kind}
    check_op(language, "MatMulBnb4", *inputs, fixed=[1, 2], **sizes, **MICROSOFT)


def test_dynamic_quantize_lstm(language):
    feeds = {"x": floats(3, 2, 4)}
    constants = {"w": codes(1, 4, 8, dtype="i1") // 2, "r": codes(1, 2, 8, dtype="i1") // 2}
    constants |= {"s": f32([0.02]), "z": np.int8([0])}
    nodes = "y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 2>(x, w, r, , , , , , s, z, s, z)"
    check(written(nodes, feeds, "y", constants), feeds, **language)
