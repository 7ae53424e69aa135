import numpy as np
from onnx import TensorProto
from onnx.helper import make_node
from support.gpu_tools import check, floats, model_of


def test_a_size_may_be_data_first_and_a_shape_later(config):
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Add", ["shape", "one"], ["longer"]),
        make_node("Add", ["x", "longer"], ["y"]),
        make_node("ConstantOfShape", ["longer"], ["z"]),
    ]
    feeds = {"x": np.int64([5, 6, 7])}
    check(model_of(nodes, feeds, "yz", {"one": np.int64(1)}, shapes={"x": ["n"]}), feeds, **config)


def test_stages_between_host_nodes_share_their_shaders(recwarn):
    nodes = []
    for at in range(40):
        nodes += [
            make_node("Sin", [f"x{at}"], [f"sine{at}"]),
            make_node("Cast", [f"sine{at}"], [f"wide{at}"], to=TensorProto.DOUBLE),
            make_node("Cast", [f"wide{at}"], [f"x{at + 1}"], to=TensorProto.FLOAT),
        ]
    feeds = {"x0": floats(100)}
    stats = check(model_of(nodes, feeds, ["x40"]), feeds, strict=False)
    assert (stats.dispatches, stats.host_nodes, stats.shaders_compiled) == (40, 80, 1)
    assert len(recwarn) == 1


def test_a_tied_embedding_is_on_the_device_once():
    nodes = [
        make_node("Gather", ["table", "ids"], ["x"]),
        make_node("Transpose", ["table"], ["head"]),
        make_node("MatMul", ["x", "head"], ["y"]),
    ]
    feeds, table = {"ids": np.int64([7])}, floats(4096, 128) / 10
    stats = check(model_of(nodes, feeds, constants={"table": table}), feeds)
    assert stats.device_bytes < 1.5 * table.nbytes
