import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import check, check_op, floats, model_of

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


def test_every_activation_of_fused_gemm(language):
    parameters = dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), "")
    parameters |= dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), "alpha")
    parameters |= dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), "alpha beta")
    parameters["Selu"] = "alpha gamma"
    nodes = []
    for name, keys in parameters.items():
        given = {f"activation_{k}": v for k, v in zip(keys.split(), (0.3, 0.7), strict=False)}
        nodes.append(make_node("FusedGemm", "xw", [name], activation=name, **given, **MICROSOFT))
    feeds = {"x": X[0], "w": SKIP[0].T}
    check(model_of(nodes, feeds, list(parameters)), feeds, **language)


@pytest.mark.parametrize(
    ("inner", "options"),
    [
        (4, {"k": 1, "activation_type": "relu"}),
        (4, {"k": 2, "activation_type": "gelu", "normalize_routing_weights": 1}),
        (8, {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5}),
    ],
)
def test_mixture_of_experts(language, inner, options):
    up, down = (floats(3, inner, 8), floats(3, inner)), (floats(3, 8, 4), floats(3, 8))
    check_op(language, "MoE", X, floats(6, 3), *up, *down, **options, **MICROSOFT)


@pytest.mark.parametrize(("queries", "past"), [(4, 4), (1, 6)])
def test_grouped_attention_on_a_cache_that_another_layer_wrote(language, queries, past):
    nothing, cache = floats(1, 0, 16), [floats(1, 1, past, 16, seed=seed) for seed in (0, 1)]
    lengths = np.int32([past - 1]), np.int32([past])
    inputs = floats(1, queries, 32), nothing, nothing, *cache, *lengths
    heads = {"num_heads": 2, "kv_num_heads": 1}
    check_op(language, "GroupQueryAttention", *inputs, outputs=3, **heads, **MICROSOFT)


def test_the_domain_need_not_be_imported():
    model = model_of([make_node("Gelu", "x", "y", **MICROSOFT)], {"x": X})
    del model.opset_import[1:]
    check(model, {"x": X})
