"""DynamicQuantizeLSTM, as an LSTM between the ops that decode its operands."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from texelrt.graph.model import Graph, Node, Port
from texelrt.ops.cells import QUANTIZES
from texelrt.ops.control import LOOPS
from texelrt.ops.microsoft import DOMAIN
from texelrt.ops.table import Call, op
from texelrt.primitives.tensor import Tensor


@op("DynamicQuantizeLSTM", domain=DOMAIN, word="lstm")
def dynamic_quantize_lstm(
    call: Call,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
) -> list[Tensor | None]:
    inputs = x, w, r, bias, lengths, hidden, cell, peepholes, w_scale, w_zero, r_scale, r_zero
    graph = replace(_expanded(call.node), inputs=list(map(Port, call.node.inputs)))
    results = iter(call.tracing.inline(graph, inputs))
    return [next(results) if name else None for name in call.node.outputs]


def _expanded(node: Node) -> Graph:
    x, w, r, *others, w_scale, w_zero, r_scale, r_zero = node.inputs
    label, columns = node.name or next(filter(None, node.outputs)), "\0columns"
    graph = Graph(
        [], [], [Port(name) for name in node.outputs if name], {columns: np.array([0, 1, -1])}
    )

    def add(op_type: str, *inputs: str, count: int = 1, **attributes: object) -> list[str]:
        outputs = [f"\0{len(graph.nodes)}.{at}" for at in range(count)]
        graph.nodes.append(Node(op_type, list(inputs), outputs, attributes, label, opset=21))
        return outputs

    def decoded(codes: str, scale: str, zero: str) -> list[str]:
        """Each direction has one scale, or one for each column."""
        codes, zero = (add("Cast", name, to=TensorProto.FLOAT)[0] for name in (codes, zero))
        centred = add("Sub", codes, *add("Reshape", zero, columns))
        values = add("Mul", *centred, *add("Reshape", scale, columns))
        return add("Transpose", *values, perm=[0, 2, 1])

    rounded = add("DequantizeLinear", *add("DynamicQuantizeLinear", x, count=3))
    inputs = [*rounded, *decoded(w, w_scale, w_zero), *decoded(r, r_scale, r_zero), *others]
    attributes = node.attributes | {QUANTIZES: 1}
    graph.nodes.append(Node("LSTM", inputs, node.outputs, attributes, label, opset=21))
    return graph


LOOPS["DynamicQuantizeLSTM"] = _expanded
