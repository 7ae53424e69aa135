"""Steps with branches and loops, whose bodies read values from outside."""

import numpy as np
from onnx import TensorProto, helper

from fuzz.steps.common import FLOAT, partner, step


def _port(name, element=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, element, shape)


@step(1)
def branch(g):
    x, name = g.pick(FLOAT), g.new_name("inner")
    sides = {}
    for side, op_type in (("then_branch", "Max"), ("else_branch", "Sub")):
        node = helper.make_node(op_type, [x.name, partner(g, x).name], [name + side])
        sides[side] = helper.make_graph([node], side, [], [_port(name + side)])
    return g.op("If", [g.operand([], np.bool_)], x.dims, FLOAT, **sides)


@step(1)
def loop(g):
    x, name = g.pick(FLOAT), g.new_name("inner")
    turn, going, before, total, after = (f"{name}_{at}" for at in range(5))
    nodes = [
        helper.make_node("Add", [before, partner(g, x).name], [total]),
        helper.make_node("Tanh", [total], [after]),
    ]
    flag = _port(going, TensorProto.BOOL, [])
    ports = [_port(turn, TensorProto.INT64, []), flag, _port(before)], [flag, _port(after)]
    turns = g.feed([], np.int64, lambda *_: g.randint(0, 4))
    inputs = [g.choice([turns, g.ints(3)]), g.constant(True), x]
    return g.op("Loop", inputs, x.dims, FLOAT, body=helper.make_graph(nodes, "body", *ports))
