import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from support.gpu_tools import assert_close, check, expected, floats, model_of, open_session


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


@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "gl"])
def test_a_dropped_plan_takes_its_shaders_and_constants_along(backend, monkeypatch):
    monkeypatch.setattr("texelrt.runtime.program._MOST_STAGES", 2)
    nodes = [
        make_node("Shape", ["x"], ["rows"], end=1),
        make_node("Slice", ["table", "zero", "rows", "zero"], ["part"]),
        make_node("Sin", ["part"], ["waves"]),
        make_node("Add", ["x", "waves"], ["y"]),
    ]
    constants = {"table": floats(200, 64), "zero": np.int64([0])}
    model = model_of(nodes, {"x": floats(1)}, "y", constants, shapes={"x": ["n", 64]})
    held = []
    with open_session(model, backend=backend, shape_uniforms=False, cache_dir="") as session:
        for rows in *range(200, 190, -1), 200:
            feeds = {"x": floats(rows, 64)}
            assert_close(session.run(None, feeds)[0], expected(model, feeds)[0])
            held.append(session.stats.device_bytes)
        assert len(session._context.engine._shaders.compiled) <= 2
    assert held[-1] < held[3] + 200 * 64 * 4
