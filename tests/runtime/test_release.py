import gc
import weakref

from gpu_tools import floats, model_of, open_session
from onnx.helper import make_node


def test_a_dropped_session_lets_go_of_its_weights_on_the_host():
    feeds, nodes = {"x": floats(2, 8)}, [make_node("MatMul", ["x", "w"], ["y"])]
    with open_session(model_of(nodes, feeds, constants={"w": floats(8, 8)})) as session:
        session.run(None, feeds)
        weights = weakref.ref(session._graph.constants["w"])
    del session
    gc.collect()
    assert weights() is None
