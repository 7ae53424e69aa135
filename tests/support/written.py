"""Models whose nodes are written in ONNX's text syntax."""

import onnx.parser
from onnx.helper import make_opsetid

from support.gpu_tools import model_of


def written(nodes, feeds, outputs="y", constants=None, free=False, opset=21, ml=3):
    """With `free`, no size of an input is declared."""
    parsed = onnx.parser.parse_graph(f"g () => () {{ {nodes} }}")
    shapes = {name: [None] * x.ndim for name, x in feeds.items()} if free else None
    model = model_of(parsed.node, feeds, outputs.split(), constants, opset, shapes)
    model.opset_import.append(make_opsetid("ai.onnx.ml", ml))
    return model
