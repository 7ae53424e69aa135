import gc
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support.glsl_tools import complaints
from support.gpu_tools import (
    assert_close,
    check,
    expected,
    floats,
    model_of,
    open_session,
    relative_error,
)
from support.small_models import encoder, sentences

import texelrt
from texelrt.backends.gl.gpu import gpus
from texelrt.shader import glsl

node = helper.make_node
either_packing = pytest.mark.parametrize("pack", [True, False])


def open_gl(model, **options):
    return open_session(model, backend="gl", **options)


def layer():
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["y"])]
    constants = {"w": floats(7, 21)}
    return model_of(nodes, {"x": floats(3, 7)}, constants=constants, shapes={"x": ["n", 7]})


def run_layer(session, rows):
    feeds = {"x": floats(rows, 7)}
    assert_close(session.run(None, feeds)[0], expected(layer(), feeds)[0])


def test_glslang_is_there_and_refuses_what_es_300_lacks(tmp_path):
    shader = "#version 300 es\nout highp int y; void main() { y = %s; }"
    assert not complaints([shader % "1"], tmp_path)
    assert "bitCount" in complaints([shader % "1", shader % "bitCount(1)"], tmp_path)


def test_depthwise_over_816_channels_has_one_answer_in_every_texture_shape():
    nodes = [node("Conv", ["x", "w"], ["h"], group=816, pads=[1] * 4), node("Relu", ["h"], ["y"])]
    feeds = {"x": floats(1, 816, 12, 10)}
    model, results = model_of(nodes, feeds, constants={"w": floats(816, 1, 3, 3)}), []
    for longest in (4096, 2048):
        for square in (False, True):
            with open_gl(model, max_texture_size=longest, auto_squarify_narrow_texture=square) as s:
                results += s.run(None, feeds)
    assert_close(results[0], expected(model, feeds)[0])
    assert all(np.array_equal(result, results[0]) for result in results)


@either_packing
def test_one_session_serves_every_arrangement_of_a_texture(pack):
    """Rows by the last axis, by the first, as a square, narrow, and in pieces."""
    nodes = [node("Transpose", ["x"], ["t"], perm=[0, 2, 1]), node("MatMul", ["x", "t"], ["y"])]
    model = model_of(nodes, {"x": floats(1, 1, 1)}, shapes={"x": ["a", "b", "c"]})
    shapes = (2, 3, 5), (11, 3, 3), (13, 3, 3), (25, 2, 2), (1, 1, 31), (9, 1, 1), (5, 7, 9)
    with open_gl(model, pack=pack, max_texture_size=12, max_size_for_narrow_texture=4) as session:
        for shape in shapes:
            x = floats(*shape)
            assert_close(session.run(None, {"x": x})[0], x @ x.transpose(0, 2, 1))


@either_packing
def test_a_size_that_happens_to_be_1_keeps_its_axis(pack):
    nodes = [node("Transpose", ["x"], ["y"], perm=[0, 2, 1, 3])]
    model = model_of(nodes, {"x": floats(1, 1, 1, 1)}, shapes={"x": list("abcd")})
    with open_gl(model, pack=pack, max_texture_size=16) as session:
        for shape in [(8, 8, 8, 3), (2, 3, 2, 1), (1, 5, 7, 2), (5, 1, 7, 1), (3, 1, 1, 1)]:
            x = floats(*shape)
            assert_close(session.run(None, {"x": x})[0], x.transpose(0, 2, 1, 3))


@either_packing
def test_a_result_that_the_driver_finds_constant(pack):
    nodes, feeds = (
        [node("Sub", ["x", "x"], ["z"]), node("Add", ["z", "b"], ["y"])],
        {"x": floats(7)},
    )
    check(model_of(nodes, feeds, constants={"b": np.float32(1.5)}), feeds, backend="gl", pack=pack)


@either_packing
@pytest.mark.parametrize("axis", [0, 1])
def test_a_mirrored_read(pack, axis):
    x, bounds = floats(8, 8), {"start": [-1], "end": [0], "axis": [axis], "step": [-1]}
    model = model_of([node("Slice", ["x", *bounds], ["y"])], {"x": x}, constants=bounds)
    check(model, {"x": x}, backend="gl", pack=pack)


def test_padding_lanes_are_never_values():
    """A padding lane of the logarithm is minus infinity, and would show in the sums."""
    nodes = [node("Log", ["x"], ["l"]), node("MatMul", ["l", "l"], ["y"])]
    model = model_of(nodes, {"x": floats(1, 1)}, shapes={"x": ["n", "n"]})
    with open_gl(model) as session:
        for edge in (16, 15, 5, 3, 1):
            x = 1 + np.abs(floats(edge, edge))
            assert_close(session.run(None, {"x": x})[0], np.log(x) @ np.log(x))


@either_packing
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "uint32", "int64", "float16", "float32"]
)
def test_every_bit_of_an_element_survives(pack, dtype):
    bits = np.random.default_rng(0).integers(0, 256, 3 * 5 * 3 * np.dtype(dtype).itemsize, np.uint8)
    x = (bits % 2 if dtype == "bool" else bits).view(dtype).reshape(3, 5, 3)
    with open_gl(model_of([node("Transpose", ["x"], ["y"])], {"x": x}), pack=pack) as session:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x.T, strict=True)


@pytest.mark.parametrize(("dtype", "bits"), [(np.int8, 8), (ml_dtypes.int4, 4)])
def test_narrow_weights_stay_narrow(dtype, bits):
    codes, x = np.random.default_rng(0).integers(-8, 8, (127, 129)), floats(2, 127)
    nodes = [node("DequantizeLinear", ["q", "scale"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    model = model_of(
        nodes, {"x": x}, constants={"q": codes.astype(dtype), "scale": np.float32(0.5)}
    )
    want = (x.astype(np.float64) @ codes / 2).astype(np.float32)
    assert check(model, {"x": x}, [want], backend="gl").device_bytes < codes.size * bits / 8 * 1.5


@either_packing
def test_half_precision_halves_the_textures(pack):
    x, w = floats(5, 64), floats(64, 63)
    model, held = model_of([node("MatMul", ["x", "w"], ["y"])], {"x": x}, constants={"w": w}), []
    for precision, limit in (("f32", 1e-6), ("f16", 1e-3)):
        with open_gl(model, precision=precision, pack=pack) as session:
            assert relative_error(session.run(None, {"x": x})[0], x.astype(float) @ w) < limit
            held.append(session.stats.device_bytes)
    assert held[1] < 0.6 * held[0]


def test_new_shapes_compile_nothing_whether_odd_or_even():
    model = encoder()
    with open_gl(model) as session:
        session.run(None, sentences(4, 16))
        before = session.stats
        for feeds in (sentences(3, 7), sentences(2, 10), sentences(4, 13)):
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < 1e-4
        assert session.stats.shaders_compiled == before.shaders_compiled
        assert session.stats.allocations == before.allocations


def test_textures_are_recycled():
    names = ["x", *(f"h{at}" for at in range(12)), "y"]
    nodes = [node("MatMul", [a, a], [b]) for a, b in zip(names, names[1:], strict=False)]
    x = np.eye(8, dtype=np.float32)[np.roll(np.arange(8), 1)]
    assert check(model_of(nodes, {"x": x}), {"x": x}, backend="gl").device_bytes == 2 * x.nbytes


def test_growing_shapes_leave_no_textures_behind():
    with open_gl(layer()) as session, open_gl(layer()) as fresh:
        for rows in range(2, 400):
            session.run(None, {"x": floats(rows, 7)})
        run_layer(session, 400)
        run_layer(fresh, 400)
        assert session.stats.device_bytes < 1.5 * fresh.stats.device_bytes
        assert session.stats.allocations < 150


@either_packing
def test_an_index_out_of_range_is_an_error_and_the_session_goes_on(pack):
    table, at = floats(5, 3), np.int32([4, -5, 2])
    model = model_of([node("Gather", ["t", "at"], ["y"])], {"at": at}, constants={"t": table})
    with open_gl(model, pack=pack) as session:
        for wrong in ([0, 1, 5], [-6, 0, 0]):
            with pytest.raises(texelrt.InputError, match="out of range, in .*Gather"):
                session.run(None, {"at": np.int32(wrong)})
        assert_close(session.run(None, {"at": at})[0], table[at])


def test_padding_lanes_fail_no_check():
    """A padding lane holds 0, and so would ask for row -10."""
    table, at = floats(3, 3), np.int32([10, 12, 11])
    nodes = [node("Sub", ["at", "ten"], ["row"]), node("Gather", ["t", "row"], ["y"])]
    model = model_of(nodes, {"at": at}, constants={"t": table, "ten": np.int32(10)})
    check(model, {"at": at}, [table[at - 10]], backend="gl")


def test_closing_frees_every_texture():
    with open_gl(layer()) as session:
        run_layer(session, 3)
        run_layer(session, 30)
        session.run(None, {"x": floats(3, 7)}, on_device=True)
        assert session.stats.device_bytes > 0
    assert session.stats.device_bytes == 0


def test_a_collection_on_the_devices_thread_closes_a_session():
    cycle = [open_gl(layer())]
    run_layer(cycle[0], 3)
    cycle.append(cycle)
    stats, gpu = cycle[0]._context.stats, gpus()[cycle[0].device.index]
    del cycle
    gpu.post(gc.collect).reply.get(timeout=30)
    gpu.wait()
    assert stats.device_bytes == 0


def test_profile_times_each_pass_or_says_why_not(monkeypatch):
    with open_gl(layer()) as session:
        kernels = session.profile({"x": floats(300, 7)}).kernels
        assert len(kernels) == session.stats.dispatches
        assert 0 < sum(kernel.seconds for kernel in kernels) < 5
        monkeypatch.setattr(gpus()[session.device.index], "has_timers", False)
        with pytest.raises(texelrt.DeviceError, match="no timer queries"):
            session.profile({"x": floats(3, 7)})


def test_the_drivers_binaries_are_kept_on_disk_where_it_has_them(tmp_path):
    counts = []
    for _ in range(2):
        with open_gl(layer(), cache_dir=tmp_path) as session:
            run_layer(session, 3)
            counts.append(session.stats.shaders_compiled)
    assert counts[0] > 0
    assert counts[1] == (0 if gpus()[session.device.index].has_binaries else counts[0])


def test_a_refused_shader_gives_the_drivers_words(monkeypatch):
    wrong = "#version 300 es\nvoid main() { nonsense; }"
    monkeypatch.setattr(glsl, "fragment_source", lambda shader, es: wrong)
    with open_gl(layer()) as session, pytest.raises(texelrt.DeviceError, match="nonsense"):
        run_layer(session, 3)


def fail_large_textures(monkeypatch, session, code):
    """Makes the driver report an error after any texture of over 1,000 texels."""
    gl, pending = gpus()[session.device.index].gl, []
    allocate, error = gl.glTexImage2D, gl.glGetError

    def watched(*args):
        pending.extend([code] * (args[3] * args[4] > 1000))
        allocate(*args)

    monkeypatch.setattr(gl, "glTexImage2D", watched)
    monkeypatch.setattr(gl, "glGetError", lambda: pending.pop() if pending else error())


def test_running_out_of_memory_gives_back_what_it_took(monkeypatch):
    with open_gl(layer()) as session:
        run_layer(session, 30)
        held = session.stats.device_bytes
        fail_large_textures(monkeypatch, session, 0x0505)
        with pytest.raises(texelrt.DeviceError, match=r"out of memory; this run needs [\d,]+ b"):
            run_layer(session, 300)
        assert session.stats.device_bytes < held
        run_layer(session, 30)
    x, weights = floats(2, 80), {"w": floats(80, 80)}
    with open_gl(model_of([node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], weights)) as other:
        with pytest.raises(texelrt.DeviceError, match="the weights need 25,600 bytes"):
            other.run(None, {"x": x})
        assert other.stats.device_bytes == 0


def test_after_a_lost_device_a_new_session_works(monkeypatch):
    with open_gl(layer()) as old:
        fail_large_textures(monkeypatch, old, 0x0507)
        for rows in (300, 3):
            with pytest.raises(texelrt.DeviceError, match="lost; open a new session"):
                run_layer(old, rows)
    with open_gl(layer()) as new:
        run_layer(new, 300)


def test_a_reset_that_sets_no_error_is_noticed(monkeypatch):
    with open_gl(layer()) as old:
        run_layer(old, 3)
        monkeypatch.setattr(gpus()[old.device.index], "was_reset", lambda: True)
        with pytest.raises(texelrt.DeviceError, match="lost; open a new session"):
            run_layer(old, 3)
        with open_gl(layer()) as new:
            run_layer(new, 3)


def run_script(script, **environment):
    start = "from backends.test_gl import *\n"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-c", start + script]
    subprocess.run(command, env=environment, check=True, timeout=120)


def test_desktop_gl_serves_where_there_is_no_es_3():
    script = """
feeds = {"x": floats(5, 7)}
for precision, limit in (("f32", 1e-6), ("f16", 1e-2)):
    session = open_gl(layer(), device="llvmpipe", precision=precision)
    assert session.device.driver.startswith("3.3"), session.device
    assert relative_error(session.run(None, feeds)[0], expected(layer(), feeds)[0]) < limit
"""
    run_script(script, MESA_GLES_VERSION_OVERRIDE="2.0", MESA_GL_VERSION_OVERRIDE="3.3")
