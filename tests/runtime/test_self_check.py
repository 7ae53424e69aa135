"""Faults are planted in the shaders, where a driver's compiler would put them."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest
from support.gpu_tools import expected, floats, open_session, relative_error, shaders_run
from support.graph_tools import parse

import texelrt
import texelrt.numpy as xp
from texelrt import DeviceError, flags
from texelrt.backends import choose_device, shaders
from texelrt.backends.base import Device
from texelrt.backends.faults import LostDevice
from texelrt.backends.vulkan import engine
from texelrt.kernels import results
from texelrt.runtime import self_check
from texelrt.shader.builder import Builder

FEEDS = {"x": floats(24, 32)}
MODEL = parse(
    "g (float[24, 32] x) => (float[] y) { p = MatMul (x, w)  y = LayerNormalization (p, s) }",
    w=floats(32, 256),
    s=floats(256),
)


@pytest.fixture(autouse=True)
def first_sight(monkeypatch):
    monkeypatch.setenv("TEXELRT_SELF_CHECK", "true")
    monkeypatch.setattr(self_check, "_verdicts", {})


def plant(monkeypatch, path):
    effect, unpack, accumulate = Builder.effect, Builder.unpack_half, Builder.accumulate

    def faulty(b, op, type, args=(), data=None):
        if (path, op) == ("subgroups", "shuffle_xor"):
            return args[0]
        if (path, op) == ("cooperative_matrix", "matrix_load"):
            data = data[0], not data[1]
        return effect(b, op, type, args, data)

    monkeypatch.setattr(Builder, "effect", faulty)
    if path == "f16":
        monkeypatch.setattr(Builder, "unpack_half", lambda b, word: unpack(b, word & 0x7FFFFFFF))
    if path == "plain":
        monkeypatch.setattr(Builder, "accumulate", lambda b, x, y: accumulate(b, x, y * 1.5))


def error_of(session):
    return relative_error(session.run(None, FEEDS)[0], expected(MODEL, FEEDS)[0])


@pytest.mark.parametrize(
    ("backend", "path"),
    [
        pytest.param("vulkan", "cooperative_matrix", marks=pytest.mark.matrix_units),
        ("vulkan", "subgroups"),
        ("gl", "f16"),
        pytest.param("vulkan", "f16", marks=pytest.mark.models),
        pytest.param("webgpu", "f16", marks=pytest.mark.models),
    ],
)
def test_a_faulty_path_is_turned_off(monkeypatch, backend, path):
    if path not in choose_device(backend, None).features:
        pytest.skip(f"this device has no {path}")
    plant(monkeypatch, path)
    options = {"backend": backend, "precision": "f16"}
    assert not error_of(open_session(MODEL, self_check=False, **options)) < 0.05
    with pytest.warns(UserWarning, match=f"runs without {path}: .* came out wrong"):
        session = open_session(MODEL, **options)
    assert error_of(session) < 2e-3
    assert "disable" not in session.__getstate__()[2], "another machine may have a sound driver"
    with pytest.warns(UserWarning, match=f"without {path}"):
        assert error_of(pickle.loads(pickle.dumps(session))) < 2e-3


def test_a_device_that_fails_everything_is_refused(monkeypatch, tmp_path):
    plant(monkeypatch, "plain")
    with pytest.raises(DeviceError, match="with every fast path off"):
        open_session(MODEL, backend="gl", cache_dir=tmp_path)
    with pytest.raises(DeviceError, match="with every fast path off"):
        texelrt.jit(lambda x: x + 1, backend="gl")(FEEDS["x"])
    with texelrt.functional.using("gl", strict=True), pytest.raises(DeviceError, match="path off"):
        xp.exp(xp.asarray(FEEDS["x"]))
    assert not list(tmp_path.iterdir())


def test_auto_passes_over_a_refused_device(monkeypatch):
    monkeypatch.setattr(self_check, "_problem", lambda d, off: d.backend != "gl" and "it is wrong")
    with pytest.warns(UserWarning, match="is left out on .* it is wrong"):
        assert open_session(MODEL, backend="auto").device.backend == "gl"
    with pytest.warns(UserWarning, match="is left out"):
        doubled = texelrt.jit(lambda x: 2 * x, strict=True, device="")(texelrt.Tensor([1.0]))
    assert doubled.device.backend == "gl"


@pytest.mark.parametrize("error", [DeviceError("bad SPIR-V"), LostDevice()])
def test_a_path_that_the_compiler_cannot_take_is_turned_off(monkeypatch, error):
    start = shaders.ShaderStore.__init__

    def refusing(store, options, compile, **rest):
        def compiled(shader):
            if "unpack_half" in shader.text:
                raise error
            return compile(shader)

        start(store, options, compiled, **rest)

    monkeypatch.setattr(shaders.ShaderStore, "__init__", refusing)
    with pytest.warns(UserWarning, match="without f16: .*(bad SPIR-V|was lost)"):
        open_session(MODEL, backend="gl")


def test_a_lack_of_memory_is_no_verdict(monkeypatch, tmp_path):
    def full(*_):
        raise DeviceError("out of memory")

    monkeypatch.setattr(self_check.Program, "run", full)
    with pytest.raises(DeviceError, match="out of memory"):
        open_session(MODEL, cache_dir=tmp_path)
    assert not self_check._verdicts and not list(tmp_path.iterdir())


def test_a_verdict_is_kept_for_its_driver_and_spares_what_is_disabled(monkeypatch, tmp_path):
    asked = []

    def problem(device, off):
        asked.append(off)
        return None if "subgroups" in off else "wrong"

    def in_a_new_process(device, **options):
        asked.clear()
        self_check._verdicts.clear()
        return self_check.verdict(device, flags.resolve(cache_dir=tmp_path, **options)).failed

    monkeypatch.setattr(self_check, "_problem", problem)
    old, new = (Device("vulkan", 0, "GPU", "discrete", driver, flags.FEATURES) for driver in "12")
    assert in_a_new_process(old) == ("subgroups",) and len(asked) == 3
    assert in_a_new_process(old) == ("subgroups",) and not asked
    assert in_a_new_process(new) == ("subgroups",) and asked
    assert in_a_new_process(new, disable="subgroups") == () and asked == [{"subgroups"}]


@pytest.mark.matrix_units
def test_a_sound_device_passes_with_every_path_in_use(monkeypatch, capsys):
    seen, prepare = [], shaders.ShaderStore.prepare

    def noted(store, given, **rest):
        seen.extend(given)
        prepare(store, given, **rest)

    monkeypatch.setattr(shaders.ShaderStore, "prepare", noted)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        session = open_session(MODEL, print_shader="all")
    assert not capsys.readouterr().out and session.stats.shaders_compiled == 0
    marks = {"cooperative_matrix": "matrix_load", "subgroups": "shuffle_xor", "f16": "= pack_half"}
    used = {path for path, mark in marks.items() if any(mark in x.text for x in seen)}
    assert used == set(session.device.features)
    assert any("_tiled_" in shader.key for shader in seen), "the product that f32 uses"


@pytest.mark.matrix_units
@pytest.mark.parametrize("drops_a_bit", [False, True])
def test_integer_products_need_matrix_units_whose_sums_are_exact(monkeypatch, drops_a_bit):
    if "cooperative_matrix" not in choose_device("vulkan", None).features:
        pytest.skip("this device has no matrix units")
    read, target = results.read_floats, engine._target

    def coarse(context, *place):
        mask = 0xFFFFFFFE if context.b.subgroup else 0xFFFFFFFF
        return [(x.bitcast("u32") & mask).bitcast("f32") for x in read(context, *place)]

    def wide(capabilities, *rest):
        """Such a device would share a small product's sums out, in parts too short to err."""
        return target(replace(capabilities, emulated=False, parallelism=132), *rest)

    monkeypatch.setattr(engine, "_target", wide)
    if drops_a_bit:
        monkeypatch.setattr(results, "read_floats", coarse)
        monkeypatch.setattr(engine, "quads_of", lambda *_: None)  # which would not read so
    a, b = np.random.default_rng(0).integers(240, 256, (2, 256, 256), np.uint8)
    model = parse("g (uint8[256, 256] a) => (int32[256, 256] y) { y = MatMulInteger (a, b) }", b=b)
    got, keys = shaders_run(open_session(model, precision="f16"), {"a": a})
    np.testing.assert_array_equal(got, a.astype(np.int32) @ b)
    assert ("_matrix_" in keys[0]) != drops_a_bit
