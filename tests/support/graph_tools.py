"""Small models for the tests of texelrt.graph."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from texelrt.graph.convert import graph_proto


def parse(text, opset=17, **constants):
    """A model from ONNX's text syntax, with arrays as further initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>{text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def as_model(graph, opset=17):
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph_proto(graph), ir_version=10, opset_imports=imports)


def run(model, **feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5, strict=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
