import numpy as np
import onnx
import pytest
from support.graph_tools import as_model, assert_same, normal, parse, run

from texelrt.graph.convert import function_graph, has_function, node_proto
from texelrt.graph.load import load_model
from texelrt.graph.ports import port_proto


@pytest.mark.parametrize(
    "opset, call",
    [
        (14, "y = Relu (x)"),  # older than its body
        (18, "y = Selu (x)"),
        (18, "y = Selu <gamma = 3.0> (x)"),
        (20, 'y = Gelu <approximate = "tanh"> (x)'),
        (13, "y = Softmax <axis = 0> (x)"),
        (13, "y = Clip (x, , k)"),
        (17, "y = LayerNormalization (x, s)"),
        (18, "z, , y = LayerNormalization (x, s, s)"),
        (18, "y = ReduceL1 <keepdims = 0> (x)"),
    ],
)
def test_a_function_body_computes_its_op(opset, call):
    model = parse(f"g (float[2, 3] x, float[3] s, float k) => (float[] y) {{ {call} }}", opset)
    feeds = {"x": normal(2, 3), "s": normal(3), "k": np.array(0.1, np.float32)}
    node = load_model(model).graph.nodes[0]
    types = {"": onnx.TypeProto(), **{port.name: port.type for port in model.graph.input}}
    assert has_function(node)
    body = function_graph(node, [types[name] for name in node.inputs])
    ports = zip(body.inputs + body.outputs, node.inputs + node.outputs, strict=True)
    assert all(bool(port.name) == bool(name) for port, name in ports)
    given = {p.name: feeds[name] for p, name in zip(body.inputs, node.inputs, strict=True) if name}
    body.inputs = [port for port in body.inputs if port.name]
    body.outputs = [body.outputs[node.outputs.index("y")]]
    assert_same(run(as_model(body, body.nodes[0].opset), **given), run(model, **feeds))


def test_an_op_without_a_body():
    node = load_model(parse("g (float x) => (float y) { y = Neg (x) }")).graph.nodes[0]
    assert not has_function(node) and function_graph(node, [onnx.TypeProto()]) is None


@pytest.mark.parametrize(
    "call",
    [
        'y = Resize <mode = "cubic", cubic_coeff_a = -1.0, axes: ints = []> (x, , x)',
        'y = my.Odd <f = [1.0, 2.0], i = 3, s = ["a", "é"]> (x)',
    ],
)
def test_a_node_comes_back_as_it_was(call):
    model = parse(f"g (float x) => (float y) {{ {call} }}", 18)
    proto = node_proto(load_model(model).graph.nodes[0])
    assert onnx.printer.to_text(proto) == onnx.printer.to_text(model.graph.node[0])


@pytest.mark.parametrize(
    "declared, spelt",
    [
        ("bfloat16[n, 2]", "tensor(bfloat16)"),
        ("optional(seq(double[]))", "optional(seq(tensor(double)))"),
        ("seq(map(int64, float[]))", "seq(map(int64,tensor(float)))"),
    ],
)
def test_a_type_comes_back_as_it_was(declared, spelt):
    model = parse(f"g ({declared} x) => (float y) {{ y = my.Odd (x) }}")
    port = load_model(model).graph.inputs[0]
    assert port.type == spelt and port_proto(port).type == model.graph.input[0].type


def test_a_body_may_use_ops_that_it_does_not_import():
    model = parse("g (float[1, 2, 3, 4] x) => (float[] y) { y = my.FlexAttention (x, x, x) }")
    model.opset_import[1].domain = model.graph.node[0].domain = "ai.onnx.preview"
    body = function_graph(load_model(model).graph.nodes[0], [model.graph.input[0].type] * 3)
    assert "Softmax" in [node.op_type for node in body.nodes]
