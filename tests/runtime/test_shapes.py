"""A new shape costs no compile."""

import numpy as np
import pytest
from support.gpu_tools import assert_close, expected, floats, open_session, relative_error
from support.graph_tools import parse
from support.small_models import encoder, sentences

import texelrt
from texelrt.runtime import program


def relu6():
    text = "g (float[n, h, w, c] x) => (float[n, h, w, c] y) { y = Clip (x, low, high) }"
    return parse(text, low=np.float32(0), high=np.float32(6))


def run_relu6(session, *shape):
    x = 5 * floats(*shape)
    assert_close(session.run(None, {"x": x})[0], np.clip(x, 0, 6))


@pytest.mark.parametrize(("uniforms", "shaders"), [(True, 1), (False, 3)])
def test_relu6_compiles_one_shader_for_three_shapes(uniforms, shaders):
    with open_session(relu6(), shape_uniforms=uniforms) as session:
        for shape in [(1, 17, 17, 192), (1, 33, 33, 48), (1, 9, 9, 384)]:
            run_relu6(session, *shape)
        assert session.stats.shaders_compiled == session.stats.plans_built == shaders


def test_a_broadcast_of_rank_6_compiles_one_shader():
    text = """g (float[?, ?, ?, ?, ?, ?] a, float[?, ?, ?, ?, ?, ?] b) => (float[] y) {
        y = Add (a, b) }"""
    with open_session(parse(text)) as session:
        for n in [(2, 3, 4, 5, 6, 7), (3, 2, 5, 4, 2, 8), (4, 5, 2, 2, 3, 3)]:
            a, b = floats(n[0], 1, n[2], n[3], 1, n[5]), floats(1, n[1], n[2], 1, n[4], n[5])
            assert_close(session.run(None, {"a": a, "b": b})[0], a + b)
        assert session.stats.shaders_compiled == 1


def test_an_encoder_over_random_shapes_needs_few_shaders_and_plans():
    model, rng = encoder(), np.random.default_rng(0)
    with open_session(model) as session:
        session.run(None, sentences(32, 256))
        before = session.stats
        # Even in the logarithm: small shapes are where kernels change, and they are quick.
        for batch, length in np.exp2(rng.uniform([0, 1], [5, 8], (40, 2))).astype(int):
            feeds = sentences(batch, length)
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < 1e-4
        assert session.stats.shaders_compiled - before.shaders_compiled <= 12
        assert session.stats.plans_built - before.plans_built <= 8


def test_literal_sizes_give_the_same_answers():
    model = encoder()
    with open_session(model, shape_uniforms=False) as session:
        for feeds in (sentences(3, 7), sentences(2, 12), sentences(3, 7)):
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < 1e-4
        assert session.stats.plans_built == 2


def test_the_least_recently_used_plan_is_dropped(monkeypatch):
    monkeypatch.setattr(program, "_MOST_STAGES", 3)
    with open_session(relu6(), shape_uniforms=False) as session:
        counts, held = [], []
        for size in (8, 7, 6, 8, 5, 8, 7):
            run_relu6(session, 1, 1, 1, size)
            counts.append(session.stats.plans_built)
            held.append(session.stats.device_bytes)
        assert counts == [1, 2, 3, 3, 4, 4, 5]
        assert len(set(held[2:])) == 1


def test_memory_grows_geometrically():
    with open_session(relu6()) as session:
        for size in range(1, 257):
            run_relu6(session, 1, size, 4, 64)
        assert session.stats.recordings <= 9
        assert session.stats.device_bytes <= 2.1 * 2 * (256 * 4 * 64 * 4)
        before = session.stats
        run_relu6(session, 1, 3, 5, 7)
        after = session.stats
        assert (after.recordings, after.allocations) == (before.recordings, before.allocations)


def test_a_shape_that_keeps_coming_is_recorded_once_with_its_own_grids():
    with open_session(relu6(), replan=False) as session:
        run_relu6(session, 1, 64, 64, 16)
        for sizes, count in [([3, 40] * 20, 0), ([3] * 40, 1), ([64, 40, 3], 0), ([40] * 40, 1)]:
            before = session.stats.recordings
            for size in sizes:
                run_relu6(session, 1, size, 64, 16)
            assert session.stats.recordings - before == count


def test_a_warm_run_is_one_submit_and_allocates_nothing():
    with open_session(encoder()) as session:
        session.run(None, sentences(4, 12))
        before = session.stats
        for feeds in (sentences(4, 12), sentences(3, 11)):
            session.run(None, feeds)
        before.submits, before.bytes_moved = before.submits + 2, session.stats.bytes_moved
        assert session.stats == before and before.dispatches > 5


def test_warmup_compiles_and_runs_nothing(config):
    with open_session(relu6(), **config) as session:
        session.warmup({"x": (1, 4, 6, 8)})
        before = session.stats
        assert before.shaders_compiled > 0 and before.dispatches == 0
        run_relu6(session, 1, 4, 6, 8)
        after = session.stats
        assert (after.shaders_compiled, after.plans_built) == (before.shaders_compiled, 1)


def test_warmup_takes_arrays_and_needs_no_fixed_shape():
    text = """g (float[4, 6] x, int64[2] shape) => (float[] y) {
        t = Reshape (x, shape)  y = Transpose (t) }"""
    with open_session(parse(text)) as session:
        session.warmup({"shape": np.array([3, 8])})
        (y,) = session.run(None, {"x": floats(4, 6), "shape": np.array([3, 8])})
        assert_close(y, floats(4, 6).reshape(3, 8).T)
        assert session.stats.plans_built == 1


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": (1, 2, 3, 4)}, "no input 'z'"),
        ({}, "no value was given"),
        ({"x": (1, 2)}, "takes rank 4"),
        ({"x": (1, 2, 3, -1)}, "negative"),
        ({"x": (1, 2, 3, 4.5)}, "whole numbers"),
        ({"x": (2**20,) * 4}, "limit"),
        ((1, 2, 3, 4), "dicts"),
    ],
)
def test_warmup_names_what_is_wrong(shapes, message):
    with open_session(relu6()) as session, pytest.raises(texelrt.InputError, match=message):
        session.warmup(shapes)
