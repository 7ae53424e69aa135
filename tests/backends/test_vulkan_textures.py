"""Tensors in Vulkan's 3D images."""

import numpy as np
import pytest
from support.gpu_tools import assert_close, check, expected, floats, open_session, relative_error
from support.graph_tools import normal, parse
from support.small_models import convnet, encoder, sentences

from texelrt.backends.vulkan import images, pipelines
from texelrt.kernels.images import PACKED_DIMS, extents

# The second kernel reads neighbours, so the first must store its result.
POOL = parse("""g (float[n, c, h, w] x) => (float[] y) {
    t = Exp (x)  y = MaxPool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (t) }""")
RELU = parse("g (float[] x) => (float[] y) { y = Relu (x) }")


@pytest.fixture
def made(monkeypatch):
    """The extent and the bits of each image that is made, but for the one that probes memory."""
    found, bind, create = [], images.Image.bind, images.Image.__init__

    def note(image, gpu, *facts):
        create(image, gpu, *facts)
        image.facts = facts

    monkeypatch.setattr(images.Image, "__init__", note)
    monkeypatch.setattr(images.Image, "bind", lambda i, *at: (found.append(i.facts), bind(i, *at)))
    return found


@pytest.mark.parametrize(
    ("shape", "by_layout"),
    [
        ([], [(1, 1, 1), (1, 1, 1), (1, 1, 1)]),
        ([10], [(3, 1, 1), (10, 1, 1), (10, 1, 1)]),
        ([128, 768], [(192, 128, 1), (768, 32, 1), (768, 128, 1)]),
        ([5, 3, 7], [(2, 3, 5), (7, 1, 5), (7, 3, 2)]),
        ([2, 5, 3, 7], [(2, 3, 10), (7, 1, 10), (7, 3, 4)]),
        ([1, 3, 224, 224], [(56, 224, 3), (224, 56, 3), (224, 224, 1)]),
        ([32000, 4096], [(1024, 32000, 1), (4096, 8000, 1), (4096, 32000, 1)]),
    ],
)
def test_extents(shape, by_layout, made):
    assert [extents(shape, packed) for packed in range(3)] == by_layout
    if np.prod(shape) < 2**20:
        for name in PACKED_DIMS:
            check(RELU, {"x": np.asarray(floats(*shape))}, storage="texture", packed_dim=name)
        assert [extent for extent, _ in made] == by_layout


def test_one_module_serves_every_packed_dimension(monkeypatch):
    used, create = [], pipelines._pipeline

    def note(gpu, shader, code, *rest):
        used[-1][code] = {memory.packed for memory in shader.bindings} - {None}
        return create(gpu, shader, code, *rest)

    monkeypatch.setattr(pipelines, "_pipeline", note)
    for name in PACKED_DIMS:
        used.append({})
        check(convnet(), {"x": floats(2, 3, 6, 7)}, storage="texture", packed_dim=name)
    assert used[0].keys() == used[1].keys() == used[2].keys() and len(used[0]) > 3
    assert [set().union(*modules.values()) for modules in used] == [{0}, {1}, {2}]


@pytest.mark.parametrize("packed_dim", PACKED_DIMS)
def test_limits_follow_a_resize(packed_dim, made):
    with open_session(POOL, storage="texture", packed_dim=packed_dim) as session:
        counts = []
        for shape in [(2, 8, 16, 16), (1, 3, 9, 14), (2, 5, 3, 2), (3, 9, 17, 5), (2, 9, 18, 6)]:
            feeds = {"x": floats(*shape)}
            assert_close(session.run(None, feeds)[0], expected(POOL, feeds)[0])
            counts.append(len(made))
        assert counts == [2, 2, 2, 4, 4] and session.stats.plans_built == 1


def test_what_outgrows_an_image_gets_another_packing_or_a_buffer(made):
    with open_session(RELU, storage="texture", max_texture_size=8) as session:
        for shape in [(8, 32), (32, 8), (9, 9), (2, 1, 2, 1, 2)]:
            x = floats(*shape)
            assert_close(session.run(None, {"x": x})[0], np.maximum(x, 0))
    assert made == [((8, 8, 1), 32)] * 2


@pytest.mark.parametrize("packed_dim", ["auto", *PACKED_DIMS])
@pytest.mark.matrix_units
@pytest.mark.parametrize(("precision", "limit"), [("f32", 1e-4), ("f16", 1e-2)])
def test_models(packed_dim, precision, limit, made):
    options = {"storage": "texture", "packed_dim": packed_dim, "precision": precision}
    cases = [(convnet(), {"x": floats(2, 3, 6, 7)}), (encoder(), sentences(3, 7))]
    for model, feeds in cases[: 2 if packed_dim == "auto" else 1]:
        with open_session(model, **options) as session:
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < limit
    assert len(made) > 3 and (16 in {bits for _, bits in made}) == (precision == "f16")


@pytest.mark.parametrize("longest", [4096, 2048, 128])
def test_depthwise_over_many_channels(longest):
    text = """g (float[1, 816, 12, 10] x) => (float[] y) {
        t = Conv <group = 816, pads = [1, 1, 1, 1]> (x, w)  y = Relu (t) }"""
    model, feeds = parse(text, w=normal(816, 1, 3, 3)), {"x": floats(1, 816, 12, 10)}
    check(model, feeds, storage="texture", packed_dim="channels", max_texture_size=longest)


def test_a_warm_run_allocates_nothing_and_closing_frees_all():
    with open_session(POOL, storage="texture") as session:
        session.run(None, {"x": floats(2, 5, 6, 7)})
        before = session.stats
        session.run(None, {"x": floats(1, 5, 6, 5)})
        before.submits, before.bytes_moved = before.submits + 1, session.stats.bytes_moved
        assert session.stats == before
    assert session.stats.device_bytes == 0
