"""Models that ask for too much are refused at once, and large ones load in linear time."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import assert_close, expected, floats, model_of, open_session
from support.profiles import PROFILES, simulated

import texelrt

HUGE = np.array([2**16, 2**16])


def oversize(dtype):
    """Nodes whose results have billions of elements, each with its inputs."""
    one, long = np.ones((1, 1), dtype), np.ones((2**16, 1), dtype)
    yield "ConstantOfShape", [HUGE], {}
    yield "Expand", [one, HUGE], {}
    yield "Tile", [one, HUGE], {}
    yield "Pad", [one, np.tile(HUGE, 2)], {}
    yield "Range", [np.array(x, dtype) for x in (0, 2**32, 1)], {}
    yield "Resize", [one, np.zeros(0, "f4"), np.zeros(0, "f4"), HUGE], {}
    yield "OneHot", [np.zeros(2**16, np.int64), HUGE[0], np.ones(2, dtype)], {}
    yield "Add", [long, long.T], {}
    yield "MatMul", [long, long.T], {}
    yield "Gather", [long.T, np.zeros(2**16, np.int64)], {}
    yield "Conv", [one[None, None], one[None, None]], {"pads": [2**16] * 4}
    yield "Expand", [one, np.ones(100, np.int64)], {}


def refuse_all():
    for backend, dtype in (("vulkan", "f4"), ("vulkan", "f8"), ("host", "f4")):
        for op_type, inputs, attributes in oversize(dtype):
            for fed in (False, True):
                values = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs)}
                feeds, constants = (values, {}) if fed else ({}, values)
                node = make_node(op_type, values, ["y"], **attributes)
                model = model_of([node], feeds, constants=constants)
                try:
                    texelrt.InferenceSession(model, backend).run(None, feeds)
                    print(backend, dtype, op_type, fed, "ran")
                except texelrt.TexelError as error:
                    if "limit" not in str(error):
                        print(backend, dtype, op_type, fed, error)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
def test_oversize_results_are_refused_under_caps_on_memory_and_time():
    code = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from robustness.test_limits import refuse_all
refuse_all()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "ignore", "-c", code]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr


GRAPHS = {
    "maps": lambda at: [["Tanh", "Neg", "Abs"][at % 3], [f"v{at}"]],
    "views": lambda at: ["Transpose", [f"v{at}"]],
    "layers": lambda at: ["MatMul", [f"v{at}", "w"]] if at % 2 else ["Max", [f"v{at}", "v0"]],
    "constants": lambda at: ["Neg", [f"v{at}" if at else "w"]],
    "outputs": lambda at: ["Neg", ["v0"]],
}


def long_graph(kind, length):
    nodes = [make_node(*GRAPHS[kind](at), [f"v{at + 1}"]) for at in range(length)]
    outputs = [node.output[0] for node in (nodes if kind == "outputs" else nodes[-1:])]
    feeds = {"v0": floats(4, 4)}
    return model_of(nodes, feeds, outputs, {"w": floats(4, 4, seed=1) / 4}), feeds


def calls_to_first_result(model, feeds):
    """Python's calls stand for time, which a busy machine would blur."""
    calls = 0

    def count(*event):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        with open_session(model) as session:
            results = session.run(None, feeds)
    finally:
        sys.setprofile(None)
    assert_close(results[-1], expected(model, feeds)[-1])
    return calls


@pytest.mark.parametrize("kind", GRAPHS)
def test_the_work_of_loading_is_linear(kind):
    short, long = (calls_to_first_result(*long_graph(kind, length)) for length in (100, 400))
    assert long < 4.6 * short


def test_reshapes_that_never_cancel_do_not_blow_up():
    nodes = [
        make_node(
            *(["Transpose", [f"v{at}"]] if at % 2 else ["Reshape", [f"v{at}", f"s{at % 4}"]]),
            [f"v{at + 1}"],
        )
        for at in range(60)
    ]
    feeds, shapes = {"v0": floats(10, 21)}, {"s0": np.array([6, 35]), "s2": np.array([14, 15])}
    model = model_of(nodes, feeds, ["v60"], shapes)
    with simulated(model, PROFILES["least"]) as session:
        assert_close(session.run(None, feeds)[0], expected(model, feeds)[0])
