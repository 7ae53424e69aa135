"""Every op for which the host trusts ONNX's reference, beside onnxruntime.

The forms are those of ONNX's node tests and of random graphs. The reference made most of the node
tests' results, so their floats are shuffled here, and onnxruntime gives the results.
"""

import collections
import contextlib
import copy
import re

import numpy as np
import onnx
import pytest
from fuzz.trials import trial
from onnx.helper import make_node, make_opsetid
from onnxruntime.capi import _pybind_state as errors
from support import node_suite
from support.gpu_tools import expected, floats, model_of

from texelrt.graph.load import load_model
from texelrt.host import reference

# For these the only evidence is the results in ONNX's node tests.
UNMATCHED = {"Adagrad", "Adam", "BitCast", "CumProd", "DequantizePacked", "Expm1", "FlexAttention"}
UNMATCHED |= {"GeGLU", "GroupedMatMul", "ImageDecoder", "LinearAttention", "Log1p", "LogCumSumExp"}
UNMATCHED |= {"Momentum", "SequenceMap", "SwiGLU"}
# Forms that are random or newer than onnxruntime, or where it departs from the specification.
LEFT_OUT = "training_dropout|scatter.*_mean|mvn_zero|qk_matmul.*causal"
LEFT_OUT += "|pool.*dilations_(same|large.*1_ceil_mode_is_True)|to_(B?FLOAT[48]|BFLOAT|U?INT[24])"
RANDOM = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
FAILURES = errors.Fail, errors.InvalidGraph, errors.NotImplemented, errors.InvalidArgument
X = floats(3, 4)
MORE = [
    (make_node("Scaler", ["x"], ["y"], offset=[0.5], scale=[3.0], domain="ai.onnx.ml"), X),
    (make_node("Scaler", ["x"], ["y"], offset=X[0], scale=X[1], domain="ai.onnx.ml"), X),
    (make_node("Binarizer", ["x"], ["y"], threshold=float(X[1, 1]), domain="ai.onnx.ml"), X),
]


def referred(model, feeds):
    """None for a form that is not trusted."""
    loaded = load_model(model)
    (node,), values = loaded.graph.nodes, loaded.graph.constants | feeds
    if not reference.is_right(node, [values.get(name) for name in node.inputs]):
        return None
    return list(reference.Reference(loaded.opsets).run(node, values).values())


@pytest.fixture(scope="module")
def forms():
    found, rng = collections.defaultdict(list), np.random.default_rng(0)
    for case in node_suite.cases().values():
        nodes = case.model.graph.node
        if len(nodes) > 1 or re.search(LEFT_OUT, case.name):
            continue
        inputs = node_suite.as_arrays(list(case.data_sets[0][0]))
        if not all(
            isinstance(x, np.ndarray) and x.dtype.type.__module__ == "numpy" for x in inputs
        ):
            continue
        model, feeds = copy.deepcopy(case.model), {}
        model.ir_version = 10
        for entry in model.opset_import:
            entry.version = min(entry.version, 24)
        for port, x in zip(model.graph.input, inputs, strict=True):
            is_data = x.dtype.kind == "f" and port.name == model.graph.input[0].name
            feeds[port.name] = rng.permutation(x.ravel()).reshape(x.shape) if is_data else x
        found[nodes[0].op_type].append((case, model, feeds))
    for node, x in MORE:
        model = model_of([node], {"x": x})
        model.opset_import.append(make_opsetid("ai.onnx.ml", 3))
        found[node.op_type].append((None, model, {"x": x}))
    return found


def widened(model, feeds):
    model = copy.deepcopy(model)
    for port in model.graph.input:
        if port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            port.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return model, {k: x.astype(float) if x.dtype == np.float32 else x for k, x in feeds.items()}


@pytest.mark.parametrize("op_type", sorted(reference._FORMS.keys() - UNMATCHED - RANDOM))
def test_it_agrees_with_onnxruntime(op_type, forms):
    compared = 0
    for case, model, feeds in forms[op_type]:
        want = None
        with contextlib.suppress(*FAILURES, RuntimeError, errors.RuntimeException):
            want = expected(model, feeds)
        for given in ((model, feeds), widened(model, feeds)) if want else ():
            got = referred(*given)
            for mine, other in zip(got or want, want, strict=True):
                assert mine.shape == other.shape, case and case.name
                if other.dtype.kind == "f":
                    step = 1e-2 if other.itemsize == 2 else 1e-3
                    np.testing.assert_allclose(mine, other, step, step, err_msg=case and case.name)
                else:
                    np.testing.assert_array_equal(mine, other, err_msg=case and case.name)
            compared += got is not None
    assert compared


@pytest.mark.parametrize("op_type", sorted(UNMATCHED))
def test_the_others_pass_onnxs_own_tests(op_type, no_onnxruntime):
    cases = node_suite.cases().values()
    own = [case for case in cases if [n.op_type for n in case.model.graph.node] == [op_type]]
    assert {node_suite.run_case(case, backend="host").status for case in own[:4]} == {"pass"}


@pytest.mark.parametrize("seed", range(200, 212))
def test_random_graphs_on_the_host_alone(seed, no_onnxruntime):
    trial(seed, "host")
