"""A short form of `robustness.soak`."""

import sys

import pytest
from onnx.helper import make_node
from robustness import soak
from support.gpu_tools import floats, model_of

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
BACKENDS = [{"backend": name} for name in ("vulkan", "webgpu", "gl")]


@on_linux
@pytest.mark.parametrize("options", BACKENDS, ids=str)
def test_memory_stays_flat(options):
    for host, device in (
        soak.growth_over_runs(600, options),
        soak.growth_over_sessions(8, options),
    ):
        assert host < 8 * 2**20
        assert device <= 0


def test_repeats_give_the_same_bits():
    feeds = {"a": floats(40, 70), "b": floats(70, 384)}
    nodes = [make_node("MatMul", ["a", "b"], ["p"]), make_node("Softmax", ["p"], ["y"])]
    assert soak.distinct_results(model_of(nodes, feeds), feeds, 100, {}) == 1
