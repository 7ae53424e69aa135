import gc

from onnx.helper import make_node
from support.gpu_tools import check, floats, model_of

from texelrt.primitives.tensor import Tensor


def live_tensors():
    """Each collection frees one layer of expressions, which then lets go of the next."""
    while gc.collect():
        pass
    return sum(type(thing) is Tensor for thing in gc.get_objects())


def test_a_closed_session_lets_go_of_its_tensors_and_their_weights():
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Relu", ["h"], ["y"])]
    feeds = {"x": floats(2, 8)}
    before = live_tensors()
    check(model_of(nodes, feeds, constants={"w": floats(8, 8)}), feeds)
    assert live_tensors() <= before
