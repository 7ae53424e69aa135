"""GGUF's block types, against the `gguf` package's own decoding."""

import gguf
import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import CONFIGS, floats, model_of, open_session, relative_error, shaders_run
from support.profiles import DEVICES, simulated

import texelrt
from texelrt.kernels.compute import ComputeTarget
from texelrt.ops.blocks import KINDS


def random_blocks(name, rows, columns):
    """Random bytes, from those blocks whose scales came out moderate, and what they stand for."""
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // weights
    pool = rng.integers(0, 256, (60 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.quants.dequantize(pool, kind)).max(axis=1)
    data = pool[(largest > 0.1) & (largest < 100)][:count].reshape(rows, -1)
    return data, gguf.quants.dequantize(data, kind).astype(np.float64)


def decoded(name):
    return make_node("DequantizeBlocks", ["data"], ["w"], domain="texelrt", kind=name)


@pytest.mark.parametrize(("at", "name"), list(enumerate(KINDS)))
def test_blocks_are_decoded_by_their_readers(at, name):
    data, weights = random_blocks(name, 6, 512)
    nodes = [
        decoded(name),
        make_node("Gather", ["w", "ids"], ["rows"]),
        make_node("Transpose", ["w"], ["turned"]),
        make_node("MatMul", ["x", "turned"], ["y"]),
    ]
    feeds = {"ids": np.array([5, 0, 3]), "x": floats(1, 512)}
    config = CONFIGS[("vulkan", "webgpu", "vulkan", "gl")[at % 4]]
    with open_session(model_of(nodes, feeds, ["rows", "y"], {"data": data}), **config) as session:
        rows, y = session.run(None, feeds)
        assert session.stats.dispatches == 2 or config["backend"] == "gl"
    np.testing.assert_allclose(rows, weights[feeds["ids"]], 1e-6, 1e-5)
    assert relative_error(y, feeds["x"] @ weights.T) < 1e-5


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("at", "name"), list(enumerate(KINDS)))
def test_each_kind_in_vectors_and_in_tiles(monkeypatch, at, name, rows):
    def widest(target, kernel):
        """The tiling in which an invocation decodes most."""
        return max(
            target.choices(kernel),
            key=lambda x: x.columns * x.depth / (x.split.rows * x.split.columns * x.split.depth),
        )

    monkeypatch.setattr(ComputeTarget, "choose", widest)
    data, weights = random_blocks(name, 70, 512)
    nodes = [decoded(name), make_node("Gemm", ["x", "w"], ["y"], transB=1)]
    feeds, device = {"x": floats(rows, 512)}, ("h100", "tgl", "navi31", "renoir")[at % 4]
    precision, limit = ("f32", 1e-5) if at % 2 else ("f16", 2e-3)
    model = model_of(nodes, feeds, constants={"data": data})
    y, (key,) = shaders_run(simulated(model, DEVICES[device], precision=precision), feeds)
    assert ("_vectors_" in key) == (rows == 1)
    assert relative_error(y, feeds["x"] @ weights.T) < limit


@pytest.mark.parametrize(
    ("name", "width", "message"),
    [("Q9_9", 18, "no block type 'Q9_9'"), ("Q4_0", 20, "whole blocks of 18 bytes")],
)
def test_bytes_that_are_not_blocks_are_refused(name, width, message):
    nodes, feeds = [decoded(name), make_node("Add", ["w", "x"], ["y"])], {"x": floats(1)}
    model = model_of(nodes, feeds, constants={"data": np.zeros((2, width), np.uint8)})
    with pytest.raises(texelrt.ModelError, match=message):
        open_session(model).run(None, feeds)
