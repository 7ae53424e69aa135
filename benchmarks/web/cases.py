"""The two models that are written both as ONNX and in TF.js's ops."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.scatter import SHAPE, make_case
from benchmarks.workloads import Array, Feeds

Layer = dict[str, Any]
# Of MobileNetV2's stages: the expansion, the width, the number of blocks and the first stride.
_STAGES = (
    *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
    *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
)


def mobilenet_layers() -> list[Layer]:
    layers: list[Layer] = []

    def add(size: int, width: int, stride: int = 1, **more: bool) -> None:
        depth = layers[-1]["width"] if layers else 3
        shape = [size, size, depth, 1 if more.get("depthwise") else width]
        layers.append({"filter": shape, "width": width, "stride": stride, "clips": True, **more})

    add(3, 32, 2)
    for expansion, width, count, stride in _STAGES:
        for block in range(count):
            hidden = layers[-1]["width"] * expansion
            if expansion > 1:
                add(1, hidden)
            add(3, hidden, 1 if block else stride, depthwise=True)
            add(1, width, clips=False, adds=block > 0)
    add(1, 1280)
    add(1, 1000, clips=False, pools=True)
    return layers


def mobilenet(layers: list[Layer], feeds: Feeds) -> tuple[onnx.ModelProto, bytes]:
    """The model, and its seeded weights in TF.js's layout. Both take channels last."""
    rng, packed = np.random.default_rng(0), b""
    nodes = [helper.make_node("Transpose", ["image"], ["x0"], perm=[0, 3, 1, 2])]
    constants = {"zero": np.array(0, np.float32), "six": np.array(6, np.float32)}

    def apply(op: str, *others: str, **attributes: Any) -> None:
        inputs = [nodes[-1].output[0], *others]
        nodes.append(helper.make_node(op, inputs, [f"x{len(nodes)}"], **attributes))

    results = ["x0"]
    for at, layer in enumerate(layers):
        depthwise, (size, _, depth, _) = layer.get("depthwise"), layer["filter"]
        scale = np.float32(((1 + layer["clips"]) / size**2 / (1 if depthwise else depth)) ** 0.5)
        weight = rng.standard_normal(layer["filter"], np.float32) * scale
        bias = rng.standard_normal(layer["width"], np.float32) / 10
        packed += weight.tobytes() + bias.tobytes()
        constants[f"w{at}"] = weight.transpose((2, 3, 0, 1) if depthwise else (3, 2, 0, 1))
        constants[f"b{at}"] = bias
        if layer.get("pools"):
            apply("GlobalAveragePool")
        strides, group = [layer["stride"]] * 2, depth if depthwise else 1
        apply("Conv", f"w{at}", f"b{at}", strides=strides, group=group, auto_pad="SAME_UPPER")
        if layer["clips"]:
            apply("Clip", "zero", "six")
        if layer.get("adds"):
            apply("Add", results[at - 2])
        results.append(nodes[-1].output[0])
    apply("Transpose", perm=[0, 2, 3, 1])
    return _model(nodes, feeds, constants), packed


def scatter() -> tuple[onnx.ModelProto, Feeds]:
    """TF.js's `scatterND` adds rows to zeros."""
    feeds = make_case("add")[0]
    del feeds["data"]
    nodes = [
        helper.make_node("ConstantOfShape", ["shape"], ["zeros"]),
        helper.make_node("ScatterND", ["zeros", *feeds], ["y"], reduction="add"),
    ]
    return _model(nodes, feeds, {"shape": np.array(SHAPE)}), feeds


def _model(
    nodes: list[onnx.NodeProto], feeds: Feeds, constants: dict[str, Array]
) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    output = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "benchmark", inputs, [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
