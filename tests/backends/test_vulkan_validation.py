"""Vulkan's validation layer, with synchronization validation, has nothing to say of a run."""

import os
import subprocess
import sys

import pytest
from support.gpu_tools import CONFIGS, expected, floats, open_session, relative_error
from support.graph_tools import parse
from support.kernel_kinds import cases
from support.small_models import convnet, encoder, sentences
from support.spirv_tools import SPIRV_VAL, Checker

from texelrt.backends import phases
from texelrt.backends.vulkan.gpu import Queue, open_gpu
from texelrt.shader import spirv
from texelrt.shader.builder import Builder
from texelrt.shader.ir import walk

LAYER = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
    "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
    "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error,warn",
}


def under_the_layer(function, *arguments):
    """All that a process prints as it calls a function of this file."""
    code = "from backends import test_vulkan_validation as here\n"
    code += f"here.{function.__name__}(*{arguments!r})"
    env = {**os.environ, **LAYER, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def exercise(model, all_feeds, limit=1e-4, **options):
    """Shapes that grow and shrink, a profile, and values that stay on the device."""
    with open_session(model, **options) as session:
        for feeds in all_feeds:
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < limit
        session.profile(feeds)
        (kept,) = session.run(None, feeds, on_device=True)
        assert relative_error(kept.numpy(), expected(model, feeds)[0]) < limit


def everything(options, cache_dir):
    images = [{"x": floats(2, 3, *size)} for size in [(6, 6), (12, 10), (4, 8)]]
    double = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Add (x, x) }")
    with open_session(double, **options) as session:
        gpu = open_gpu(session.device.index)
    phases.LEAST_BYTES = 200  # so that the larger sentences take several submits
    for mapped in (gpu.maps_device_memory, False):
        gpu.maps_device_memory = mapped
        settings = {**options, "cache_dir": cache_dir}
        exercise(encoder(), [sentences(2, 8), sentences(4, 12), sentences(3, 5)], **settings)
        exercise(convnet(), images, 1e-2, precision="f16", **settings)
        with open_session(double, **settings) as session:
            x = floats(3, 4)
            for _ in range(3):
                (x,) = session.run(None, {"x": x}, on_device=True)
        assert (x.numpy() == 8 * floats(3, 4)).all()


def every_kind(options):
    """It fails if an instruction that the device has is in none of the shaders."""
    used, write = set(), spirv.write

    def noted(shader, dialect):
        used.update(value.op for value in walk(shader.body))
        return write(shader, dialect)

    spirv.write = noted
    for model, feeds, precision in cases():
        with open_session(model, precision=precision, cache_dir="", **options) as session:
            for got, want in zip(session.run(None, feeds), expected(model, feeds), strict=True):
                assert relative_error(got, want) < (1e-2 if precision == "f16" else 1e-4)
    features, wanted = session.device.features, {"atomic_max", "barrier", "loop", "pack_half"}
    wanted |= {"shuffle_xor"} if "subgroups" in features else set()
    wanted |= {"matrix_load", "matrix_store"} if "cooperative_matrix" in features else set()
    wanted |= {"fetch", "store_texel"} if options.get("storage") == "texture" else set()
    assert used >= wanted, wanted - used


def without_barriers():
    Queue.barrier = lambda *arguments: None
    with open_session(convnet()) as session:
        session.run(None, {"x": floats(2, 3, 6, 6)})


@pytest.mark.parametrize(
    "name", [pytest.param("vulkan", marks=pytest.mark.matrix_units), "texture-channels"]
)
def test_the_validation_layer_is_silent(name, tmp_path):
    assert under_the_layer(everything, CONFIGS[name], str(tmp_path)) == ""


@pytest.mark.parametrize(
    "name", [pytest.param("vulkan", marks=pytest.mark.matrix_units), "texture-channels"]
)
def test_every_kind_of_kernel_is_valid(name):
    assert under_the_layer(every_kind, CONFIGS[name]) == ""


def test_the_validation_layer_sees_missing_barriers():
    said = under_the_layer(without_barriers)
    assert "READ_AFTER_WRITE" in said and "vkCmdDispatch" in said, "is the layer installed?"


def test_spirv_val_rejects_a_bad_module():
    assert SPIRV_VAL, "spirv-val is not on the path; scripts/dev.py installs it"
    checker = Checker(lambda *arguments: spirv.write(*arguments)[:-4])
    checker.write(Builder(1).finish("cut_off", 0), spirv.Dialect())
    with pytest.raises(AssertionError, match="cut_off"):
        checker.check()
