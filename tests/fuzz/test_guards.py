"""The guards and the poison must catch planted faults."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import floats, model_of, open_session

from fuzz.guards import guarded
from texelrt.shader.builder import Builder


def repeated(backend, x):
    with open_session(model_of([make_node("Neg", ["x"], ["y"])], {"x": x}), backend=backend) as s:
        return [s.run(None, {"x": x})[0] for _ in range(2)][1]


def plant(monkeypatch, offsets):
    store = Builder.store

    def misplaced(b, memory, index, value):
        for offset in offsets:
            store(b, memory, index + offset, value)

    monkeypatch.setattr(Builder, "store", misplaced)


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
def test_a_write_past_the_end(monkeypatch, backend):
    plant(monkeypatch, [0, 2])
    with guarded(apart=True), pytest.raises(AssertionError, match="past the end"):
        repeated(backend, floats(8))


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
def test_an_element_that_is_never_written(monkeypatch, backend):
    plant(monkeypatch, [1])
    with guarded(apart=False):
        assert np.isnan(repeated(backend, floats(8))[0])
