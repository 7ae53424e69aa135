import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import floats, model_of

import texelrt


@pytest.fixture
def model(tmp_path):
    """y = x @ [[1, 2, 3], [4, 5, 6]]"""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    weights = {"w": np.float32([[1, 2, 3], [4, 5, 6]])}
    proto = model_of(nodes, {"x": floats(1, 2)}, constants=weights, shapes={"x": ["batch", 2]})
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["batch", "width"]))
    proto.graph.input.append(helper.make_tensor_value_info("w", 1, [2, 3]))
    proto.producer_name, proto.model_version, proto.doc_string = "maker", 7, "Größe"
    helper.set_model_props(proto, {"character": "a\nb"})
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    return tmp_path / "model.onnx"


@pytest.fixture
def classifier(tmp_path):
    """As scikit-learn's are exported: no node that works has a GPU form."""
    linear = {"coefficients": [1.0, 0.0, 0.0, 1.0], "intercepts": [0.0, 0.0]}
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        helper.make_node(
            "LinearClassifier", ["x"], ["label", "s"], classlabels_ints=[3, 4], **linear, **ml
        ),
        helper.make_node("Identity", ["label"], ["y"]),
        helper.make_node("ZipMap", ["s"], ["scores"], classlabels_int64s=[3, 4], **ml),
    ]
    proto = model_of(nodes, {"x": floats(1, 2)}, ("y", "scores"))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    (tmp_path / "classifier.onnx").write_bytes(proto.SerializeToString())
    return tmp_path / "classifier.onnx"


@pytest.fixture
def install():
    def install(**options):
        texelrt.compat.install(**{"backend": "vulkan", "strict": True, **options})

    yield install
    texelrt.compat.uninstall()
