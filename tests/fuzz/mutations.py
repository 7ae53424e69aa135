"""Damages a random model. It must then run, or raise a TexelError."""

import contextlib
import random
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from support.profiles import PROFILES, simulated

import texelrt
from fuzz.steps import random_case

_ODD = [0, -1, 1, 2, 3, -2, 7, 100, -100, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
_OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def _attribute(rng, graph):
    attribute = rng.choice([a for node in graph.node for a in node.attribute])
    if attribute.ints and rng.random() < 0.7:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(_ODD)
    elif attribute.ints:
        attribute.ints.pop() if rng.random() < 0.5 else attribute.ints.append(1)
    elif attribute.type == attribute.INT:
        attribute.i = rng.choice(_ODD)
    elif attribute.type == attribute.FLOAT:
        attribute.f = rng.choice([np.nan, np.inf, -1, 0])
    else:
        attribute.s = b"odd"


def _constant(rng, graph):
    tensor = rng.choice(graph.initializer)
    array = numpy_helper.to_array(tensor).copy()
    if array.dtype == np.int64 and rng.random() < 0.6:
        array.flat[rng.randrange(array.size or 1)] = rng.choice(_ODD)
    else:
        flat, dtype = array.ravel(), rng.choice(["f2", "f4", "f8", "i1", "u1", "i8", "?"])
        array = rng.choice([flat, flat[1:], flat[:0], array[None], array.T, array.astype(dtype)])
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _input(rng, graph):
    at = rng.randrange(len(graph.node))
    names = [value.name for value in (*graph.input, *graph.initializer)]
    names += [node.output[0] for node in graph.node[:at]]
    graph.node[at].input[rng.randrange(len(graph.node[at].input))] = rng.choice([*names, ""])


def _op_type(rng, graph):
    node = rng.choice(graph.node)
    schemas = [onnx.defs.get_schema(name) for name in _OPS]
    fitting = [s for s in schemas if s.min_input <= len(node.input) <= s.max_input]
    node.op_type = rng.choice(fitting).name
    del node.attribute[:]


def mutated(seed):
    rng, (model, runs) = random.Random(f"mutation {seed}"), random_case(seed)
    if any(node.op_type == "Loop" for node in model.graph.node):
        return mutated(seed + 10**9)  # 2**40 turns would be valid, and never end
    if rng.random() < 0.2:
        data = bytearray(model.SerializeToString())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(min(len(data), 600))] = rng.randrange(256)
        return bytes(data), runs[0]
    for _ in range(rng.randint(1, 2)):
        with contextlib.suppress(IndexError):  # the model has nothing of that kind
            rng.choice([_attribute, _constant, _input, _op_type])(rng, model.graph)
    return model.SerializeToString(), runs[0]


def trial(seed):
    """On the simulator, which also fails at any access outside a tensor."""
    data, feeds = mutated(seed)
    with warnings.catch_warnings(), contextlib.suppress(texelrt.TexelError):
        warnings.simplefilter("ignore")
        with simulated(data, PROFILES["webgpu"], strict=False) as session:
            session.run(None, feeds)
