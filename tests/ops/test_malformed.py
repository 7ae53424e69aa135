"""A node that breaks ONNX's rules gets an error that names it and the cause."""

import numpy as np
import pytest
from onnx import TensorProto
from support.gpu_tools import check_op, floats

import texelrt

X, ROW, ONE = floats(2, 3), floats(3), np.float32(1)
CASES = [
    ("Add", [X, np.float16(1)], {}, "different types"),
    ("Add", [X, floats(2)], {}, "do not broadcast"),
    ("Sin", [[1, 2]], {}, "cannot be of the type int64"),
    ("Not", [X], {}, "cannot be of the type float32"),
    ("Where", [X, X, X], {}, "'condition' cannot be"),
    ("Sum", [X, None, X], {}, "has no name"),
    ("Mod", [X, X], {"fmod": 2}, "must be 0 or 1"),
    ("BitShift", [[1], [1]], {"direction": "UP"}, "'LEFT' or 'RIGHT'"),
    ("Gelu", [X], {"approximate": "fast"}, "'none' or 'tanh'"),
    ("Clip", [X, ROW], {}, "min must be one value"),
    ("PRelu", [ROW, X], {}, "does not broadcast"),
    ("Cast", [X], {"to": 99}, "unknown element type"),
    ("BitCast", [X], {"to": TensorProto.INT8, "opset": 26}, "differ in width"),
    ("Reshape", [X, [-2, -3]], {"fixed": [0]}, "negative"),
    ("Reshape", [X, ROW], {}, "cannot be of the type"),
    ("Unsqueeze", [X, [1, -3]], {}, "twice"),
    ("Concat", [X, ONE], {"axis": 0}, "ranks disagree"),
    ("Split", [ROW], {"outputs": 2, "opset": 13}, "cannot split"),
    ("Slice", [X, [0, 0], [1, 1], [0, 0]], {}, "twice"),
    ("Tile", [X, [2]], {}, "cannot repeat"),
    ("Range", [0, 5, 0], {}, "delta is 0"),
    ("Range", [ONE, np.float32(np.inf), ONE], {}, "no range"),
    ("Range", [0, 2**60, 1], {}, "over the limit"),
    ("DepthToSpace", [floats(1, 3, 2, 2)], {"blocksize": 2}, "do not make blocks"),
    ("SpaceToDepth", [floats(1, 3, 2, 2)], {"blocksize": 0}, "positive"),
    ("ReverseSequence", [X, [1, 2, 3]], {}, "out of range"),
    ("Trilu", [ROW], {}, "rank 2 or more"),
    ("OneHot", [[1], 3, ROW], {}, "a pair"),
    ("ReduceSum", [X, [2]], {}, "axis 2"),
    ("ReduceSum", [X], {"keepdims": 2}, "must be 0 or 1"),
    ("ArgMax", [floats(0, 2)], {}, "empty"),
    ("LayerNormalization", [ROW, X], {}, "does not broadcast"),
    ("GroupNormalization", [X, ROW, ROW], {"num_groups": 2}, "2 groups"),
    ("BatchNormalization", [X, ROW, ROW, ONE, ROW], {}, "parameter has the shape"),
    ("LpNormalization", [X], {"p": 3}, "1 or 2"),
    ("NegativeLogLikelihoodLoss", [X, [0, 3]], {}, "out of range"),
    ("Det", [X], {}, "square"),
]


@pytest.mark.parametrize(("op", "inputs", "options", "cause"), CASES, ids=[c[0] for c in CASES])
def test_the_cause_is_named(op, inputs, options, cause):
    with pytest.raises(texelrt.TexelError, match=cause) as caught:
        check_op({}, op, *inputs, **options)
    assert op in str(caught.value)
