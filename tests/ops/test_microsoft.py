import numpy as np
import pytest
from gpu_tools import check, check_op, floats, model_of
from onnx.helper import make_node

import texelrt

MICROSOFT = {"domain": "com.microsoft"}
X, SKIP = floats(2, 3, 8), floats(2, 3, 8, seed=1)
ROWS = [floats(8, seed=seed) for seed in range(3)]
CONV = floats(1, 2, 4, 4), floats(3, 2, 3, 3), floats(3)
CASES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, ROWS[0]], {}),
    ("FastGelu", [X, ROWS[0]], {}),
    ("QuickGelu", [X], {"alpha": 1.2}),
    ("SimplifiedLayerNormalization", [X, ROWS[0]], {"domain": "", "epsilon": 0.1}),
    ("FusedMatMul", [X, SKIP], {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [floats(3, 2, 4), floats(2, 3, 5)], {"transA": 1, "transBatchA": 1}),
    ("FusedGemm", [X[0], SKIP[0].T], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedConv", CONV, {"activation": "Clip", "activation_params": [0.0, 2.0]}),
    ("FusedConv", [*CONV, floats(1, 3, 4, 4)], {"activation": "Relu", "pads": [1] * 4}),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_fused_op(op_type, inputs, options):
    check_op({}, op_type, *inputs, **MICROSOFT | options)


@pytest.mark.parametrize(
    ("op_type", "count"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)]
)
def test_skip_norms_give_their_sum(op_type, count):
    feeds = dict(zip("abcde", [X, SKIP, *ROWS[:count]], strict=False))
    node = make_node(op_type, list(feeds), ["y", "", "", "sum"], epsilon=1e-3, **MICROSOFT)
    check(model_of([node], feeds, ["y", "sum"]), feeds)


def test_embed_layer_norm():
    ids, kinds, mask = np.int32([[[4, 0, 2]], [[0, 1, 1]], [[1, 1, 0]]])
    inputs = ids, kinds, floats(5, 8), floats(4, 8), floats(2, 8), *ROWS[:2], mask
    check_op({}, "EmbedLayerNormalization", *inputs, outputs=3, **MICROSOFT)


@pytest.mark.parametrize("inputs", [[X], [X, None, ROWS[0]], [X] * 6])
def test_wrong_inputs_are_a_clear_error(inputs):
    with pytest.raises(texelrt.TexelError, match="SkipLayerNormalization.*input"):
        check_op({}, "SkipLayerNormalization", *inputs, want=[X], **MICROSOFT)


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES[1::4])
def test_on_the_host_back_end(op_type, inputs, options):
    check_op({"backend": "host", "strict": False}, op_type, *inputs, **MICROSOFT | options)
